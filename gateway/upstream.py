"""The connection to one MCP server."""

import os
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import cached_property
from importlib.metadata import version as package_version
from typing import Any

import aiohttp
import orjson
from yarl import URL

from gateway.connections import Connections, Response, Waits
from gateway.identity.credentials import Credentials, Issued, Signer
from gateway.identity.verifier import Token
from gateway.protocol import jsontext, sse
from gateway.protocol.messages import CAPABILITIES_KEY, META, VERSION_KEY
from gateway.protocol.revisions import MODERN
from gateway.refusal import METHOD_NOT_FOUND, UpstreamFault
from infra.http import read_at_most, same_origin
from infra.tls import client_context
from schemas.config.limits import Limits
from schemas.config.routes import Route

MAX_PAGES = 1000
OWN_REQUEST_SECONDS = 30

JSON, EVENT_STREAM = "application/json", "text/event-stream"
BOTH = f"{JSON}, {EVENT_STREAM}"
FAILURES = (aiohttp.ClientError, OSError, aiohttp.http.HttpProcessingError)

_BOM = b"\xef\xbb\xbf"
_SESSION_ID = re.compile(r"[\x20-\x7e]*")
_ENCODINGS = ("identity", "gzip", "deflate")


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def fault_of(error: BaseException) -> UpstreamFault:
    """Names the cause without quoting the library, whose messages hold addresses and the server's bytes."""
    if isinstance(error, aiohttp.ClientSSLError):
        return UpstreamFault("unreachable", "TLS to the upstream failed; check the route's `tls`")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return UpstreamFault("unreachable", "the upstream server cannot be reached")
    if isinstance(error, TimeoutError):
        name = "idle" if isinstance(error, aiohttp.SocketTimeoutError) else "total"
        return UpstreamFault("timeout", f"the upstream did not answer in time (timeouts.{name})", status=504)
    if isinstance(error, aiohttp.ClientConnectionError | OSError):
        return UpstreamFault("unreachable", "the upstream closed the connection before it had answered")
    return UpstreamFault(
        "invalid", "the upstream's reply is not valid HTTP, is cut short or cannot be decoded"
    )


class Upstream:
    def __init__(self, route: Route, limits: Limits, signer: Signer | None = None) -> None:
        self._url = URL(route.upstream)
        self._limit = limits.body_bytes
        self._credentials = Credentials(route, signer) if route.credential else None
        waits, tls = route.timeouts, client_context(route.tls) if route.tls else None
        self.call_waits = Waits(waits.idle, waits.total)
        self.own_waits = Waits(waits.idle, min(OWN_REQUEST_SECONDS, waits.total))
        self._settings = (self._url, tls, waits.connect, limits.header_bytes)

    @cached_property
    def _http(self) -> Connections:
        """Made on first use, since a reload builds its routes outside the event loop."""
        return Connections(*self._settings)

    async def close(self) -> None:
        await self._http.close()

    async def credential(self, caller: Token | None) -> Issued | None:
        return await self._credentials.issue(caller) if self._credentials else None

    async def send(
        self,
        method: str,
        body: bytes,
        headers: dict[str, str],
        caller: Token | None,
        waits: Waits,
    ) -> Response:
        """Raises an UpstreamFault, or one of FAILURES. The caller closes the response."""
        if self._credentials:
            issued = await self._credentials.issue(caller)
            headers = {**headers, issued.header: issued.value}
        url = self._url
        for _ in range(2):
            response = await self._http.request(method, url, headers, body, waits)
            if response.status not in (307, 308):
                break
            # Many servers move /mcp to /mcp/. Nothing is ever sent on to another origin.
            response.close()
            try:
                url = url.join(URL(response.headers.get("Location", "")))
            except ValueError:
                break
            if not same_origin(url, self._url):
                break
        if fault := self._unusable(response, caller):
            response.close()
            raise fault
        return response

    def _unusable(self, response: Response, caller: Token | None) -> UpstreamFault | None:
        if 300 <= response.status < 400:
            return UpstreamFault("error", "the upstream redirects elsewhere; give the route its final URL")
        # Its challenge concerns our credential. Relayed, it would send the caller to sign in for nothing.
        if response.status == 401 or (response.status == 403 and "WWW-Authenticate" in response.headers):
            if self._credentials:
                self._credentials.forget(caller)
            reason = f"the upstream answered {response.status}; check the route's `credential`"
            return UpstreamFault("error", reason, rule="upstream.credential")
        if response.headers.get("Content-Encoding", "identity").lower() not in _ENCODINGS:
            return UpstreamFault("invalid", "the upstream used a Content-Encoding that was not offered")
        if not _SESSION_ID.fullmatch(response.headers.get("Mcp-Session-Id", "")):
            return UpstreamFault("invalid", "the upstream's Mcp-Session-Id is not printable ASCII")
        return None

    async def body(self, response: Response) -> bytes:
        body = await read_at_most(response.content, self._limit)
        if body is None:
            raise self.too_large()
        return body.removeprefix(_BOM)

    def framer(self) -> sse.Framer:
        return sse.Framer(self._limit)

    def too_large(self) -> UpstreamFault:
        reason = f"the upstream's message is over the limit of {self._limit} (limits.body_bytes)"
        return UpstreamFault("invalid", reason, rule="limit.body_bytes")

    async def ask(
        self, method: str, params: dict[str, Any], session: dict[str, str], caller: Token | None = None
    ) -> bytes:
        """A request of our own, answered by the text of its reply.

        `session` holds the version and session headers to send, in lower case. A new session's id is added.
        """
        headers = {"Accept": BOTH, "Content-Type": JSON, **session}
        if session.get("mcp-protocol-version") == MODERN:
            headers["Mcp-Method"] = method
            client = {"name": "customs", "version": package_version("mcp-customs")}
            params = {
                **params,
                "_meta": {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, META + "clientInfo": client},
            }
        request = {"jsonrpc": "2.0", "method": method, "params": params}
        if not method.startswith("notifications/"):
            request["id"] = f"customs-{os.urandom(8).hex()}"
        try:
            response = await self.send("POST", orjson.dumps(request), headers, caller, self.own_waits)
            with closing(response):
                if session_id := response.headers.get("Mcp-Session-Id"):
                    session["mcp-session-id"] = session_id
                if "id" not in request:
                    return b""
                async with aclosing(self._messages(response)) as messages:
                    async for raw in messages:
                        if not {"result", "error"}.isdisjoint(jsontext.parse_tolerantly(raw).keys()):
                            return raw
        except FAILURES as error:
            raise fault_of(error) from None
        except sse.EventTooLarge:
            raise self.too_large() from None
        except (ValueError, AttributeError):
            pass
        raise UpstreamFault(
            "invalid", f"the upstream answered {method} with {response.status} and no JSON-RPC reply"
        )

    async def _messages(self, response: Response) -> AsyncGenerator[bytes, None]:
        if media_type(response.headers.get("Content-Type", "")) != EVENT_STREAM:
            yield await self.body(response)
            return
        framer = self.framer()
        while chunk := response.arrived() or await response.content.readany():
            for event in framer.feed(chunk):
                if event.is_message:
                    yield event.data

    async def list_all(
        self, method: str, key: str, session: dict[str, str], caller: Token | None = None
    ) -> list[bytes]:
        """The exact text of each item on every page. A server that lacks the method has none."""
        texts: list[bytes] = []
        params: dict[str, Any] = {}
        size = 0
        for _ in range(MAX_PAGES):
            raw = await self.ask(method, params, session, caller)
            reply = jsontext.parse_tolerantly(raw)
            if jsontext.get(reply, "error", "code") == METHOD_NOT_FOUND:
                return texts
            if not isinstance(jsontext.get(reply, "result", key), list):
                raise UpstreamFault("error", f"the upstream did not answer {method} with a list")
            texts += jsontext.items(jsontext.text_at(raw, ("result", key)))
            if (size := size + len(raw)) > self._limit:
                raise self.too_large()
            if (cursor := reply["result"].get("nextCursor")) is None:
                return texts
            params = {"cursor": cursor}
        raise UpstreamFault("invalid", f"the upstream's {method} has more than {MAX_PAGES} pages")
