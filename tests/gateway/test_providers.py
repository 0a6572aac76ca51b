"""What the providers' own documentation asks of a resource server."""

import pytest

from gateway.identity.issuers import offers_pkce
from tests.support.stack import ISSUER, Stack, fetch
from tests.support.upstream import Upstream

AUTHORITY = "https://login.microsoftonline.com/tenant/oauth21/2026-08"


@pytest.fixture(scope="module")
def entra(tmp_path_factory):
    issuer = {"issuer": ISSUER, "jwks_file": "jwks.json", "preset": "entra"}
    issuer["implied_scopes"] = {"crm.admin": ["crm.manage"], "crm.manage": ["crm.write", "crm.admin"]}
    stack = Stack(tmp_path_factory.mktemp("entra"), issuers=[issuer])
    tools = {"short": ["crm.write"], "qualified": [f"{stack.url()}/crm.write"]}
    agents = {"bot": {"tools": {name: {"require": {"scopes": it}} for name, it in tools.items()}}}
    with Upstream().running() as upstream:
        route = {"upstream": upstream.url, "agents": agents, "scopes": ["access"]}
        stack.configure(routes={"crm": route | {"authorization_servers": [AUTHORITY]}})
        with stack.running("gateway"):
            yield stack


@pytest.mark.parametrize("tool", ["short", "qualified"])
def test_entras_scopes_work_in_either_spelling_and_a_broad_one_satisfies_those_it_implies(entra, tool):
    def call(scopes):
        return entra.call(tool, token=entra.token(tid="t", oid="o", azp="bot", scp=scopes))

    assert [call(scope).status for scope in ("crm.write", "crm.admin", "access")] == [200, 200, 403]
    assert (
        f'scope="{entra.url()}/access {entra.url()}/crm.write"' in call("access").headers["WWW-Authenticate"]
    )


def test_a_route_advertises_its_own_authority(entra):
    metadata = fetch(f"{entra.base}/.well-known/oauth-protected-resource/crm/mcp").json
    assert metadata["authorization_servers"] == [AUTHORITY]
    assert metadata["scopes_supported"] == [f"{entra.url()}/access"]


def test_only_entra_may_leave_pkce_out_of_its_metadata():
    assert offers_pkce({"issuer": "https://login.microsoftonline.com/t/v2.0"}) and offers_pkce({}, "entra")
    assert not offers_pkce({"issuer": ISSUER})
    assert not offers_pkce({"code_challenge_methods_supported": ["plain"]}, "entra")
