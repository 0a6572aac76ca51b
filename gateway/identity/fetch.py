"""Fetches from identity providers, without letting their documents steer us into a private network."""

import asyncio
import base64
import ipaddress
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote_plus

import aiohttp
import orjson
from yarl import URL

from infra.http import Problem, proxy_for, read_at_most, same_origin
from infra.tls import client_context
from schemas.config.base import ClientTls
from schemas.config.identity import OAuthClient

TIMEOUT_SECONDS = 10
MAX_DOCUMENT_BYTES = 1024 * 1024

_ERROR_CODE = re.compile(r"[a-z_]{1,40}")
_ACCESS_TOKEN = re.compile(r"[\x21-\x7e]{1,16384}")
_EMBED_IPV4 = [ipaddress.IPv6Network(network) for network in ("64:ff9b::/96", "::/96", "::ffff:0:0/96")]


class FetchError(Exception):
    """`document` is an error response's body, if that is a JSON object. With no response, `status` is 0."""

    def __init__(
        self, reason: str, document: Mapping[str, Any] | None = None, status: int = 0, challenge: str = ""
    ) -> None:
        super().__init__(reason)
        self.document, self.status, self.challenge = document or {}, status, challenge

    @property
    def code(self) -> str:
        """The provider's word for what went wrong. Its description may quote a token, and is never shown."""
        code = str(self.document.get("error", ""))
        return code if _ERROR_CODE.fullmatch(code) else ""

    @property
    def explained(self) -> str:
        return f"{self} {self.code}".strip()


@contextmanager
def blaming(provider: str) -> Iterator[None]:
    """Turns a failed fetch, or a URL that cannot be read, into a page that says whose fault it is."""
    try:
        yield
    except (FetchError, ValueError) as error:
        detail = error.explained if isinstance(error, FetchError) else error
        raise Problem(502, f"{provider} cannot be used", f"{detail}.") from None


def access_token_in(answer: Mapping[str, Any]) -> str:
    """Of a token endpoint's answer, which may be an error even with the status 200, as GitHub's are."""
    if not isinstance(token := answer.get("access_token"), str) or not _ACCESS_TOKEN.fullmatch(token):
        raise FetchError("its answer holds no access token", answer)
    return token


def is_public(host: str) -> bool:
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _EMBED_IPV4):
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.is_site_local:
            return False
        else:
            address = address.sixtofour or address
    return address.is_global and not address.is_multicast


def _public_socket(info: aiohttp.AddrInfoType) -> socket.socket:
    """Checks the very address that is about to be connected to, so DNS cannot change it in between."""
    family, kind, protocol, _, address = info
    if not is_public(str(address[0])):
        raise PermissionError(0, f"{address[0]} is not a public address")
    return socket.socket(family, kind, protocol)


async def _require_public_name(url: URL) -> None:
    """Behind a proxy, which makes the connection itself, every address of the name must be public.

    If DNS then gave the proxy a private one, that host would lack a certificate for the name.
    """
    async with asyncio.timeout(TIMEOUT_SECONDS):
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    if private := [address[0] for *_, address in found if not is_public(str(address[0]))]:
        raise PermissionError(f"{private[0]} is not a public address")


async def fetch_json(
    url: str,
    tls: ClientTls | None = None,
    *,
    learnt_from: str | None = None,
    form: Mapping[str, str] | None = None,
    client: OAuthClient | None = None,
    body: str = "",
    headers: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """GET, or POST a `body`, or a `form` as an OAuth client. Redirects are not followed.

    A URL `learnt_from` an issuer's document must be on that issuer's origin, or HTTPS at a public address.
    """
    headers, shown = {"Accept": "application/json", **(headers or {})}, url.partition("?")[0]
    if client:
        # RFC 6749, section 2.3.1: the one way of authenticating that every server must accept.
        pair = f"{quote_plus(client.client_id)}:{quote_plus(client.client_secret.get_secret_value())}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    try:
        guarded = learnt_from is not None and not same_origin(URL(url), URL(learnt_from))
        if guarded and URL(url).scheme != "https":
            raise FetchError(f"{shown} is neither on the issuer's origin nor HTTPS, so it is not fetched")
        if (proxy := proxy_for(URL(url))) and guarded:
            await _require_public_name(URL(url))
        connector = aiohttp.TCPConnector(
            ssl=client_context(tls) if tls else True,
            socket_factory=_public_socket if guarded and not proxy else None,
        )
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)
            ) as http,
            http.request(
                "POST" if form or body else "GET",
                url,
                data=form or body or None,
                headers=headers,
                allow_redirects=False,
                proxy=proxy,
            ) as response,
        ):
            content = await read_at_most(response.content, MAX_DOCUMENT_BYTES)
    except TimeoutError:
        raise FetchError(f"{shown} did not answer in {TIMEOUT_SECONDS} s") from None
    except aiohttp.ClientHttpProxyError as error:  # its text may hold the proxy's password
        raise FetchError(f"{shown} could not be fetched: the proxy answered {error.status}") from None
    except (aiohttp.ClientError, ValueError, OSError) as error:
        raise FetchError(f"{shown} could not be fetched: {error}") from None
    if content is None:
        raise FetchError(f"{shown} is larger than {MAX_DOCUMENT_BYTES} bytes")
    answer = response.status, ", ".join(response.headers.getall("WWW-Authenticate", ()))
    try:
        document = dict(orjson.loads(content).items())
    except (ValueError, AttributeError):
        raise FetchError(f"{shown} answered {response.status} without a JSON object", None, *answer) from None
    if response.status not in (200, 201):
        raise FetchError(f"{shown} answered {response.status}", document, *answer)
    return document
