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
from gateway.identity.cookies import Cookies
from gateway.registry import InForce
from schemas.text import printable


class Visitor(Struct, frozen=True):
    """A signed-in person. The browser holds only this record's key, sealed."""

    issuer: str
    person: str  # as their access tokens name them
    name: str
    groups: frozenset[str]
    csrf: str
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
        # A change to how people sign in ends every session that began before it.
        oidc = self.config.console.oidc
        terms = oidc and oidc.model_dump_json(include={"issuer", "client_id", "preset", "claims"})
        sealer, terms = self.in_force.snapshot.sealer, f"me {self.config.development_tokens} {terms}"
        self.cookies = Cookies("customs-me", URL(self.home), lambda: sealer, terms, self.shared.clock)

    @property
    def who(self) -> Visitor:
        assert self.visitor
        return self.visitor

    def page(self, template: str, status: int = 200, /, **values: Any) -> web.Response:
        shared = {"home": self.home, "visitor": self.visitor}
        text = _templates().get_template(f"{template}.html").render(shared | values)
        return web.Response(text=text, status=status, content_type="text/html")

    def say(self, title: str, detail: str, status: int = 200) -> web.Response:
        return self.page("message", status, title=title, detail=detail, failed=status >= 400)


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
