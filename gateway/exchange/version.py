"""The first decision: is this a JSON-RPC request, in a revision that the route serves?"""

import re
from collections.abc import Mapping

from gateway.exchange.values import Request
from gateway.policy.snapshot import ServedRoute
from gateway.protocol import revisions
from gateway.protocol.messages import Message
from gateway.refusal import INVALID_REQUEST, Refusal

_JSON_TYPE = re.compile(
    r'application/json\s*(?:;(?:(?!charset)[^;])*|;\s*charset="?utf-?8"?\s*)*', re.IGNORECASE
)


def check(route: ServedRoute, message: Message, headers: Mapping[str, str]) -> Request:
    if message.raw and not _JSON_TYPE.fullmatch(headers.get("content-type", "")):
        reason = "the Content-Type must be application/json, in UTF-8"
        raise Refusal("request.content_type", reason, status=415, code=INVALID_REQUEST)
    modern = revisions.check(message, headers, route.legacy)
    revisions.check_method(message, modern, [] if route.members else route.settings.methods)
    return Request(message, headers, modern)
