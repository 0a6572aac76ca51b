"""Nothing without a sign-in, and no action from another site."""

import re

import pytest
from aiohttp import web
from playwright.sync_api import expect

from console.web import signin
from console.web.gate import ROUTES
from tests.support.stack import fetch
from tests.support.upstream import serving


def test_the_printed_link_signs_in_once(site, page, browser):
    page.goto(site.admin)
    expect(page.get_by_role("heading")).to_have_text("Sign in to Customs")
    link = re.search(r"http://\S+/sign-in/link\?code=\S+", site.log.read_text())[0]
    page.goto(link)
    expect(page.locator("h1")).to_have_text("Overview")
    assert fetch(link).status == 403
    assert page.evaluate("document.cookie") == ""


def test_signing_out_ends_the_session_even_for_a_copy_of_its_cookie(site, page):
    page.goto(site.customs("console", "--link").stdout.strip())
    [cookie] = page.context.cookies()

    def status(value):
        return fetch(f"{site.admin}/calls", headers={"Cookie": f"{cookie['name']}={value}"}).status

    assert (status(cookie["value"]), status(cookie["value"][:-8])) == (200, 303)
    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(f"{site.admin}/sign-in")
    assert status(cookie["value"]) == 303


def test_no_route_serves_anything_without_a_sign_in(site):
    call_id = site.store.value("SELECT call_id FROM calls")
    for route in (*ROUTES, *signin.routes):
        path = re.sub(r"\{\w+:(\w+).*?\}", r"\1", route.path).replace("{id}", call_id)
        answer = fetch(site.admin + path, route.method)
        if route.method == "GET":
            assert (answer.status, answer.body) == (303, b""), path
            assert answer.headers["Location"].startswith("/sign-in")
        else:
            assert answer.status == 401, path
        assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
    assert fetch(f"{site.admin}/sign-in", headers={"Host": "elsewhere.example"}).status == 421


@pytest.mark.parametrize(("host", "status"), [("localhost", 401), ("127.0.0.1", 403)])
def test_a_form_on_another_site_or_port_changes_nothing_even_with_the_token(site, page, host, status):
    page.goto(site.link())
    token, action = page.locator("[name=csrf]").input_value(), "/tools/quarantine?route=crm&tool=spare"
    form = f"<form method=post action='{site.admin}{action}'><input name=csrf value={token}><button>Go"

    async def other_site(request):
        return web.Response(text=form, content_type="text/html")

    with serving(other_site) as url:
        page.goto(url.replace("127.0.0.1", host))
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_contain_text(f"Error {status}")
    assert page.request.post(site.admin + action, form={"csrf": "a guess"}).status == 403
    assert "quarantined" not in page.request.get(f"{site.admin}/tools?name=spare").text()


@pytest.mark.parametrize(
    "wanted", ["//elsewhere.example", "/\\elsewhere.example", "https://elsewhere.example"]
)
def test_signing_in_never_leads_to_another_host(site, page, wanted):
    page.goto(site.link())
    answer = page.request.get(f"{site.admin}/sign-in", params={"next": wanted}, max_redirects=0)
    assert answer.headers["location"] == "/"


def test_bad_addresses_get_a_page_that_says_why(site, page):
    page.goto(site.link())
    for path, status, words in (
        ("/?since=soon", 400, "is not a time"),
        ("/?since=1h&until=2h", 400, "must come before"),
        ("/?since=1970-01-01&until=2099-12-31", 200, "Top agents"),
        ("/?since=2020-01-01&until=2020-01-02", 200, "No calls in this time range"),
        ("/calls?since=0001-01-01&until=0001-01-02", 200, "No call matches"),
        ("/calls?at=0001-01-01&person=%00%FF'", 200, "No call matches"),
        ("/calls?until=9999-12-31", 200, "lookup"),
        ("/calls?decision=maybe", 400, "Choose one of"),
        ("/calls/nothing", 404, "No call has this id"),
        ("/lineage?person=nobody", 200, "No calls for this person"),
        ("/alerts?page=-1", 400, "no such list"),
        ("/tools/review", 404, "has not seen this tool"),
        ("/sql?query=SELECT+1", 404, "no such page"),
    ):
        answer = page.request.get(site.admin + path)
        assert (answer.status, words in answer.text()) == (status, True), path


def test_a_one_time_link_leads_to_the_page_that_was_asked_for(site, page):
    page.goto(wanted := f"{site.admin}/calls?agent=rogue")
    page.goto(site.link())
    expect(page).to_have_url(wanted)
    page.goto(site.link())
    expect(page.locator("h1")).to_have_text("Overview")
