"""Finds a server's authorization server, as MCP's authorization specification describes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.request import parse_http_list

from yarl import URL

from gateway.connections.records import Provider, settings_of
from gateway.identity.fetch import FetchError, fetch_json, is_public
from gateway.identity.issuers import offers_pkce
from gateway.protocol.messages import BOTH, JSON
from infra.http import same_origin
from schemas.config import Config
from schemas.config.base import is_loopback
from schemas.config.routes import Route

_PARAMETER = re.compile(r'(?:\w+ +)?(\w+) *= *"?([^"]*)"?')
_SCOPE = re.compile(r"[\x21\x23-\x5b\x5d-\x7e]{1,200}")  # RFC 6749, section 3.3
_PING = '{"jsonrpc":"2.0","id":1,"method":"ping"}'
_RESOURCE, _OAUTH, _OPENID = (
    f"/.well-known/{name}"
    for name in ("oauth-protected-resource", "oauth-authorization-server", "openid-configuration")
)


class NoOAuth(FetchError):
    """The server answers, and names no authorization server."""


class Offer(NamedTuple):
    provider: Provider
    scopes: list[str]


def challenge_of(header: str) -> dict[str, str]:
    """The parameters of a WWW-Authenticate header."""
    matches = (_PARAMETER.fullmatch(part) for part in parse_http_list(header))
    return {match[1].lower(): match[2] for match in matches if match}


def scopes_in(value: Any) -> list[str]:
    words = value if isinstance(value, list) else str(value or "").replace(",", " ").split()
    return [word for word in words if isinstance(word, str) and _SCOPE.fullmatch(word)]


def client_document_url(config: Config, route: str) -> str:
    return f"{config.base_url}/me/client/{route}"


async def discover(config: Config, name: str) -> Offer:
    """Raises FetchError, or ValueError for a URL that cannot be read."""
    route = config.routes[name]
    settings, upstream = settings_of(route), URL(str(route.upstream)).with_query(None)
    assert settings
    challenge, resource = await _resource_metadata(route, upstream)
    named = resource.get("authorization_servers")
    # A server of 2025-03-26 has no resource metadata, and is its own authorization server.
    issuer = settings.issuer or str(named[0] if isinstance(named, list) and named else upstream.origin())
    trusted = issuer if settings.issuer or _is_trusted(config, upstream, URL(issuer)) else str(upstream)
    base, path = URL(issuer).origin(), URL(issuer).raw_path.rstrip("/")
    places = [f"{base}{_OAUTH}{path}", f"{base}{_OPENID}{path}", f"{base}{path}{_OPENID}"]
    if not (metadata := await _first_document(route, places, trusted)):
        raise (FetchError if named or settings.issuer else NoOAuth)(f"{issuer} publishes no OAuth metadata")
    if str(metadata.get("issuer")).rstrip("/") != issuer.rstrip("/"):
        raise FetchError(f"the metadata of {issuer} is for another issuer")
    if not offers_pkce(metadata):
        raise FetchError(f"{issuer} does not offer PKCE with S256")

    methods = metadata.get("token_endpoint_auth_methods_supported")
    methods = methods if isinstance(methods, list) else ["client_secret_basic"]
    method = "client_secret_basic" if "client_secret_basic" in methods else "client_secret_post"
    client_id = settings.client_id or ""
    if not client_id and metadata.get("client_id_metadata_document_supported") is True:
        client_id = client_document_url(config, name) if config.base_url.startswith("https:") else ""
    is_confidential = settings.client_secret if client_id else "none" not in methods
    provider = Provider(
        metadata["issuer"],
        str(resource.get("resource", upstream)),
        trusted,
        _for_browsers(str(metadata.get("authorization_endpoint")), trusted),
        str(metadata.get("token_endpoint")),
        str(metadata.get("registration_endpoint") or ""),
        str(metadata.get("revocation_endpoint") or ""),
        names_itself=metadata.get("authorization_response_iss_parameter_supported") is True,
        auth_method=method if is_confidential else "none",
        client_id=client_id,
    )
    scopes = settings.scopes or scopes_in(challenge.get("scope") or resource.get("scopes_supported"))
    return Offer(provider, scopes)


async def _resource_metadata(route: Route, upstream: URL) -> tuple[Mapping[str, str], dict[str, Any]]:
    """The server's challenge, and its metadata (RFC 9728). Either may be empty."""
    challenge: Mapping[str, str] = {}
    try:
        await fetch_json(
            str(route.upstream), route.tls, body=_PING, headers={"Accept": BOTH, "Content-Type": JSON}
        )
    except FetchError as error:
        if not 0 < error.status < 500:
            raise
        challenge = challenge_of(error.challenge)
    usual = [f"{upstream.origin()}{_RESOURCE}{path}" for path in (upstream.raw_path.rstrip("/"), "")]
    places = [challenge["resource_metadata"]] if "resource_metadata" in challenge else usual
    if metadata := await _first_document(route, places, str(upstream)):
        # Otherwise a server could have a token made for another, and use it there.
        claimed = URL(str(metadata.get("resource")))
        if not (
            same_origin(claimed, upstream) and f"{upstream.path}/".startswith(f"{claimed.path.rstrip('/')}/")
        ):
            raise FetchError(f"the metadata of {upstream} is for another resource")
    return challenge, metadata


async def _first_document(route: Route, places: list[str], trusted: str) -> dict[str, Any]:
    """Empty if each place answers that it has none."""
    for place in dict.fromkeys(places):
        try:
            return await fetch_json(place, route.tls, learnt_from=trusted)
        except FetchError as error:
            if not 0 < error.status < 500:
                raise
    return {}


def _is_trusted(config: Config, upstream: URL, issuer: URL) -> bool:
    """A server may name one of the company's own issuers; and one on this machine, another beside it."""
    beside = is_loopback(upstream.host or "") and issuer.host in (upstream.host, "localhost")
    return beside or any(same_origin(issuer, URL(known.issuer)) for known in config.issuers)


def _for_browsers(endpoint: str, trusted: str) -> str:
    """The address guard, for a URL that a browser is sent to."""
    url, is_private = URL(endpoint), False
    with suppress(ValueError):  # it is a name
        is_private = is_loopback(url.host or "") or not is_public(url.host or "")
    if not same_origin(url, URL(trusted)) and (url.scheme != "https" or is_private):
        raise FetchError(f"the authorization endpoint {endpoint} is not a public HTTPS address")
    return endpoint
