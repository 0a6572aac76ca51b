"""`customs console` beside a running stack, with sign-in through an issuer that insists on PKCE."""

import base64
import secrets
import time
from hashlib import sha256

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from playwright.sync_api import expect
from yarl import URL

from tests.console.web.site import reloading
from tests.support.programs import eventually
from tests.support.stack import KEY, KEY_SET, Stack, fetch
from tests.support.upstream import serving


class Issuer:
    """Signs in whoever `claims` names, without asking."""

    def reset(self):
        self.methods, self.key, self.codes = ["S256"], KEY, {}
        self.claims = {"sub": "u-1", "preferred_username": "vera", "groups": ["analysts"]}

    async def handle(self, request):
        if request.path == "/authorize":
            self.codes[code := secrets.token_hex()] = asked = request.query
            raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"]))
        if request.path == "/token":
            return self._token(await request.post())
        paths = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
        metadata = {name: f"{self.url}/{path}" for name, path in paths.items()}
        metadata |= {"issuer": self.url, "code_challenge_methods_supported": self.methods}
        return web.json_response(KEY_SET if request.path == "/keys" else metadata)

    def _token(self, form):
        asked = self.codes.pop(form["code"])
        challenge = base64.urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest()).decode()
        proven = ("S256", challenge.rstrip("="), form["redirect_uri"])
        if (asked["code_challenge_method"], asked["code_challenge"], asked["redirect_uri"]) != proven:
            return web.json_response({"error": "invalid_grant"}, status=400)
        claims = {"iss": self.url, "aud": "console", "nonce": asked["nonce"]}
        claims |= {"iat": int(time.time()), "exp": int(time.time()) + 600, **self.claims}
        key = jwt.Key.load(self.key, "RS256")
        return web.json_response({"id_token": jwt.encode(claims, key, "RS256", {"kid": "k1"})})


@pytest.fixture(scope="module")
def team(site, tmp_path_factory):
    issuer = Issuer()
    with serving(issuer.handle) as url:
        issuer.url = url.replace("127.0.0.1", "localhost")  # another site, as far as cookies go
        oidc = {"issuer": issuer.url, "client_id": "console"}
        oidc |= {"viewers": {"groups": ["analysts"]}, "approvers": {"groups": ["security"]}}
        shared = {"routes": site.settings["routes"], "data_dir": str(site.folder / ".customs")}
        stack = Stack(tmp_path_factory.mktemp("team"), console={"oidc": oidc}, **shared)
        with stack.running("console"):
            stack.issuer = issuer
            yield stack


@pytest.fixture
def issuer(team):
    team.issuer.reset()
    return team.issuer


def sign_in(page, address):
    page.goto(address)
    page.get_by_role("link", name="Continue with single sign-on").click()


def test_a_viewer_reads_but_cannot_act_and_an_approver_can(site, team, issuer, page):
    site.change("spare", "A changed tool.")
    sign_in(page, review := f"{team.admin}/tools/review?route=crm&tool=spare")
    expect(page).to_have_url(review)
    expect(page.locator(".who")).to_have_text("vera · viewer")
    expect(reloading(page, page.locator("ins"))).to_contain_text("A changed tool.")
    expect(page.locator("main button")).to_have_count(0)
    form = {"csrf": page.locator("[name=csrf]").input_value(), "digest": page.locator("dd").last.inner_text()}
    for path in ("/tools/approve", "/tools/quarantine", "/agents/suspend", "/alerts"):
        answer = page.request.post(f"{team.admin}{path}?route=crm&tool=spare&agent=bot", form=form)
        assert (answer.status, "Only an approver" in answer.text()) == (403, True)
    assert "lookup" in page.request.get(f"{team.admin}/calls").text()
    assert site.listed()["spare"] == "A tool."

    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(f"{team.admin}/sign-in")
    issuer.claims = {"sub": "u-2", "preferred_username": "ann", "groups": ["security"]}
    sign_in(page, review)
    page.get_by_role("button", name="Approve").click()
    eventually(lambda: site.listed()["spare"] == "A changed tool.")
    assert eventually(lambda: site.actions(target="spare")) == [("approve", "ann (u-2)")]


@pytest.mark.parametrize(
    ("claims", "settings", "words"),
    [
        ({}, {"methods": ["plain"]}, "does not list S256"),
        ({}, {"methods": None}, "does not list S256"),
        ({}, {"key": rsa.generate_private_key(65537, 2048)}, "None of the issuer's keys"),
        ({"groups": ["sales"]}, {}, "You have no role"),
        ({"aud": "another"}, {}, "Audience"),
        ({"iss": "https://elsewhere.example"}, {}, "Invalid issuer"),
        ({"nonce": "old"}, {}, "another sign-in"),
        ({"exp": 1}, {}, "expired"),
    ],
)
def test_a_bad_sign_in_is_refused_with_the_reason(team, issuer, page, claims, settings, words):
    issuer.claims |= claims
    vars(issuer).update(settings)
    sign_in(page, team.admin)
    expect(page.get_by_role("alert")).to_contain_text(words)
    assert page.request.get(f"{team.admin}/calls", max_redirects=0).status == 303


def test_a_code_is_useless_in_another_browser(team, issuer, page):
    started = fetch(f"{team.admin}/sign-in/start")
    callback = fetch(started.headers["Location"]).headers["Location"]
    assert page.goto(callback).status == 403
    own = URL(page.request.get(f"{team.admin}/sign-in/start", max_redirects=0).headers["location"])
    page.goto(str(URL(callback).update_query(state=own.query["state"])))
    expect(page.get_by_role("alert")).to_contain_text("invalid_grant")


def test_neither_a_link_nor_a_local_session_works_once_oidc_is_set(site, team, page):
    assert fetch(site.link().replace(site.admin, team.admin)).status == 403
    page.goto(site.link())
    [cookie] = page.context.cookies()
    copied = f"customs-session-{URL(team.admin).port}={cookie['value']}"
    assert fetch(f"{team.admin}/calls", headers={"Cookie": copied}).status == 303


def test_a_removed_approver_can_neither_act_nor_sign_in(team, issuer, page):
    issuer.claims = {"sub": "u-2", "groups": ["security"]}
    sign_in(page, f"{team.admin}/tools")
    form, before = {"csrf": page.locator("[name=csrf]").input_value()}, team.settings["console"]

    def act():
        return page.request.post(f"{team.admin}/agents/resume?agent=nobody", form=form).status

    assert act() == 200
    team.configure(console={"oidc": before["oidc"] | {"approvers": {"groups": ["others"]}}})
    try:
        eventually(lambda: act() == 401, 20)
        sign_in(page, team.admin)
        expect(page.get_by_role("alert")).to_contain_text("You have no role")
    finally:
        team.configure(console=before)
        eventually(lambda: act() == 200, 20)


def test_two_tabs_sign_in_at_once_and_both_can_act(team, issuer, page):
    issuer.claims = {"sub": "u-2", "groups": ["security"]}
    tabs = {"/access": page, "/calls": page.context.new_page()}

    def start(path):
        answer = page.request.get(f"{team.admin}/sign-in/start", params={"next": path}, max_redirects=0)
        return answer.headers["location"]

    for _ in range(8):
        start("/" + "abandoned" * 200)
    for path, address in [(path, start(path)) for path in tabs]:
        tabs[path].goto(address)
        expect(tabs[path]).to_have_url(team.admin + path)
    assert len(page.context.cookies(team.admin)) == 4  # the session, and the latest three abandoned
    form = {"csrf": page.locator("[name=csrf]").first.input_value()}
    assert page.request.post(f"{team.admin}/agents/resume?agent=nobody", form=form).ok
