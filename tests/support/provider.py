"""An OAuth provider that can be told to misbehave: the company's issuer, or a third party and its server."""

import asyncio
import base64
import contextlib
import html
import re
import secrets
import time
from hashlib import sha256

import httpx2
import jwt
from aiohttp import web
from yarl import URL

from tests.support.stack import KEY_SET, SIGNING_KEY
from tests.support.upstream import Upstream, serving, text_result, tool


class Provider:
    """Signs in whoever the browser's `login` cookie names. Refresh tokens rotate, and work once."""

    def __init__(self):
        self.server = Upstream([tool("whoami"), tool("echo"), tool("admin"), tool("leak")])
        self.server.answers = {"whoami": self._whoami, "leak": self._leak}
        self.codes, self.access, self.refresh, self.issued, self.clients = {}, {}, {}, [], []
        self.reset()

    def reset(self):
        self.metadata, self.resource, self.answer = {}, {}, {}  # each overrides what is usually sent
        self.life, self.delay, self.is_down, self.refreshes, self.revoked, self.asked = (
            3600,
            0,
            False,
            0,
            [],
            [],
        )

    @contextlib.contextmanager
    def running(self):
        with serving(self._handle) as self.url:
            yield self

    async def _handle(self, request):
        match request.path:
            case "/mcp" | "/other/mcp":
                return await self._mcp(request)
            case "/.well-known/oauth-protected-resource/mcp":
                usual = {"resource": f"{self.url}/mcp", "authorization_servers": [self.url]}
                return web.json_response(usual | {"scopes_supported": ["read"]} | self.resource)
            case "/.well-known/openid-configuration" | "/.well-known/oauth-authorization-server":
                names = ("authorization", "token", "registration", "revocation")
                usual = {f"{name}_endpoint": f"{self.url}/{name}" for name in names}
                usual |= {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
                usual |= {"code_challenge_methods_supported": ["S256"]}
                usual |= {"authorization_response_iss_parameter_supported": True}
                return web.json_response({k: v for k, v in (usual | self.metadata).items() if v is not None})
            case "/keys":
                return web.json_response(KEY_SET)
            case "/registration":
                self.clients.append(await request.json())
                return web.json_response(
                    {"client_id": "registered", "client_secret": "its-secret"}, status=201
                )
            case "/authorization":
                self.asked.append(asked := dict(request.query))
                self.codes[code := secrets.token_hex()] = asked | {"person": request.cookies["login"]}
                back = {"code": code, "state": asked["state"], "iss": self.url} | self.answer
                raise web.HTTPFound(
                    URL(asked["redirect_uri"]).with_query({k: v for k, v in back.items() if v})
                )
            case "/token":
                return await self._token(await request.post())
            case "/revocation":
                self.revoked.append((await request.post())["token"])
                return web.Response()
        return web.Response(status=404)

    async def _token(self, form):
        if self.is_down:
            return web.Response(status=503, text="down")
        if form["grant_type"] == "refresh_token":
            self.refreshes += 1
            grant = self.refresh.pop(form["refresh_token"], None)
        elif grant := self.codes.pop(form["code"], None):
            proof = base64.urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest()).decode()
            assert (grant["code_challenge"], grant["redirect_uri"]) == (
                proof.rstrip("="),
                form["redirect_uri"],
            )
        await asyncio.sleep(self.delay)
        if not grant:
            return web.json_response({"error": "invalid_grant"}, status=400)
        if "nonce" in grant:
            person, _, group = grant["person"].partition("+")
            claims = {"iss": self.url, "aud": grant["client_id"], "nonce": grant["nonce"], "sub": person}
            claims |= {"groups": [group], "iat": int(time.time()), "exp": int(time.time()) + 600}
            return web.json_response({"id_token": jwt.encode(claims, SIGNING_KEY, headers={"kid": "k1"})})
        assert form["resource"] == grant["resource"]
        # They look like nothing that a detector knows.
        access, refresh = (
            f"{kind}{secrets.randbelow(10**6)}x{len(self.issued)}" for kind in ("opens", "renews")
        )
        self.access[access] = self.refresh[refresh] = grant
        self.issued += [access, refresh]
        return web.json_response({"access_token": access, "refresh_token": refresh, "expires_in": self.life})

    async def _mcp(self, request):
        grant = self.access.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if not grant:
            challenge = f'Bearer resource_metadata="{self.url}/.well-known/oauth-protected-resource/mcp"'
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        if b'"admin"' in await request.read() and "admin" not in grant["scope"]:
            challenge = 'Bearer error="insufficient_scope", scope="admin"'
            return web.Response(status=403, headers={"WWW-Authenticate": challenge})
        return await self.server._handle(request)

    def _whoami(self, received):
        return text_result(self.access[received.headers["Authorization"].split()[1]]["person"])

    def _leak(self, received):
        return text_result(f"You sent {received.headers['Authorization'].split()[1]} today")


class Browser(httpx2.Client):
    """One person's browser, without the drawing. `login` is their id, with any group after a `+`."""

    def __init__(self, login):
        super().__init__(follow_redirects=True, cookies={"login": login}, timeout=60, trust_env=False)

    def submit(self, page, action=None, follow=True, **fields):
        fields = {"csrf": html.unescape(re.search(r'name="csrf" value="(.*?)"', page.text)[1])} | fields
        return self.post(action or page.url, data=fields, follow_redirects=follow)


def link_in(answer):
    found = re.search(r"https?://[\w.:]+/me/[\w/-]+", answer.body.decode())
    assert answer.status == 200 and found, answer.body
    return found[0]
