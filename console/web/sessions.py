"""Who is signed in. A session is a sealed cookie, so any replica with the console's keys can read it."""

import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Final, Literal

from aiohttp import web
from yarl import URL

from gateway.identity.cookies import Cookies
from gateway.inspection.sealing import Sealer
from infra.files import private_folder
from infra.keys import Keys
from schemas.clock import Clock
from schemas.config import Config, HostPort
from schemas.config.console import MAX_SESSION_HOURS
from schemas.errors import CustomsError

VERSION: Final = 2
LINK_SECONDS: Final = 3600

_LOOPBACK: Final = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # for a console that listens everywhere

Role = Literal["viewer", "approver"]


@dataclass(frozen=True)
class Session:
    person: str  # as actions record them
    name: str
    role: Role
    csrf: str = field(default_factory=secrets.token_urlsafe)


class Marks:
    """A set of secrets that survives a restart. Each is an empty file, named by its digest."""

    def __init__(self, folder: Path, seconds: float, clock: Clock) -> None:
        self._folder, self._seconds, self._clock = folder, seconds, clock

    def add(self, secret: str) -> None:
        try:
            private_folder(self._folder)
            self._expire()
            self._path(secret).touch(0o600)
        except OSError as error:
            raise CustomsError(f"{self._folder}: {error.strerror}") from None

    def take(self, secret: str) -> bool:
        """Removes a secret, and says whether it was there. Of several racing processes, only one wins."""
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
                if path.stat().st_mtime < self._clock.time() - self._seconds:
                    path.unlink()


class Sessions(Cookies):
    """Begins, reads and ends the sessions of the console at `address`, which is `admin_listen` by default."""

    def __init__(self, config: Config, address: str | None = None, clock: Clock = time) -> None:
        host, port = HostPort.parse(address or config.admin_listen)
        direct = URL.build(scheme="http", host=_LOOPBACK.get(host, host), port=port)
        self.url, keys = URL(config.console.url or direct).origin(), Keys(config)
        self.oidc = oidc = config.console.oidc
        self._seconds = config.console.session_hours * 3600
        # Changing who may sign in ends every session that began under the old terms.
        terms = oidc.model_dump_json(exclude={"client_secret", "tls"}) if oidc else "local"
        super().__init__(
            "customs", self.url, lambda: Sealer(keys.ring("console")), f"{VERSION} {terms}", clock
        )
        self._links = Marks(config.data_dir / "console" / "links", LINK_SECONDS, clock)
        self._ended = Marks(config.data_dir / "console" / "signed-out", MAX_SESSION_HOURS * 3600, clock)

    def new_link(self) -> str:
        self._links.add(code := secrets.token_urlsafe())
        return str(self.url.with_path("/sign-in/link").with_query(code=code))

    def invitation(self) -> str:
        """What to tell whoever started the console. Without OIDC it holds a new one-time link."""
        if self.oidc:
            return f"Console: {self.url}"
        try:
            return f"Console (the link signs you in once, within an hour): {self.new_link()}"
        except CustomsError as error:  # a full disk must not keep the gateway from starting
            return f"Console: {self.url} (no sign-in link could be made: {error})"

    def redeem(self, code: str) -> bool:
        return not self.oidc and self._links.take(code)

    def begin(self, request: web.Request, response: web.StreamResponse, session: Session) -> None:
        """Signs the browser in. If it was signed in as this person, its other tabs' forms stay valid."""
        if (current := self.current(request)) and current.person == session.person:
            session = replace(session, csrf=current.csrf)
        self.keep(response, "session", asdict(session), self._seconds)

    def current(self, request: web.Request) -> Session | None:
        kept = self.kept(request, "session", self._seconds)
        return Session(**kept) if kept and kept["csrf"] not in self._ended else None

    def end(self, response: web.StreamResponse, session: Session) -> None:
        self._ended.add(session.csrf)
        self.forget(response, "session")
