"""One request for a page: who is signed in, and how to answer them."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any

import jinja2
from aiohttp import web
from markupsafe import Markup
from msgspec import Struct
from yarl import URL

from gateway.identity import development
from gateway.registry import InForce
from gateway.shared import digest
from schemas.text import printable


class Visitor(Struct, frozen=True):
    """A signed-in person. The browser holds only a random name for this record."""

    issuer: str
    person: str  # as their access tokens name them
    name: str
    groups: frozenset[str]
    csrf: str
    since: float
    email: str = ""  # in lower case, if the issuer has verified it

    def is_(self, issuer: str, person: str) -> bool:
        """Whoever mints development tokens holds the keys, and may name any person."""
        return person == self.person and issuer in (self.issuer, development.ISSUER)


@dataclass
class Visit:
    request: web.BaseRequest
    in_force: InForce
    form: Mapping[str, str] = field(default_factory=dict)
    visitor: Visitor | None = None

    def __post_init__(self) -> None:
        self.config, self.shared = self.in_force.snapshot.config, self.in_force.shared
        self.home = f"{self.config.base_url}/me"

    @property
    def who(self) -> Visitor:
        assert self.visitor
        return self.visitor

    def page(self, template: str, status: int = 200, /, **values: Any) -> web.Response:
        text = (
            _templates().get_template(f"{template}.html").render(values, home=self.home, visitor=self.visitor)
        )
        return web.Response(text=text, status=status, content_type="text/html")

    def say(self, title: str, detail: str, status: int = 200) -> web.Response:
        return self.page("message", status, title=title, detail=detail, failed=status >= 400)

    def cookie(self, purpose: str) -> str:
        return self.request.cookies.get(self._cookie_name(purpose), "").encode(errors="replace").decode()

    def set_cookie(self, response: web.Response, purpose: str, value: str, seconds: float) -> None:
        # Not Strict: the issuer's redirect, and a link in a chat, arrive from another site.
        options: Any = {"httponly": True, "samesite": "Lax", "secure": self.home.startswith("https:")}
        response.set_cookie(self._cookie_name(purpose), value, max_age=int(seconds), **options)

    def _cookie_name(self, purpose: str) -> str:
        """Over HTTP it holds the port, since browsers share cookies between ports."""
        secure = self.home.startswith("https:")
        return f"__Host-customs-me-{purpose}" if secure else f"customs-me-{purpose}-{URL(self.home).port}"

    def session_key(self, name: str) -> str:
        """A change to how people sign in ends every session that began before it."""
        oidc = self.config.console.oidc
        terms = oidc and oidc.model_dump_json(include={"issuer", "client_id", "preset", "claims"})
        return f"session/{digest(name, terms, self.config.development_tokens)}"


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


def equal(given: str, expected: str) -> bool:
    return bool(expected) and secrets.compare_digest(given.encode(errors="replace"), expected.encode())


def _printed(value: Any) -> Any:
    """Whatever a template prints has its hidden characters made visible. Lines stay lines."""
    return value if isinstance(value, Markup) else "\n".join(map(printable, str(value).split("\n")))


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("gateway.pages")
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_printed, auto_reload=False)
    environment.filters["moment"] = lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"
    return environment
