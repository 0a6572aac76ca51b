"""Takes a request off the wire, within the limits."""

import asyncio
import re

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.protocol import mirrors
from gateway.refusal import INVALID_REQUEST, PARSE_ERROR, UNAVAILABLE, Refusal, bad_request, over_limit
from gateway.state import Setup
from infra.http import read_at_most
from schemas.config.limits import Limits

# Enough of a stranger's request to say what is wrong with it. Past this, the answer is about the token.
ANONYMOUS_BODY_BYTES = 64 * 1024
ANONYMOUS_BODY_SECONDS = 5

_SINGLE = ("authorization", "origin", "host", "content-", "mcp-", "last-event-id")
_JSON_TYPE = re.compile(
    r'application/json\s*(?:;(?:(?!charset)[^;])*|;\s*charset="?utf-?8"?\s*)*', re.IGNORECASE
)
_EVENT_ID = re.compile(r"[\x20-\x7e]{0,512}")


def headers_of(request: web.BaseRequest) -> dict[str, str]:
    return {name.lower(): value for name, value in request.headers.items()}


def check_headers(request: web.BaseRequest, headers: dict[str, str], setup: Setup) -> None:
    setup.site.check(headers)
    if len(headers) != len(request.headers):
        for name in headers:
            if name.startswith(_SINGLE) and len(request.headers.getall(name)) > 1:
                reason = f"the {name} header is repeated"
                mirrored = name.startswith("mcp-") and name != "mcp-session-id"
                raise (
                    mirrors.mismatch(reason, "header.repeated")
                    if mirrored
                    else bad_request("header.repeated", reason)
                )
    if sum(map(len, request.headers.values())) > setup.limits.header_bytes:
        raise headers_too_large(setup.limits)
    if "last-event-id" in headers and not _EVENT_ID.fullmatch(headers["last-event-id"]):
        raise bad_request("header.malformed", "the Last-Event-ID header is not an event's id")


def admit(request: web.BaseRequest, setup: Setup) -> None:
    """Only verified callers count, so that strangers cannot crowd them out."""
    setup.services.open_calls.add(id(request))
    if len(setup.services.open_calls) > setup.limits.open_calls:
        refusal = over_limit("open_calls", setup.limits.open_calls, "the count of calls in progress", 503)
        refusal.code, refusal.headers = UNAVAILABLE, {"Retry-After": "1"}
        raise refusal


def headers_too_large(limits: Limits) -> Refusal:
    return over_limit("header_bytes", limits.header_bytes, "the size of the request's headers", 431)


def check_json(headers: dict[str, str]) -> None:
    if not _JSON_TYPE.fullmatch(headers.get("content-type", "")):
        reason = "the Content-Type must be application/json, in UTF-8"
        raise Refusal("request.content_type", reason, status=415, code=INVALID_REQUEST)


async def read_body(request: web.BaseRequest, limits: Limits, bad_token: Refusal | None = None) -> bytes:
    limit = min(ANONYMOUS_BODY_BYTES, limits.body_bytes) if bad_token else limits.body_bytes
    content, body = request.content, None
    try:
        if content.is_eof():
            body = await read_at_most(content, limit)
        elif (request.content_length or 0) <= limit:
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            async with asyncio.timeout(ANONYMOUS_BODY_SECONDS if bad_token else limits.body_seconds):
                body = await read_at_most(content, limit)
    except TimeoutError:
        raise bad_token or over_limit(
            "body_seconds", limits.body_seconds, "the wait for the body", 408
        ) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise bad_request("request.malformed", "the request's body cannot be decoded", PARSE_ERROR) from None
    if body is None:
        raise bad_token or over_limit("body_bytes", limits.body_bytes, "the request's size", 413)
    return body
