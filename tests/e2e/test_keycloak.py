"""A real Keycloak, the official client's sign-in, the console's, and token exchange."""

import asyncio
import html
import json
import re
import shutil
import ssl
from types import SimpleNamespace
from urllib.parse import urlencode

import aiohttp
import httpx2
import jwt
import pytest
import trustme
from aiohttp import web
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings
from playwright.async_api import async_playwright, expect
from yarl import URL

from tests.support.programs import eventually, free_port, need, running
from tests.support.servers import python_client
from tests.support.stack import Stack, fetch
from tests.support.third_party import cached, run
from tests.support.upstream import Upstream, serving, tool

VERSION = "26.7.3"
PASSWORD = "a-password-for-tests"
GROUPS_IN_ID_TOKEN = {
    "name": "groups",
    "protocol": "openid-connect",
    "protocolMapper": "oidc-group-membership-mapper",
    "config": {"claim.name": "groups", "full.path": "false", "id.token.claim": "true"},
}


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


def realm(resources, redirect, console):
    for_gateway = [*(audience(custom=uri) for uri in resources), audience(client="customs")]
    profile = {"firstName": "Test", "lastName": "User", "email": "tester@example.com"}
    exchanging = {"standard.token.exchange.enabled": "true"}
    return {
        "realm": "corp",
        "enabled": True,
        "groups": [{"name": "security"}],
        "users": [
            {
                "username": "tester",
                "enabled": True,
                **profile,
                "groups": ["/security"],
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
            {
                "clientId": "console",
                "secret": PASSWORD,
                "redirectUris": [f"{console}/sign-in/callback"],
                "attributes": {"pkce.code.challenge.method": "S256"},
                "protocolMappers": [GROUPS_IN_ID_TOKEN],
            },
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


@pytest.fixture(scope="module")
def keycloak(tmp_path_factory):
    """The issuer, and the addresses that its realm knows."""
    need("java", "mvn")
    folder = tmp_path_factory.mktemp("keycloak")
    home = shutil.copytree(cached("keycloak", VERSION, install) / f"keycloak-{VERSION}", folder / "home")
    port, redirect, console = (
        free_port(),
        f"http://127.0.0.1:{free_port()}",
        f"https://localhost:{free_port()}",
    )
    issuer, listen = f"http://127.0.0.1:{port}/realms/corp", f"127.0.0.1:{free_port()}"
    (home / "data/import").mkdir(parents=True)
    corp = realm([f"http://{listen}/crm/mcp"], redirect, console)
    (home / "data/import/corp-realm.json").write_text(json.dumps(corp))
    start = [home / "bin/kc.sh", "start", "--optimized", "--import-realm", "--cache=local"]
    start += [
        "--http-enabled=true",
        "--http-host=127.0.0.1",
        f"--http-port={port}",
        "--hostname-strict=false",
    ]
    with running(start, folder / "keycloak.log", port=port, seconds=400):
        eventually(lambda: fetch(f"{issuer}/.well-known/openid-configuration").status == 200, 300)
        yield SimpleNamespace(issuer=issuer, listen=listen, redirect=redirect, console=console)


@pytest.mark.timeout(600)
async def test_a_person_signs_in_a_service_account_is_refused_and_the_upstream_gets_its_own_token(
    tmp_path, keycloak
):
    issuer, redirect = keycloak.issuer, keycloak.redirect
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
            tmp_path,
            listen=keycloak.listen,
            issuers=[{"issuer": issuer, "preset": "keycloak"}],
            routes={"crm": route},
        )
        with stack.running("gateway"):
            browsing = []

            async def open_url(url):
                browsing.append(asyncio.create_task(sign_in(url)))

            settings = {stack.url(): ServerSettings(client=RegisteredClient(issuer=issuer, client_id="bot"))}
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


@pytest.mark.timeout(600)
async def test_the_console_signs_in_behind_a_tls_proxy_and_returns_to_the_page_asked_for(tmp_path, keycloak):
    need("chromium")
    oidc = {
        "issuer": keycloak.issuer,
        "preset": "keycloak",
        "client_id": "console",
        "client_secret": PASSWORD,
    }
    stack = Stack(
        tmp_path, console={"url": keycloak.console, "oidc": oidc | {"approvers": {"groups": ["security"]}}}
    )

    async def proxy(request):
        """Like nginx by default, it sends the upstream's own address as the host."""
        headers = [pair for pair in request.headers.items() if pair[0] != "Host"]
        url, body = URL(stack.admin + request.raw_path, encoded=True), await request.read()
        async with aiohttp.request(
            request.method, url, headers=headers, data=body, allow_redirects=False
        ) as answer:
            return web.Response(status=answer.status, headers=answer.headers, body=await answer.read())

    trustme.CA().issue_cert("localhost").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with stack.running("console"), serving(proxy, URL(keycloak.console).port, tls):
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page(ignore_https_errors=True)
            await page.goto(wanted := f"{keycloak.console}/access?agent=a%26b+%C3%A9")
            await page.get_by_role("link", name="Continue with single sign-on").click()
            await page.locator("#username").fill("tester")
            await page.locator("#password").fill(PASSWORD)
            await page.locator("#kc-login").click()
            await expect(page).to_have_url(wanted, timeout=30_000)
            [cookie] = await page.context.cookies(keycloak.console)
            assert (cookie["name"], cookie["secure"]) == ("__Host-customs-session", True)
            await page.get_by_role("button", name="Suspend agent").click()
            await expect(page.locator(".access li")).to_contain_text(
                re.compile("a&b é.*by tester", re.S), timeout=30_000
            )
