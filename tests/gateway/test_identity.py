"""The second decision, against an issuer that the test controls."""

import asyncio
import json
import time

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gateway.identity.fetch import FetchError, fetch_json, is_public
from gateway.identity.verifier import Verifier
from gateway.refusal import Refusal
from gateway.upstream.credentials import Credentials, Signer
from schemas.config.identity import Issuer
from schemas.config.routes import Route
from tests.support.stack import ISSUER, fetch
from tests.support.upstream import serving

AUDIENCE = "https://mcp.example.com/crm/mcp"


def test_the_challenge_leads_to_the_routes_metadata(stack):
    answer = stack.call("echo", headers={"Authorization": None})
    url = f"{stack.base}/.well-known/oauth-protected-resource/crm/mcp"
    assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, f'Bearer resource_metadata="{url}"')
    assert fetch(url).json["authorization_servers"] == [ISSUER]


@pytest.mark.parametrize(
    ("claims", "rule"),
    [
        ({"exp": time.time() - 1}, "token.expired"),
        ({"exp": None}, "token.invalid"),
        ({"nbf": time.time() + 7200}, "token.invalid"),
        ({"iss": "https://other.example.com"}, "token.issuer"),
        ({"iss": "customs:development"}, "token.issuer"),
        ({"aud": None}, "token.invalid"),
        ({"aud": ["https://other.example.com"]}, "token.audience"),
        ({"cnf": {"jkt": "x"}}, "token.invalid"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_bad_token_gets_401_and_a_row_with_no_identity_or_body(stack, upstream, claims, rule):
    answer = stack.call("echo", token=stack.token(**claims))
    assert answer.status == 401 and 'error="invalid_token"' in answer.headers["WWW-Authenticate"]
    event = stack.events("call")[-1]
    assert (event["record"]["rule"], event["record"].get("person"), event["body"]) == (rule, None, None)
    assert not upstream.received


@pytest.mark.parametrize(
    ("key", "algorithm"),
    [(None, "none"), ("k" * 32, "HS256"), (rsa.generate_private_key(65537, 2048), "RS256")],
    ids=lambda _: "",
)
def test_a_token_signed_by_anyone_else_is_refused(stack, key, algorithm):
    claims = jwt.decode(stack.token(), options={"verify_signature": False})
    token = jwt.encode(claims, key and jwt.Key.load(key, algorithm), algorithm, {"kid": "k1"})
    assert stack.call("echo", token=token).status == 401


@pytest.mark.parametrize(
    "claims", [{"person": None}, {"person": "bot"}, {"person": "x", "act": {"sub": "x"}}, {"agent": None}]
)
def test_a_valid_token_with_no_person_or_no_agent_gets_403(stack, claims):
    assert stack.call("echo", token=stack.token(**claims)).status == 403
    assert stack.last_call()["step"] == "identity"


def test_the_callers_token_cannot_leave_in_the_body(stack, upstream):
    token = stack.token(agent="conditional")
    assert stack.call("lenient", {"note": token}, token=token).result["isError"]
    assert token not in json.dumps(stack.events()[-1]) and not upstream.calls


class Provider:
    def __init__(self):
        self.requests, self.forms, self.down, self.answer = [], [], False, {}
        self.rotate()

    def rotate(self):
        self.key, self.key_id = ec.generate_private_key(ec.SECP256R1()), str(time.time_ns())

    def token(self, key_id=None, person="p"):
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": person, "azp": "a", "exp": time.time() + 600}
        key = jwt.Key.load(self.key, "ES256")
        return f"Bearer {jwt.encode(claims, key, headers={'kid': key_id or self.key_id})}"

    async def handle(self, request):
        self.requests.append(request.path)
        if self.down:
            return web.Response(status=503)
        if request.path == "/moved":
            raise web.HTTPFound("/keys")
        if request.method == "POST":
            self.forms.append({**await request.post(), "auth": request.headers["Authorization"]})
            return web.json_response(self.answer, status=400 if "error" in self.answer else 200)
        if request.path == "/keys":
            jwk = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
            return web.json_response({"keys": [{"kty": "odd"}, {**jwk, "kid": self.key_id}]})
        return web.json_response(
            {"issuer": self.url, "jwks_uri": f"{self.url}/keys", "introspection_endpoint": f"{self.url}/i"}
        )


@pytest.fixture
def provider():
    provider = Provider()
    with serving(provider.handle) as provider.url:
        yield provider


async def rule_of(verifier, authorization):
    try:
        await verifier.verify(authorization, {AUDIENCE})
    except Refusal as refusal:
        return refusal.rule
    return "accepted"


async def test_keys_follow_rotation_and_outlast_an_outage(provider, caplog):
    verifier, old = Verifier([Issuer(issuer=provider.url)]), provider.token()
    assert await rule_of(verifier, old) == "accepted"
    assert "PKCE S256" in caplog.text
    provider.rotate()
    assert await rule_of(verifier, provider.token()) == "accepted"
    assert await rule_of(verifier, old) == "token.signature"
    provider.down = True
    await verifier.issuers[0].refresh()
    assert verifier.issuers[0].problem and await rule_of(verifier, provider.token()) == "accepted"


async def test_unknown_key_ids_cannot_make_us_fetch(provider):
    verifier = Verifier([Issuer(issuer=provider.url)])
    for number in range(100):
        assert await rule_of(verifier, provider.token(f"made-up-{number}")) == "token.signature"
    assert provider.requests.count("/keys") <= 3


async def test_an_issuer_that_never_answered_is_our_fault_not_the_tokens(provider):
    provider.down = True
    assert await rule_of(Verifier([Issuer(issuer=provider.url)]), provider.token()) == "token.unverifiable"


async def test_opaque_tokens_are_introspected_and_cached(provider):
    verifier = Verifier(
        [Issuer(issuer=provider.url, introspection={"client_id": "gw", "client_secret": "s"})]
    )
    provider.answer = {"active": True, "aud": AUDIENCE, "sub": "p", "client_id": "a"}
    assert [await rule_of(verifier, "Bearer opaque") for _ in range(2)] == ["accepted"] * 2
    assert provider.forms == [{"token": "opaque", "auth": "Basic Z3c6cw=="}]
    provider.answer["aud"] = "elsewhere"
    assert await rule_of(verifier, "Bearer second") == "token.audience"
    provider.answer = {"active": False}
    assert await rule_of(verifier, "Bearer third") == "token.inactive"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "192.168.1.1", "169.254.169.254", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
        *("::1", "fd00::1", "fe80::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
def test_private_addresses_are_not_public(address):
    assert not is_public(address)
    assert is_public("93.184.216.34") and is_public("2606:4700::1")


async def test_a_learnt_url_must_be_the_issuers_origin_or_public_https(provider):
    assert await fetch_json(f"{provider.url}/keys", learnt_from=provider.url)
    elsewhere = "https://id.example.com"
    for url, cause in [
        (f"{provider.url}/keys", "nor HTTPS"),
        (provider.url.replace("http", "https"), "not a public address"),
        (provider.url.replace("http://127.0.0.1", "https://localhost"), "not a public address"),
    ]:
        with pytest.raises(FetchError, match=cause):
            await fetch_json(url, learnt_from=elsewhere)
    with pytest.raises(FetchError, match="302"):
        await fetch_json(f"{provider.url}/moved")
    assert provider.requests == ["/keys", "/moved"]


async def credentials_and_callers(provider, kind, signer=None, **settings):
    client = (
        {}
        if kind == "signed"
        else {"token_url": f"{provider.url}/t", "client_id": "gw", "client_secret": "s"}
    )
    route = Route(upstream="https://crm.internal/mcp", credential={"type": kind, **client, **settings})
    verifier = Verifier([Issuer(issuer=provider.url)])
    callers = [await verifier.verify(provider.token(person=person), {AUDIENCE}) for person in "ppq"]
    return Credentials(route, signer), callers


@pytest.mark.parametrize(
    ("kind", "settings", "requests", "expected"),
    [
        (
            "client_credentials",
            {},
            1,
            {"grant_type": "client_credentials", "resource": "https://crm.internal/mcp"},
        ),
        ("token_exchange", {}, 2, {"resource": "https://crm.internal/mcp"}),
        (
            "on_behalf_of",
            {"scope": "api://crm/read"},
            2,
            {"requested_token_use": "on_behalf_of", "resource": None},
        ),
    ],
)
async def test_upstream_tokens_are_bound_to_the_upstream_and_cached(
    provider, kind, settings, requests, expected
):
    credentials, callers = await credentials_and_callers(provider, kind, **settings)
    provider.answer = {"access_token": "issued", "expires_in": 600}
    assert {issued.value for issued in await asyncio.gather(*map(credentials.issue, callers))} == {
        "Bearer issued"
    }
    assert len(provider.forms) == requests
    assert {name: provider.forms[0].get(name) for name in expected} == expected


async def test_a_conditional_access_challenge_goes_back_to_the_client(provider):
    credentials, callers = await credentials_and_callers(provider, "on_behalf_of", scope="api://crm/read")
    provider.answer = {"error": "interaction_required", "claims": "{}"}
    with pytest.raises(Refusal) as raised:
        await credentials.issue(callers[0])
    assert (raised.value.status, raised.value.data) == (
        401,
        {"error": "insufficient_claims", "claims": "e30="},
    )


async def test_a_signed_token_names_the_person_and_agent_and_verifies_with_the_published_keys(provider):
    signer = Signer("https://mcp.example.com", [b"\xff" * 32, b"\0" * 32])
    credentials, callers = await credentials_and_callers(provider, "signed", signer)
    token = (await credentials.issue(callers[2])).value.split()[1]
    key = jwt.PyJWKSet.from_dict(signer.key_set)[jwt.get_unverified_header(token)["kid"]]
    claims = jwt.decode(token, key, audience="https://crm.internal/mcp", issuer="https://mcp.example.com")
    assert (claims["sub"], claims["act"], claims["sub_id"]["iss"]) == ("q", {"sub": "a"}, provider.url)
