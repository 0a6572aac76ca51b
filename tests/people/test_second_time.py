"""Approvals and connections where they meet other features, and the second time round."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.people.company import CHILD
from tests.people.test_approvals import OPENS_URLS
from tests.support.programs import eventually
from tests.support.provider import link_in
from tests.support.stack import Stack, connect
from tests.support.upstream import text_result

OUTSIDER = "eve@evil.example"


def test_a_browser_that_leaves_still_finishes_what_it_began(company, ana):
    """A second click makes a browser drop its first request."""
    page = ana.browser.get(link_in(ana.call("hub", "whoami")))
    onward = ana.browser.submit(page, follow=False).headers["Location"]
    back = ana.browser.get(onward, follow_redirects=False).headers["Location"]
    company.third_party.delay = 0.5
    with contextlib.suppress(httpx2.TimeoutException):
        ana.browser.get(back, timeout=0.2)
    eventually(lambda: ana.call("hub", "whoami").text == ana.name, 10)


def test_a_double_click_decides_once_and_says_so_both_times(company, ana):
    page = ana.browser.get(link_in(ana.call("bank", "receipt")))
    with ThreadPoolExecutor() as threads:
        clicks = list(threads.map(lambda _: ana.browser.submit(page, decision="approve"), range(2)))
    assert [(it.status_code, "Approved" in it.text) for it in clicks] == [(200, True)] * 2
    assert ana.browser.submit(page, decision="deny").status_code == 409
    assert company.actions(ana.name) == [("approve_call", ana.name)]


def test_a_double_click_on_consent_leads_to_one_visit_to_the_provider(company, ana):
    page = ana.browser.get(link_in(ana.call("hub", "whoami")))
    first, second = (ana.browser.submit(page, follow=False).headers["Location"] for _ in range(2))
    assert first == second and "Connected" in ana.browser.get(first).text


def test_a_call_spends_its_approval_even_if_its_destination_was_allowed_with_it(company, ana):
    ana.call("desk", "inbox")
    page = ana.browser.get(link_in(ana.call("desk", "send", {"to": OUTSIDER})))
    fingerprint = page.text.partition('name="allow-')[2].partition('"')[0]
    ana.browser.submit(page, decision="approve", **{f"allow-{fingerprint}": "on"})
    assert not ana.call("desk", "send", {"to": OUTSIDER}).result.get("isError")
    assert company.one.last_call()["approved_by"] == ana.name
    ana.browser.submit(page, f"{company.one.base}/me/forget", destination=fingerprint)
    assert link_in(ana.call("desk", "send", {"to": OUTSIDER}))


def test_once_its_destination_is_known_a_denial_stands_and_a_waiting_request_goes(company, ana):
    denied, waiting = ({"to": "carol@partner.example", "n": n} for n in (1, 2))
    company.upstream.answers["contacts"] = text_result(json.dumps({"email": denied["to"]}))
    ana.call("desk", "inbox")
    ana.decide(link_in(ana.call("desk", "send", denied)), "deny")
    link = link_in(ana.call("desk", "send", waiting))
    ana.call("desk", "contacts")
    assert "a person denied" in ana.call("desk", "send", denied).text
    assert not ana.call("desk", "send", waiting).result.get("isError") and ana.decide(link).status_code == 403


def test_the_record_tells_the_trifecta_alert_what_was_tried_and_what_containment_judged(company, ana):
    ana.call("desk", "send", {"to": "bob@example.com"})
    assert company.one.last_call()["contained"]
    ana.call("desk", "send", {"to": "bob@example.com"}, agent="waived")
    assert "contained" not in company.one.last_call()
    ana.call("desk", "post", agent="sender")
    assert [company.one.last_call()[it] for it in ("rule", "labels")] == ["tool.denied", ["outbound"]]


def test_only_the_servers_own_state_continues_an_approved_call(company, ana):
    def act_and_ask(received):
        asking = {"resultType": "input_required", "requestState": f"step-{len(company.upstream.calls)}"}
        return text_result("done") if "requestState" in received.params else asking

    company.upstream.answers["wizard"] = act_and_ask
    ana.decide(link_in(ana.call("bank", "wizard")))
    assert ana.call("bank", "wizard").result["resultType"] == "input_required"
    assert link_in(ana.send("bank", "tools/call", {"name": "wizard", "arguments": {}, "inputResponses": {}}))
    assert len(company.upstream.calls) == 1


def test_an_approval_is_for_every_digit_of_a_number(company, ana):
    def call(amount):
        body = company.one.request("tools/call", {"name": "receipt", "arguments": {"n": "N"}})[2]
        return link_in(ana.call("bank", "receipt", body=body.replace(b'"N"', amount)))

    assert call(b"9007199254740992.0") != call(b"9007199254740993.0")


def test_an_amount_in_other_letter_case_is_held(company, ana):
    """Some servers match keys in any case, and take the last."""
    assert link_in(ana.call("bank", "refund", {"amount": 5, "Amount": 9000}))


def test_a_page_grows_no_faster_than_its_call(company, ana):
    arguments = {"k" * 10_000: [0] * 5000, "last": "<i>end\u202e"}
    page = ana.browser.get(link_in(ana.call("bank", "receipt", arguments))).text
    assert len(page) < 100_000 and "&lt;i&gt;end\\u202e" in page


def test_a_mark_that_this_replica_cannot_open_still_holds(company, ana, tmp_path):
    ana.call("desk", "inbox")
    with (behind := company.replica("behind", keys_dir=str(tmp_path))).running("gateway"):
        assert link_in(ana.call("desk", "purge", at=behind))


def test_a_stream_ends_with_the_connection_that_opened_it(company, ana):
    async def news(received):
        stream = await received.stream()
        for _ in range(150):
            await stream.write(b'data: {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}\n\n')
            await asyncio.sleep(0.1)
        return stream

    ana.connect("plain", "echo", key="another-key")
    company.upstream.answers["subscriptions/listen"] = news
    wanted = {"notifications": {"toolsListChanged": True}}
    request = company.two.request("subscriptions/listen", wanted, route="plain", token=ana.token("plain"))
    with connect(*request) as stream:
        assert b"list_changed" in stream.readline() + stream.readline()
        home = ana.browser.get(f"{company.one.base}/me")
        ana.browser.submit(home, f"{home.url}/disconnect", route="plain")
        assert b"connection has ended" in stream.read()


def test_a_client_that_waits_at_a_replica_that_stops_carries_on_at_another(company, ana):
    call = {"name": "receipt", **OPENS_URLS}
    with (
        (leaving := company.replica("leaving")).running("gateway") as process,
        ThreadPoolExecutor() as threads,
    ):
        asked = ana.send("bank", "tools/call", call, at=leaving).result
        again = call | {"requestState": asked["requestState"]}
        waiting = threads.submit(ana.send, "bank", "tools/call", again, at=leaving)
        eventually(lambda: len(leaving.events("call")) == 2)
        process.terminate()
        again["requestState"] = waiting.result().result["requestState"]
    ana.decide(asked["inputRequests"]["customs"]["params"]["url"])
    assert ana.send("bank", "tools/call", again).text == "null"


@pytest.fixture(scope="module")
def office(_company, tmp_path_factory):
    """Two workers on SQLite, with a program of an older revision behind an endpoint."""
    once = {"approval": {}, "rate_limits": [{"calls": 1, "seconds": 1e6}]}
    agents = {"bot": {"tools": {"show": {"approval": {}}, "once": once}}}
    settings = {name: _company.settings[name] for name in ("console", "issuers")}
    settings["routes"] = {"files": {"upstream": CHILD, "agents": agents}}
    settings["endpoints"] = {"all": {"routes": ["files"], "legacy": True}}
    stack = Stack(tmp_path_factory.mktemp("office"), workers=2, **settings)
    with stack.running("gateway"):
        yield stack


def asking(office, person, tool, route="all", modern=True, **params):
    token = office.token(route, person.name, iss=person.company.issuer.url)
    return office.send("tools/call", {"name": tool, **params}, route=route, token=token, modern=modern)


@pytest.mark.parametrize("modern", [True, False])
def test_a_held_call_to_a_program_behind_an_endpoint_outlasts_a_reload_and_runs_once(office, ana, modern):
    link = link_in(asking(office, ana, "files_show", modern=modern))
    assert link_in(asking(office, ana, "show", "files")) == link
    office.configure(known_destinations=[f"{ana.name}@example.com"])
    assert "Approved" in ana.browser.submit(ana.browser.get(link), decision="approve").text
    heard = json.loads(asking(office, ana, "files_show", modern=modern).text)["heard"]
    assert [it["method"] for it in heard].count("tools/call") == 1
    assert link_in(asking(office, ana, "files_show", modern=modern)) != link


def test_a_client_that_waits_at_an_endpoint_carries_on(office, ana):
    asked = asking(office, ana, "files_show", **OPENS_URLS).result
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(
            asking, office, ana, "files_show", requestState=asked["requestState"], **OPENS_URLS
        )
        page = ana.browser.get(asked["inputRequests"]["customs"]["params"]["url"])
        ana.browser.submit(page, decision="approve")
    result = waiting.result().result
    if state := result.get("requestState"):
        result = asking(office, ana, "files_show", requestState=state, **OPENS_URLS).result
    assert "pid" in result["content"][0]["text"]


def test_a_held_call_does_not_use_up_the_rate_limit(office, ana):
    (link,) = {link_in(asking(office, ana, "files_once")) for _ in range(3)}
    ana.browser.submit(ana.browser.get(link), decision="approve")
    assert "pid" in asking(office, ana, "files_once").text
    assert asking(office, ana, "files_once").status == 429
