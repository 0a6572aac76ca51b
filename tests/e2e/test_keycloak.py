"""A real Keycloak, the official client's sign-in, and token exchange."""

import asyncio
import html
import json
import re
import shutil
from urllib.parse import urlencode

import httpx2
import jwt
import pytest
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings

from tests.support.programs import eventually, free_port, need, running
from tests.support.servers import python_client
from tests.support.stack import Stack, fetch
from tests.support.third_party import cached, run
from tests.support.upstream import Upstream, tool

VERSION = "26.7.3"
PASSWORD = "a-password-for-tests"


def install(folder):
    artifact = f"org.keycloak:keycloak-quarkus-dist:{VERSION}:tar.gz"
    run(
        "mvn",
        "-q",
        "-B",
        "dependency:copy",
        f"-Dartifact={artifact}",
        f"-DoutputDirectory={folder}",
        cwd=folder,
    )
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    run(folder / f"keycloak-{VERSION}/bin/kc.sh", "build", "--db=dev-file")


def audience(**config):
    name = next(iter(config.values()))
    settings = {f"included.{kind}.audience": value for kind, value in config.items()} | {
        "access.token.claim": "true"
    }
    return {
        "name": name,
        "protocol": "openid-connect",
        "protocolMapper": "oidc-audience-mapper",
        "config": settings,
    }


def realm(resources, redirect):
    for_gateway = [*(audience(custom=uri) for uri in resources), audience(client="customs")]
    profile = {"firstName": "Test", "lastName": "User", "email": "tester@example.com"}
    exchanging = {"standard.token.exchange.enabled": "true"}
    return {
        "realm": "corp",
        "enabled": True,
        "users": [
            {
                "username": "tester",
                "enabled": True,
                **profile,
                "credentials": [{"type": "password", "value": PASSWORD}],
            }
        ],
        "clients": [
            {
                "clientId": "bot",
                "publicClient": True,
                "redirectUris": [f"{redirect}/*"],
                "attributes": {"pkce.code.challenge.method": "S256"},
                "protocolMappers": for_gateway,
            },
            {
                "clientId": "cron",
                "secret": PASSWORD,
                "serviceAccountsEnabled": True,
                "protocolMappers": for_gateway,
            },
            {
                "clientId": "customs",
                "secret": PASSWORD,
                "attributes": exchanging,
                "protocolMappers": [audience(client="crm")],
            },
            {"clientId": "crm", "secret": PASSWORD},
        ],
    }


async def sign_in(url):
    """What a person does in the browser."""
    async with httpx2.AsyncClient(follow_redirects=True, timeout=60) as browser:
        page = await browser.get(url)
        action = html.unescape(re.search(r'action="([^"]+)"', page.text)[1])
        # Browsers send Secure cookies to loopback; this client does not.
        cookies = "; ".join(f"{cookie.name}={cookie.value}" for cookie in browser.cookies.jar)
        await browser.post(
            action, data={"username": "tester", "password": PASSWORD}, headers={"Cookie": cookies}
        )


@pytest.mark.timeout(600)
async def test_a_person_signs_in_a_service_account_is_refused_and_the_upstream_gets_its_own_token(tmp_path):
    need("java", "mvn")
    home = shutil.copytree(
        cached("keycloak", VERSION, install) / f"keycloak-{VERSION}", tmp_path / "keycloak"
    )
    port, redirect = free_port(), f"http://127.0.0.1:{free_port()}"
    issuer = f"http://127.0.0.1:{port}/realms/corp"
    token_url = f"{issuer}/protocol/openid-connect/token"
    exchange = {"type": "token_exchange", "token_url": token_url, "audience": "crm"}
    exchange |= {"client_id": "customs", "client_secret": PASSWORD}
    with Upstream([tool("echo")]).running() as upstream:
        route = {
            "upstream": upstream.url,
            "credential": exchange,
            "agents": {name: {"tools": ["echo"]} for name in ("bot", "cron")},
        }
        stack = Stack(
            tmp_path / "customs", issuers=[{"issuer": issuer, "preset": "keycloak"}], routes={"crm": route}
        )
        (home / "data/import").mkdir(parents=True)
        (home / "data/import/corp-realm.json").write_text(json.dumps(realm([stack.url()], redirect)))
        start = [
            home / "bin/kc.sh",
            "start",
            "--optimized",
            "--import-realm",
            "--cache=local",
            "--http-enabled=true",
        ]
        start += ["--http-host=127.0.0.1", f"--http-port={port}", "--hostname-strict=false"]
        with running(start, tmp_path / "keycloak.log", port=port, seconds=400):
            eventually(lambda: fetch(f"{issuer}/.well-known/openid-configuration").status == 200, 300)
            with stack.running("gateway"):
                browsing = []

                async def open_url(url):
                    browsing.append(asyncio.create_task(sign_in(url)))

                settings = {
                    stack.url(): ServerSettings(client=RegisteredClient(issuer=issuer, client_id="bot"))
                }
                auth = BrowserAuth(
                    "test",
                    redirect_uri=redirect + "/{issuer_hash}/callback",
                    server_settings=settings,
                    open_url=open_url,
                )
                async with python_client(stack.url(), auth=auth) as client:
                    assert not (await client.call_tool("echo", {"a": 1})).is_error
                person = stack.last_call()["person"]

                form = urlencode(
                    {"grant_type": "client_credentials", "client_id": "cron", "client_secret": PASSWORD}
                )
                machine = fetch(
                    token_url, "POST", form.encode(), {"Content-Type": "application/x-www-form-urlencoded"}
                )
                refused = stack.call("echo", token=machine.json["access_token"])
                assert refused.status == 403 and "service account" in refused.error["message"]
                assert "ok    issuer" in stack.customs("doctor").stdout

    (call,) = upstream.calls
    claims = jwt.decode(call.headers["Authorization"].split()[1], options={"verify_signature": False})
    assert (claims["aud"], claims["azp"], claims["sub"]) == ("crm", "customs", person)
    assert len(browsing) == 1
