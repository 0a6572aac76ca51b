"""Who is signed in. A session is a sealed cookie, so any replica with the console's keys can read it."""

import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, Final, Literal

import orjson
from aiohttp import web
from yarl import URL

from gateway.sealing import Sealer
from infra.keys import Keys, private_folder
from schemas.config import Config, HostPort
from schemas.errors import CustomsError

VERSION: Final = 1
LINK_SECONDS: Final = 3600

Role = Literal["viewer", "approver"]


@dataclass(frozen=True)
class Session:
    person: str  # as actions record them
    name: str
    role: Role
    csrf: str = field(default_factory=secrets.token_urlsafe)


def console_url(config: Config) -> URL:
    if config.console.url:
        return URL(config.console.url).origin()
    host, port = HostPort.parse(config.admin_listen)
    return URL.build(scheme="http", host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port=port)


class Marks:
    """A set of secrets that survives a restart. Each is an empty file, named by its digest."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds

    def add(self, secret: str) -> None:
        try:
            private_folder(self._folder)
            self._expire()
            self._path(secret).touch(0o600)
        except OSError as error:
            raise CustomsError(f"{self._folder}: {error.strerror}") from None

    def take(self, secret: str) -> bool:
        """True for only one of several racing processes."""
        try:
            self._expire()
            self._path(secret).unlink()
        except OSError:
            return False
        return True

    def __contains__(self, secret: str) -> bool:
        return self._path(secret).exists()

    def _path(self, secret: str) -> Path:
        return self._folder / sha256(secret.encode(errors="replace")).hexdigest()

    def _expire(self) -> None:
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - self._seconds:
                    path.unlink()


class Sessions:
    def __init__(self, config: Config) -> None:
        self.url = console_url(config)
        self._keys, oidc = Keys(config), config.console.oidc
        self._seconds = config.console.session_hours * 3600
        self._local = oidc is None
        # Changing who may sign in ends every session that began under the old terms.
        terms = oidc.model_dump_json(exclude={"client_secret", "tls"}) if oidc else "local"
        self._terms = f"{VERSION} {terms}"
        self._links = Marks(config.data_dir / "console" / "links", LINK_SECONDS)
        self._ended = Marks(config.data_dir / "console" / "signed-out", self._seconds)

    def new_link(self) -> str:
        self._links.add(code := secrets.token_urlsafe())
        return str(self.url.with_path("/sign-in/link").with_query(code=code))

    def redeem(self, code: str) -> bool:
        return self._local and self._links.take(code)

    def begin(self, response: web.StreamResponse, session: Session) -> None:
        self.keep(response, "session", asdict(session), self._seconds)

    def current(self, request: web.Request) -> Session | None:
        kept = self.kept(request, "session")
        return Session(**kept) if kept and kept["csrf"] not in self._ended else None

    def end(self, response: web.StreamResponse, session: Session) -> None:
        self._ended.add(session.csrf)
        self.forget(response, "session")

    def keep(self, response: web.StreamResponse, purpose: str, value: dict[str, Any], seconds: float) -> None:
        """Leaves a value with the browser, which can neither read nor change it."""
        sealed = self._sealer().seal(orjson.dumps([time.time() + seconds, value]), purpose, self._terms)
        self._set(response, purpose, sealed, int(seconds) + 1)

    def kept(self, request: web.Request, purpose: str) -> dict[str, Any] | None:
        sealed = request.cookies.get(self._cookie(purpose))
        opened = sealed and self._sealer().open(sealed, purpose, self._terms)
        expires, value = orjson.loads(opened) if opened else (0, {})
        return dict(value) if time.time() < expires else None

    def forget(self, response: web.StreamResponse, purpose: str) -> None:
        self._set(response, purpose, "", 0)

    def _set(self, response: web.StreamResponse, purpose: str, value: str, seconds: int) -> None:
        # Not Strict: the issuer's redirect, and a link in a chat message, arrive from another site.
        secure = self.url.scheme == "https"
        response.set_cookie(
            self._cookie(purpose), value, max_age=seconds, httponly=True, samesite="Lax", secure=secure
        )

    def _cookie(self, purpose: str) -> str:
        """Browsers share cookies between a host's ports, and two stacks may run side by side."""
        secure = self.url.scheme == "https"
        return f"__Host-customs-{purpose}" if secure else f"customs-{purpose}-{self.url.port}"

    def _sealer(self) -> Sealer:
        return Sealer(self._keys.ring("console"))


def invitation(config: Config) -> str:
    """What to tell whoever started the console. Without OIDC it holds a new one-time link."""
    sessions = Sessions(config)
    if config.console.oidc:
        return f"Console: {sessions.url}"
    try:
        return f"Console (the link signs you in once, within an hour): {sessions.new_link()}"
    except CustomsError as error:  # a full disk must not keep the gateway from starting
        return f"Console: {sessions.url} (no sign-in link could be made: {error})"
