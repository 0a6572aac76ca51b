"""One MCP server: sends it messages with the route's credential, for callers and for the gateway itself."""

import os
from collections.abc import Mapping
from typing import Any

import orjson
from msgspec import structs
from yarl import URL

from gateway import threads
from gateway.budget import Budget, Hold
from gateway.exchange.received import Received, listed, receive
from gateway.exchange.values import Cleared
from gateway.identity.secret import MIN_SECRET_BYTES
from gateway.identity.verifier import Token
from gateway.protocol.jsontext import get
from gateway.protocol.messages import BOTH, SUBSCRIPTIONS, Message
from gateway.protocol.revisions import MODERN
from gateway.refusal import METHOD_NOT_FOUND, UpstreamFault, over_limit, upstream_fault
from gateway.upstream import pieces
from gateway.upstream.children import Nursery
from gateway.upstream.connections import Connections
from gateway.upstream.credentials import NO_CREDENTIAL, CredentialSource, Issued
from gateway.upstream.http import HttpTransport
from gateway.upstream.translation.negotiation import NegotiatingTransport
from gateway.upstream.translation.sessions import OUR_META
from gateway.upstream.translation.stdio import StdioTransport
from gateway.upstream.transport import VERSION, Outgoing, Reply, Transport
from infra.http import proxy_for
from infra.tls import client_context
from schemas.clock import Clock
from schemas.config.limits import Limits
from schemas.config.routes import Program, Route

MAX_PAGES = 1000


def transport_of(
    name: str, route: Route, limits: Limits, clock: Clock, nursery: Nursery, worker: int = 0
) -> Transport:
    if isinstance(route.upstream, Program):
        return StdioTransport(name, route.upstream, nursery, worker)
    url, tls = URL(route.upstream), client_context(route.tls) if route.tls else None
    connections = Connections(url, tls, route.timeouts.connect, limits.header_bytes, proxy_for(url))
    return NegotiatingTransport(HttpTransport(connections, clock), worker)


class Server:
    def __init__(
        self, route: Route, transport: Transport, credentials: CredentialSource, limits: Limits
    ) -> None:
        self.transport, self.credentials, self.limits = transport, credentials, limits
        self.headers = route.headers
        values = (each.get_secret_value() for each in route.scrub)
        self._scrub = [value for value in values if len(value) >= MIN_SECRET_BYTES]
        self._with_scrub: tuple[Issued | None, Issued] = (None, NO_CREDENTIAL)  # the latest, without and with

    async def credential(self, caller: Token | None) -> Issued:
        """What to send for this caller. Its secret also covers the route's `scrub`."""
        issued = await self.credentials.issue(caller)
        if not self._scrub:
            return issued
        if self._with_scrub[0] is not issued:
            self._with_scrub = issued, issued._replace(secret=issued.secret.including(self._scrub))
        return self._with_scrub[1]

    def outgoing(self, cleared: Cleared, credential: Issued, hold: Hold, now: float) -> Outgoing:
        """A caller's call, addressed to this server. A subscription must begin before its token expires."""
        call, timeouts = cleared.call, cleared.call.route.settings.timeouts
        method, token = call.request.message.method, call.caller.token
        return Outgoing(
            method,
            cleared.body,
            cleared.headers,
            hold,
            min(timeouts.total, token.expires - now) if method in SUBSCRIPTIONS else timeouts.total,
            timeouts.idle,
            {**cleared.options, **self.headers} if cleared.options else self.headers,
            cleared.declared,
            token.principal.fields,
            credential,
        )

    async def send(self, outgoing: Outgoing, again: bool = False) -> Reply:
        reply, credential = await self.transport.send(outgoing), outgoing.credential
        # Its challenge concerns our credential. Relayed, it would send the caller to sign in for nothing.
        if reply.status == 401 or (reply.status == 403 and "www-authenticate" in reply.headers):
            reply.close(answered=False)
            challenge = reply.headers.get("www-authenticate", "")
            if renewed := await self.credentials.renew(credential, reply.status, challenge, again):
                credential.secret.include(renewed.secret)
                return await self.send(structs.replace(outgoing, credential=renewed), again=True)
            reason = f"the upstream answered {reply.status}; check the route's `credential`"
            raise upstream_fault("error", reason, rule="upstream.credential")
        return reply


class OwnSession:
    """Requests that the gateway makes of a server on its own account."""

    def __init__(
        self,
        server: Server,
        headers: Mapping[str, str],
        caller: Token | None = None,
        hold: Hold | None = None,
    ) -> None:
        self.headers = dict(headers)  # the version and the session, in lower case
        self.server_version = ""  # if the last request was translated
        self._server, self._caller, self._hold = server, caller, hold or Hold(Budget(), server.limits)

    async def ask(self, method: str, params: dict[str, Any]) -> Received:
        """The server's reply. If it opens a session, later requests are made in it."""
        asked = Message(b"", {}, f"customs-{os.urandom(8).hex()}", method, params, {})
        credential = await self._server.credential(self._caller)
        reply, answered = await self._server.send(self._outgoing(asked, credential)), False
        try:
            if session := reply.headers.get("mcp-session-id"):
                self.headers["mcp-session-id"] = session
            self.server_version = reply.headers.get(VERSION, "")
            while frame := await reply.read():
                self._hold.keep_result()
                work = (receive, frame.data, asked, credential.secret, self._server.limits)
                try:
                    last = (await threads.run(self._hold.person, len(frame.data), *work))[-1]
                except UpstreamFault as fault:
                    if fault.rule.startswith("limit."):
                        raise
                    continue  # as clients do, skip what cannot be read
                if answered := last.answers or ("error" in last.value and not frame.event):
                    return last
        finally:
            reply.close(answered)
            self._hold.settle()
        reason = f"the upstream answered {method} with {reply.status} and no JSON-RPC reply"
        raise upstream_fault("invalid", reason)

    async def tell(self, method: str, answer: bytes = b"") -> bool:
        """Sends a notification, or an `answer` to the server's own request. Says whether it was taken."""
        outgoing = self._outgoing(Message.bodiless(method), await self._server.credential(self._caller))
        reply = await self._server.send(structs.replace(outgoing, body=answer or outgoing.body))
        reply.close(answered=True)
        return reply.status < 300

    async def list_all(self, method: str, key: str) -> list[bytes]:
        """The exact text of each item on every page. A server that lacks the method has none."""
        texts: list[bytes] = []
        params: dict[str, Any] = {}
        cursors, size, limit = [], 0, self._server.limits.body_bytes
        for _ in range(MAX_PAGES):
            page = await self.ask(method, params)
            if get(page.value, "error", "code") == METHOD_NOT_FOUND:
                return texts
            if get(page.value, "result", key) is None:
                raise upstream_fault("error", f"the upstream did not answer {method} with a list")
            if (size := size + len(page.raw)) > limit:
                raise over_limit("body_bytes", limit, f"the size of the upstream's {method}", 502)
            texts += listed(page.raw, page.value["result"], key) if page.tools is None else page.tools
            if (cursor := page.value["result"].get("nextCursor")) is None or cursor in cursors:
                return list(dict.fromkeys(texts))
            cursors.append(cursor)
            params = {"cursor": cursor}
        raise upstream_fault("invalid", f"the upstream's {method} has more than {MAX_PAGES} pages")

    def _outgoing(self, message: Message, credential: Issued) -> Outgoing:
        headers, params = {"Accept": BOTH, **self.headers}, message.params
        if self.headers.get("mcp-protocol-version") == MODERN:
            headers["Mcp-Method"] = message.method
            params = params | {"_meta": OUR_META}
        body = orjson.dumps(pieces.request(message.method, params, message.id))
        return Outgoing(
            message.method,
            body,
            headers,
            self._hold,
            options=self._server.headers,
            who=self._caller.principal.fields if self._caller else {},
            credential=credential,
        )
