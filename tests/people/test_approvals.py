"""A person approves risky calls."""

import asyncio
import json
import shutil
import time

import mcp_types
import pytest
from mcp.shared.exceptions import MCPError
from playwright.async_api import async_playwright, expect

from gateway.approvals.requests import MAX_WAITING
from infra.config_file import load_config
from tests.support.conversation import Conversation
from tests.support.programs import eventually, need
from tests.support.provider import link_in
from tests.support.servers import python_client, typescript_client
from tests.support.stack import META, Stack, fetch
from tests.support.upstream import text_result

OPENS_URLS = {"_meta": META | {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {"url": {}}}}}


def test_an_approval_is_for_those_very_arguments_and_runs_once(company, ana):
    arguments = {"n": 2**70, "order": "7"}
    link = link_in(ana.call("bank", "receipt", arguments))
    held = company.one.last_call()
    assert (held["decision"], held["rule"], held["outcome"]) == (
        "block",
        "approval.required",
        "not_forwarded",
    )
    assert link_in(ana.call("bank", "receipt", {"order": "7", "n": 2**70}, at=company.two)) == link
    assert str(2**70) in ana.browser.get(link).text and ana.decide(link).status_code == 200
    assert link_in(ana.call("bank", "receipt", arguments | {"n": 2**70 + 1})) != link
    assert (
        link_in(ana.call("bank", "receipt", arguments, agent="other")) != link and not company.upstream.calls
    )

    answers = ana.race(50, "bank", "receipt", arguments)
    assert sum(not it.result.get("isError") for it in answers) == len(company.upstream.calls) == 1
    assert len({link_in(it) for it in answers if it.result.get("isError")} - {link}) == 1
    records = [it["record"] for stack in (company.one, company.two) for it in stack.events()]
    linked = [it for it in records if it.get("approval") == held["approval"]]
    assert sorted(it["rule"] for it in linked) == [
        "action.approve_call",
        "approval.granted",
        *["approval.required"] * 2,
    ]
    assert [it["approved_by"] for it in linked if "approved_by" in it] == [ana.name]


def test_a_group_decides_above_the_amount_and_never_the_requester_or_a_stranger(company, newcomer):
    asker, colleague, stranger = newcomer("finance"), newcomer("finance"), newcomer("sales")
    assert not asker.call("bank", "refund", {"amount": 500}).result.get("isError")
    link_in(asker.call("bank", "refund", {"amount": "501"}))
    link = link_in(asker.call("bank", "refund", {"amount": 501}))
    assert "Someone else" in asker.browser.get(link).text and stranger.browser.get(link).status_code == 403
    assert [it.decide(link).status_code for it in (asker, stranger)] == [403, 403]
    assert link in colleague.browser.get(f"{company.one.base}/me").text
    assert colleague.decide(link, "deny", reason="Too much; ask ana@corp.example").status_code == 200
    assert colleague.decide(link).status_code == 409
    for _ in range(2):
        denied = asker.call("bank", "refund", {"amount": 501})
        assert "Too much; ask [CUSTOMS" in denied.text and "/me/" not in denied.text
    assert (
        link not in colleague.browser.get(f"{company.one.base}/me").text and len(company.upstream.calls) == 1
    )


def test_an_elicitations_answer_or_a_bearer_token_approves_nothing(company, ana):
    call = {"name": "receipt", "arguments": {}, **OPENS_URLS}
    asked = ana.send("bank", "tools/call", call).result
    ((key, request),) = asked["inputRequests"].items()
    link = request["params"]["url"]
    assert (
        fetch(link, "POST", b"decision=approve", {"Authorization": f"Bearer {ana.token('bank')}"}).status
        == 401
    )
    for more in ({}, {"requestState": "customs-wait.8"}):
        assert (
            link_in(
                ana.send("bank", "tools/call", call | more | {"inputResponses": {key: {"action": "accept"}}})
            )
            == link
        )
    assert company.upstream.calls == []


def test_a_request_and_its_approval_expire_and_waiting_ones_are_bounded(company, ana):
    link = link_in(ana.call("bank", "hasty"))
    assert ana.decide(link).status_code == 200
    time.sleep(3)
    assert link_in(ana.call("bank", "hasty")) != link
    answers = [ana.call("bank", "receipt", {"n": n}) for n in range(MAX_WAITING + 1)]
    assert "wait for approval already" in answers[-1].text and company.upstream.calls == []


def test_an_approved_call_may_answer_its_servers_question_and_no_more(company, ana):
    def ask_first(received):
        asking = {"resultType": "input_required", "requestState": "step-1"}
        return text_result("done") if "requestState" in received.params else asking

    company.upstream.answers["wizard"] = ask_first
    ana.decide(link_in(ana.call("bank", "wizard")))
    again = {
        "name": "wizard",
        "arguments": {},
        "requestState": ana.call("bank", "wizard").result["requestState"],
    }
    assert ana.send("bank", "tools/call", again).text == "done"
    assert link_in(ana.send("bank", "tools/call", again)) and len(company.upstream.calls) == 2


def test_the_page_shows_restored_values_and_hidden_characters_but_no_secret(company, ana):
    company.upstream.answers["get_contact"] = text_result("bob@partner.example")
    secret = "ghp_" + "Zx9Lq2" * 6
    arguments = {"to": ana.call("bank", "get_contact").text, "text": f"<b>pay\u202e {secret}"}
    assert arguments["to"].startswith("[CUSTOMS-")
    page = ana.browser.get(link_in(ana.call("bank", "receipt", arguments))).text
    assert "bob@partner.example" in page and "&lt;b&gt;pay\\u202e [CUSTOMS-REDACTED:secret]" in page
    assert b"bob@partner" not in company.postgres.tool("pg_dump", company.database).stdout


async def test_in_a_browser_official_clients_of_both_eras_are_approved_and_denied(company, ana, newcomer):
    need("chromium")
    hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
    company.upstream.answers["initialize"] = hello | {"serverInfo": {"name": "bank", "version": "1"}}
    url, token, stranger, pages = company.one.url("bank"), ana.token("bank"), newcomer(), {}

    async def visit(person, link):
        if person.name not in pages:
            context = await browser.new_context(viewport={"width": 360, "height": 740})
            await context.add_cookies([{"name": "login", "value": person.name, "url": company.issuer.url}])
            pages[person.name] = await context.new_page()
        await pages[person.name].goto(link)
        return pages[person.name]

    async def decide(link, button):
        await expect((await visit(stranger, link)).get_by_role("alert")).to_contain_text(
            "nothing here for you"
        )
        page = await visit(ana, link)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        await page.get_by_label("A reason").fill("not today")
        await page.get_by_role("button", name=button).click()
        await expect(page.get_by_role("status")).to_contain_text(
            "Approved" if button == "Approve" else "Denied"
        )

    deciding = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for mode in ("auto", "legacy"):
            for button in ("Approve", "Deny"):
                arguments = {"note": f"{mode} {button} " + "wide" * 40}

                async def open_url(context, params, button=button):
                    deciding.append(asyncio.create_task(decide(params.url, button)))
                    return mcp_types.ElicitResult(action="accept")

                async with python_client(url, token, mode=mode, elicitation_callback=open_url) as client:
                    if mode == "legacy":
                        with pytest.raises(MCPError) as held:
                            await client.call_tool("receipt", arguments)
                        assert held.value.error.code == -32042
                        await decide(held.value.error.data["elicitations"][0]["url"], button)
                    result = await client.call_tool("receipt", arguments)
                await asyncio.gather(*deciding)
                assert ("not today" in result.content[0].text) == bool(result.is_error) == (button == "Deny")
        for negotiate in (True, False):
            call = (typescript_client, url, token, negotiate, "receipt", {"negotiate": negotiate})
            await decide(
                (await asyncio.to_thread(*call))["result"]["content"][0]["text"].split()[-1], "Approve"
            )
            assert not (await asyncio.to_thread(*call))["result"].get("isError")
    assert len(company.upstream.calls) == 4


def test_with_no_sign_in_an_operator_decides_and_the_record_and_an_alert_link_it_all(company, tmp_path):
    stack = Stack(tmp_path, routes={"crm": company.routes()["bank"]})
    with stack.running() as process:
        link, other = (link_in(stack.call("receipt", {"n": n})) for n in (1, 2))
        assert (
            link_in(stack.call("receipt", {"n": 1})) == link
            and "No sign-in is set up" in fetch(link).body.decode()
        )
        first, second = map(
            json.loads, stack.customs("approvals", "list", "--format", "jsonl").stdout.splitlines()
        )
        assert (first["url"], second["url"]) == (link, other)
        assert '{"n": 1}' in stack.customs("approvals", "show", first["id"]).stdout
        stack.customs("approvals", "approve", first["id"])
        stack.customs("approvals", "deny", second["id"], "--reason", "not that one")
        assert "decided already" in stack.customs("approvals", "approve", second["id"], code=1).stderr
        assert "not that one" in stack.call("receipt", {"n": 2}).text

        stack.customs("tools", "quarantine", "crm", "receipt")
        eventually(lambda: "quarantine" in stack.call("receipt", {"n": 3}).body.decode())
        assert "quarantine" in stack.call("receipt", {"n": 1}).error["message"]
        stack.customs("tools", "quarantine", "crm", "receipt", "--release")
        eventually(lambda: "result" in stack.call("receipt", {"n": 1}).json)
        process.terminate()
    rows = [row for row in stack.rows() if row["approval"] == first["id"]]
    assert [row["decision"] for row in rows] == ["block", "block", "pass"] and "@" in rows[-1]["approved_by"]
    alerts = stack.customs("alerts", "--format", "jsonl").stdout
    assert alerts.count(link) == 1 and len(company.upstream.calls) == 1

    bank = company.routes()["bank"]
    Stack(tmp_path / "free", routes={"crm": bank | {"agents": {"bot": {"tools": ["*"]}}}})
    assert "0 of" in stack.customs("policy", "replay", stack.path).stderr
    assert (
        '"was":"block"'
        in stack.customs("policy", "replay", tmp_path / "free/customs.yaml", "--format", "jsonl").stdout
    )


async def test_a_viewer_opens_only_their_own_records_and_those_that_ask_them(tmp_path):
    tools = {"own": {"approval": {}}, "pay": {"approval": {"groups": ["finance"]}}}
    talk = Conversation(tmp_path, agents={"bot": {"tools": tools}})
    machines = {"bot": {"answers_to": "Dee@example.com"}}
    talk.stack.configure(machines=machines)
    talk.registry.install(talk.registry.reconcile(load_config(talk.stack.path), None))
    talk.registry.in_force.servers["crm"].transport = talk
    for person, name in [("ana", "own"), ("bob", "own"), ("cy", "pay"), (None, "own")]:
        listed = [{"result": {"tools": []}}]
        await talk.call("tools/call", {"name": name}, replies=listed, token=talk.stack.token(person=person))

    async def askers(*viewer):
        return [each.person for each in await talk.registry.in_force.requests.around(*viewer)]

    assert await askers("ana", ["ana"], ["sales"]) == ["ana"]
    assert await askers("eve", ["eve"], ["finance"]) == ["cy"]
    assert await askers("d-1", ["d-1", "dee@example.com"], []) == ["Dee@example.com"]
