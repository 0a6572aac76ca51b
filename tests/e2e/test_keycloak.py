"""A real Keycloak, the official client's sign-in, the console's, token exchange, and people's accounts."""

import asyncio
import html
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

from tests.support.keycloak import PASSWORD, Keycloak, audience, user
from tests.support.programs import free_port, need
from tests.support.servers import python_client
from tests.support.stack import Stack, fetch
from tests.support.upstream import Upstream, serving, text_result, tool

GROUPS_IN_ID_TOKEN = {
    "name": "groups",
    "protocol": "openid-connect",
    "protocolMapper": "oidc-group-membership-mapper",
    "config": {"claim.name": "groups", "full.path": "false", "id.token.claim": "true"},
}


def realm(resources, redirect, console):
    for_gateway = [*(audience(custom=uri) for uri in resources), audience(client="customs")]
    exchanging = {"standard.token.exchange.enabled": "true"}
    return {
        "groups": [{"name": "security"}],
        "users": [user("tester", groups=["/security"])],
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
def identity(tmp_path_factory):
    with Keycloak().running(tmp_path_factory.mktemp("keycloak")) as server:
        yield server


@pytest.fixture(scope="module")
def keycloak(identity):
    """The issuer, and the addresses that its realm knows."""
    redirect, console = f"http://127.0.0.1:{free_port()}", f"https://localhost:{free_port()}"
    listen = f"127.0.0.1:{free_port()}"
    issuer = identity.realm("corp", **realm([f"http://{listen}/crm/mcp"], redirect, console))
    return SimpleNamespace(issuer=issuer, listen=listen, redirect=redirect, console=console)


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


def third_partys_server(issuer):
    """An MCP server that takes only the issuer's tokens for itself, and says whose they are."""
    upstream, keys = Upstream([tool("whoami")]), jwt.PyJWKClient(f"{issuer}/protocol/openid-connect/certs")

    async def handle(request):
        resource = f"{request.url.origin()}/mcp"
        if request.path == "/.well-known/oauth-protected-resource/mcp":
            return web.json_response({"resource": resource, "authorization_servers": [issuer]})
        if not (token := request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        claims = jwt.decode(token, keys.get_signing_key_from_jwt(token), issuer=issuer, audience=resource)
        upstream.answers["whoami"] = text_result(claims["preferred_username"])
        return await upstream._handle(request)

    return serving(handle)


@pytest.mark.timeout(600)
async def test_clients_register_and_two_people_connect_their_own_accounts_in_a_browser(identity, tmp_path):
    need("chromium")
    stack, people = Stack(tmp_path), ("ana", "bob")
    pages = {"clientId": "customs", "secret": PASSWORD, "redirectUris": [f"{stack.base}/me/sign-in/callback"]}
    company = identity.realm("company", users=list(map(user, people)), clients=[pages])
    hub = identity.realm(
        "hub",
        users=[user(f"{name}-at-hub") for name in people],
        revokeRefreshToken=True,
        accessTokenLifespan=5,
    )

    async def sign_in_as(page, name):
        await page.locator("#username").fill(name)
        await page.locator("#password").fill(PASSWORD)
        await page.locator("#kc-login").click()

    async def visit(browser, name):
        page = await (await browser.new_context()).new_page()
        page.set_default_timeout(90_000)
        tasks = []

        async def client_sign_in(url):
            await page.goto(url)
            await sign_in_as(page, name)

        async def open_url(url):
            tasks.append(asyncio.create_task(client_sign_in(url)))

        async with python_client(stack.url(), auth=BrowserAuth("an IDE", open_url=open_url)) as client:
            await asyncio.gather(*tasks)
            link = (await client.call_tool("whoami")).content[0].text.split()[-1]
            await page.goto(link)
            await page.get_by_role("button", name="Allow and connect").click()
            await sign_in_as(page, f"{name}-at-hub")
            await page.get_by_role("heading", name="Connected").wait_for()
            first = (await client.call_tool("whoami")).content[0].text
            await asyncio.sleep(5 * (name == "ana"))  # so that her token is refreshed
            return first, (await client.call_tool("whoami")).content[0].text

    with third_partys_server(hub) as server:
        identity.open_registration("company", stack.url())
        identity.open_registration("hub", f"{server}/mcp")
        oidc = {
            "issuer": company,
            "client_id": "customs",
            "client_secret": PASSWORD,
            "viewers": {"groups": ["x"]},
        }
        route = {
            "upstream": f"{server}/mcp",
            "credential": {"type": "connect"},
            "agents": {"*": {"tools": ["*"]}},
        }
        stack.configure(
            issuers=[{"issuer": company, "preset": "keycloak"}], console={"oidc": oidc}, routes={"crm": route}
        )
        with stack.running("gateway"):
            async with async_playwright() as playwright:
                browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
                assert [await visit(browser, name) for name in people] == [
                    (f"{it}-at-hub",) * 2 for it in people
                ]
            assert f"ok    provider of crm: {hub}" in stack.customs("doctor").stdout
    assert len({event["record"].get("agent") for event in stack.events("call")} - {None, ""}) == 2
