"""The gateway as a web origin: which hosts and origins it answers, CORS, and its public documents."""

import re
from collections.abc import Mapping
from typing import Any

import orjson
from yarl import URL

from gateway.refusal import INVALID_REQUEST, Refusal
from gateway.upstream.credentials import Signer
from schemas.config import Config, HostPort
from schemas.config.base import is_loopback

METADATA_PATH = "/.well-known/oauth-protected-resource"
PREFLIGHT_SECONDS = 600

_OPENID_SCOPES = ("openid", "profile", "email", "offline_access")
_HEADER_NAMES = re.compile(r"[\w ,.-]*", re.ASCII)


def _origin(url: str) -> str:
    return str(URL(url).origin()).lower()


class Site:
    def __init__(self, config: Config, signer: Signer | None) -> None:
        self._config = config
        public, listen = URL(config.base_url), HostPort.parse(config.listen)
        self._prefix = public.raw_path.rstrip("/")
        self._origins = {_origin(url) for url in (config.base_url, *config.allowed_origins)}
        hosts = [
            config.listen,
            f"{public.host_subcomponent}:{public.port}",
            public.host_port_subcomponent or "",
        ]
        if is_loopback(listen.host) or listen.host in ("0.0.0.0", "::"):
            hosts += [f"{host}:{listen.port}" for host in ("localhost", "127.0.0.1", "[::1]")]
        self._hosts = {host.lower() for host in (*hosts, *config.allowed_hosts)}
        self.routes = {path: route for route in config.doors for path in self.paths(f"/{route}/mcp")}
        self.documents = {
            METADATA_PATH + path: orjson.dumps(self._metadata(route)) for path, route in self.routes.items()
        }
        if signer:
            self.documents |= dict.fromkeys(
                self.paths("/.well-known/jwks.json"), orjson.dumps(signer.key_set)
            )

    def paths(self, path: str) -> set[str]:
        """Each spelling of a path, since a proxy in front may or may not strip the public URL's own."""
        return {prefix + path + slash for prefix in ("", self._prefix) for slash in ("", "/")}

    def page_at(self, path: str) -> list[str] | None:
        """The segments after `/me`, if the path is that of one of the people's pages."""
        for root in (f"{self._prefix}/me", "/me"):
            if f"{path}/".startswith(f"{root}/") and path not in self.routes:
                return path.removeprefix(root).rstrip("/").split("/")[1:]
        return None

    def _metadata(self, route: str) -> dict[str, Any]:
        """RFC 9728, section 2."""
        config = self._config
        issuers = [issuer.issuer for issuer in config.issuers] or [config.base_url]
        metadata = {
            "resource": config.resource_uri(route),
            "authorization_servers": config.doors[route].authorization_servers or issuers,
            "bearer_methods_supported": ["header"],
        }
        return metadata | ({"scopes_supported": scopes} if (scopes := self._scopes(route)) else {})

    def _scopes(self, route: str, *needed: str) -> list[str]:
        """What a client is to ask for. Entra takes a scope only behind the URI of its API."""
        config = self._config
        scopes = [*config.doors[route].scopes, *needed]
        presets = {issuer.preset for issuer in config.issuers}
        if presets == {"entra"} or ("entra" in presets and any("://" in it for it in scopes)):
            api = next((it.rpartition("/")[0] for it in scopes if "://" in it), config.resource_uri(route))
            scopes = [it if "://" in it or it in _OPENID_SCOPES else f"{api}/{it}" for it in scopes]
        return list(dict.fromkeys(scopes))

    def check(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in self._origins:
            reason = f"the origin {origin} is not one of `allowed_origins`"
            raise Refusal("origin.foreign", reason, status=403, code=INVALID_REQUEST)
        if (host := headers.get("host", "")).lower() not in self._hosts:
            reason = f"the host {host} is neither that of `public_url` nor one of `allowed_hosts`"
            raise Refusal("host.foreign", reason, status=421, code=INVALID_REQUEST)

    def cors(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The CORS headers of any response to this request, errors too."""
        if (origin := headers.get("origin", "")).lower() not in self._origins:
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": "WWW-Authenticate, Mcp-Session-Id, Retry-After",
            "Vary": "Origin",
        }

    def preflight(self, headers: Mapping[str, str]) -> dict[str, str]:
        # Mcp-Param-* names depend on the tool, and CORS has no prefix match, so the request's are repeated.
        asked = headers.get("access-control-request-headers", "")
        usual = "Authorization, Content-Type, MCP-Protocol-Version, Mcp-Method, Mcp-Name, Mcp-Session-Id"
        return {
            **self.cors(headers),
            "Access-Control-Allow-Methods": "POST, GET, DELETE",
            "Access-Control-Allow-Headers": asked if asked and _HEADER_NAMES.fullmatch(asked) else usual,
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }

    def challenge(self, route: str, given: Mapping[str, str]) -> str:
        """A WWW-Authenticate header: RFC 6750, section 3, and RFC 9728, section 5.1."""
        fields = dict(given)
        if route in self._config.doors:
            origin = _origin(self._config.base_url)
            fields["resource_metadata"] = f"{origin}{METADATA_PATH}{self._prefix}/{route}/mcp"
            if scopes := self._scopes(route, *given.get("scope", "").split()):
                fields["scope"] = " ".join(scopes)
        return f"Bearer {', '.join(f'{name}={_quoted(value)}' for name, value in fields.items())}".strip()


def _quoted(value: str) -> str:
    return orjson.dumps(value).decode()
