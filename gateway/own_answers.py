"""Answers that the gateway gives in place of a server: at an endpoint, or for one that is not connected."""

from collections.abc import Sequence

from gateway.exchange.answers import Answer
from gateway.protocol.jsontext import Members, encode
from gateway.protocol.messages import JSON, LISTS, META, Message
from gateway.upstream import pieces
from gateway.upstream.translation.sessions import OURSELVES, UNCACHED, Session


def result(message: Message, value: Members, modern: bool, **headers: str) -> Answer:
    if modern:
        is_cacheable = message.method in (*LISTS, "server/discover") and "resultType" not in value
        value = {"resultType": "complete", **value, **(UNCACHED if is_cacheable else {})}
    return Answer(200, encode(pieces.result(message.id, value)), {"Content-Type": JSON, **headers})


def discovery(message: Message, offer: Members, versions: Sequence[str]) -> Answer:
    ours = {"supportedVersions": versions, "_meta": {META + "serverInfo": OURSELVES}}
    return result(message, offer | ours, modern=True)


def greeting(initialize: Message, offer: Members, sealed_session: str) -> Answer:
    ours = {"protocolVersion": Session.begun_by(initialize.params).version, "serverInfo": OURSELVES}
    return result(initialize, offer | ours, modern=False, **{"Mcp-Session-Id": sealed_session})
