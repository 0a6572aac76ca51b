"""Turns values into pages. Whatever a template prints is escaped, with its hidden characters made visible."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any, Final
from urllib.parse import urlencode

import jinja2
from aiohttp import web
from markupsafe import Markup, escape
from yarl import URL

from console.output import cell, printable
from console.web.sessions import Session, Sessions
from infra.http import Problem as Problem
from infra.http import redirect as redirect

SESSION: Final = web.RequestKey("session", Session)
SESSIONS: Final = web.RequestKey("sessions", Sessions)
# The template and values with which to show a problem, so that the form that led to it stays.
FORM_PAGE: Final = web.RequestKey[tuple[str, dict[str, Any]]]("form page")

MAX_INDENT: Final = 16
NOTICE_SECONDS: Final = 60
MAX_NOTICE_CHARACTERS: Final = 500  # a cookie holds 4 KB

# A path on this host, short enough for a cookie. Browsers read `//` and `/\` as the start of another host.
_OWN_PATH: Final = re.compile(r"/(?![/\\])[!-~]{0,2000}")
_MARKER: Final = re.compile(r"(\[CUSTOMS-[A-Z]+:[\w:-]{1,400}\])")
_INDENT: Final = re.compile(rf"(?m)^ {{1,{2 * MAX_INDENT}}}")
_JSON_TOKEN: Final = re.compile(r'"(?:[^"\\]|\\.)*+"?|\{\s*+\}|\[\s*+\]|[][{},:]|[^][{},:" \t\r\n]+', re.S)


def page(request: web.Request, template: str, status: int = 200, /, **values: Any) -> web.Response:
    """Renders a template, with the notice that an action left for this page, if there is one."""
    notice = request[SESSIONS].kept(request, "notice", NOTICE_SECONDS)
    notice = notice if notice.get("path") == request.path else {}
    shared = {"session": request.get(SESSION), "path": request.path, "query": request.query, "notice": notice}
    text = _templates().get_template(f"{template}.html").render(shared | values)
    response = web.Response(text=text, status=status, content_type="text/html")
    if notice:
        request[SESSIONS].forget(response, "notice")
    return response


def done(request: web.Request, location: str, text: str, warning: str = "") -> web.Response:
    """Leads to a page that says what an action did. It says so once: after a reload it may not be true."""
    notice = {"path": URL(location).path, "text": text, "warning": warning[:MAX_NOTICE_CHARACTERS]}
    request[SESSIONS].keep(response := redirect(location), "notice", notice, NOTICE_SECONDS)
    return response


def own_path(wanted: str | None, otherwise: str = "/") -> str:
    """The wanted path if it stays on this host, so that no link can make a redirect lead elsewhere."""
    return wanted if wanted and _OWN_PATH.fullmatch(wanted) else otherwise


def link(path: str, base: Mapping[str, Any] | None = None, /, **query: Any) -> str:
    """The path with a query of these values, leaving out the empty ones."""
    given = {**(base or {}), **query}
    pairs = {name: cell(v) if isinstance(v, datetime) else v for name, v in given.items() if v}
    return f"{path}?{urlencode(pairs, safe=':/', errors='replace')}" if pairs else path


def laid_out(payload: str) -> Iterator[str]:
    """The payload's lines. JSON is indented without parsing, so it keeps its exact text and may be cut."""
    if not payload.lstrip().startswith(("{", "[")):
        yield from payload.split("\n")
        return
    depth = 0
    line: list[str] = []
    for token in _JSON_TOKEN.findall(payload):
        if token in ("}", "]"):
            yield "".join(line)
            depth = max(0, depth - 1)
            line = ["  " * min(depth, MAX_INDENT)]
        line.append(": " if token == ":" else token)
        if token in ("{", "[", ","):
            yield "".join(line)
            depth += token != ","
            line = ["  " * min(depth, MAX_INDENT)]
    yield "".join(line)


def marked(payload: str) -> Markup:
    """A payload as HTML, with what stands for each finding highlighted."""
    escaped = str(escape("\n".join(map(printable, laid_out(payload)))))
    return Markup(_MARKER.sub(r"<mark>\1</mark>", _INDENT.sub(r"<span>\g<0></span>", escaped)))


def _age(moment: datetime) -> str:
    seconds = max(0, int((datetime.now(UTC) - moment).total_seconds()))
    size, unit = next(u for u in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if u[0] <= (seconds or 1))
    return f"{seconds // size} {unit} ago"


def _moment(microseconds: int) -> datetime:
    """A record's time, kept within range: a span's is its reporter's claim, and may be anything."""
    return datetime.fromtimestamp(min(max(0, microseconds // 1_000_000), 2**32), UTC)


def _duration(microseconds: int) -> str:
    return f"{microseconds / 1e3:.1f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:,.2f} s"


def _printed(value: Any) -> Any:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    return value if isinstance(value, Markup) else printable("" if value is None else str(value))


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("console.web"),
        autoescape=True,
        finalize=_printed,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals["link"] = link
    environment.filters |= {"marked": marked, "number": "{:,}".format}
    environment.filters |= {"age": _age, "moment": _moment, "duration": _duration}
    return environment
