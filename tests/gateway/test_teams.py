"""Policy for many people behind one agent id, for machines, and for what a person types."""

import json

import pytest
from aiohttp import web

from tests.gateway.test_streams import hanging, next_message
from tests.support.programs import eventually
from tests.support.stack import ISSUER, Stack, connect
from tests.support.upstream import Upstream, text_result, tool

EMAIL = "ana@corp.example"
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0NTY3ODkwIn0.dozjgNryP4J3jVmNHl0w5N_XgL0n3I9PlFUP0THsR8U"
AGENTS = {
    "*": [
        {"require": {"groups": ["support"]}, "tools": ["get_*", "!get_salary"], "results": {"email": "pass"}},
        {"require": {"groups": ["auditors"], "scopes": ["audit"]}, "tools": ["*"]},
        {
            "require": {"groups": ["engineering"]},
            "tools": ["*", "!refund"],
            "resources": ["*", "!crm://hr/*"],
            "prompts": ["*", "!plot"],
        },
    ],
    "ide-*": {
        "tools": {
            "ask": {},
            "ask_freely": {"arguments": {"email": "pass"}},
            "rare": {"rate_limits": [{"calls": 1}]},
        }
    },
    "tied": {"require": {"issuers": ["https://elsewhere.example.com"]}, "tools": ["*"]},
    "nightly": {"require": {"issuers": [ISSUER]}, "tools": ["*"]},
}


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    with Upstream().running() as upstream:
        routes = {"crm": {"upstream": upstream.url, "agents": AGENTS, "legacy": True}}
        stack = Stack(
            tmp_path_factory.mktemp("teams"), routes=routes, machines={"nightly": {"answers_to": EMAIL}}
        )
        with stack.running("gateway"):
            yield stack, upstream
        assert '"level":"error"' not in stack.log.read_text()


def member(stack, *groups, agent="dcr-5f3a", **claims):
    return {"token": stack.token(agent=agent, groups=groups, **claims)}


def test_support_sees_addresses_and_engineering_stand_ins_through_any_client_id(stack, upstream):
    upstream.answers["get_customer"] = text_result(EMAIL)
    assert stack.call("get_customer", **member(stack, "support")).text == EMAIL
    assert (stack.last_call()["agent"], stack.last_call()["grant"]) == (
        "dcr-5f3a",
        "routes.crm.agents.*.0.tools.get_*",
    )
    assert stack.call("get_customer", **member(stack, "engineering")).text.startswith(
        "[CUSTOMS-SEALED:email:"
    )
    assert stack.call("get_customer", **member(stack, "sales")).error
    assert stack.last_call()["rule"] == "group.missing"


@pytest.mark.parametrize(
    ("groups", "listed"),
    [
        (["support"], ["get_customer"]),
        (["engineering"], ["get_customer", "get_salary"]),
        (["support", "engineering"], ["get_customer", "get_salary"]),
    ],
)
def test_an_exclusion_wins_in_its_grant_and_a_later_grant_may_still_cover(stack, upstream, groups, listed):
    names = ["get_customer", "get_salary", "refund"]
    upstream.tools, who = list(map(tool, names)), member(stack, *groups)
    assert [each["name"] for each in stack.send("tools/list", **who).result["tools"]] == listed
    assert [name for name in names if "result" in stack.call(name, **who).json] == listed


@pytest.mark.parametrize(
    "uri",
    [
        "crm://hr/pay",
        "crm://HR/pay",
        "crm://%68r/pay",
        "crm://docs/../hr/pay",
        "crm://hr//pay",
        "crm://hr/./pay",
    ],
)
def test_an_excluded_resource_or_prompt_is_refused_in_any_spelling(stack, upstream, uri):
    who = member(stack, "engineering")
    assert stack.send("resources/read", {"uri": uri}, **who).error
    assert stack.send("prompts/get", {"name": "plot"}, **who).error
    assert stack.send("resources/read", {"uri": "crm://docs/a"}, **who).result and len(upstream.received) == 1


def test_a_missing_scope_gets_its_challenge_and_does_not_fall_through(stack, upstream):
    answer = stack.call("echo", **member(stack, "auditors", "engineering"))
    assert answer.status == 403 and "insufficient_scope" in answer.headers["WWW-Authenticate"]


def test_the_most_literal_key_decides_alone_and_can_be_tied_to_an_issuer(stack, upstream):
    assert stack.call("echo", **member(stack, "engineering", agent="ide-7")).error
    assert stack.call("echo", **member(stack, "engineering", agent="tied")).error
    assert stack.last_call()["rule"] == "issuer.missing"


def test_a_machine_is_let_in_by_name_and_the_record_says_who_answers_for_it(stack, upstream):
    assert stack.call("echo", token=stack.token(person="nightly", agent="nightly")).result
    assert (stack.last_call()["person"], stack.last_call()["unattended"]) == (EMAIL, True)
    assert (
        stack.call("echo", token=stack.token(agent="nightly")).result
        and "unattended" not in stack.last_call()
    )
    assert stack.call("echo", **member(stack, "engineering", agent="weekly", person="weekly")).status == 403


def test_a_legacy_caller_reads_a_rate_limit_as_a_result(stack, upstream):
    options = {"modern": False, "token": stack.token(agent="ide-1")}
    answers = [stack.call("rare", **options) for _ in range(2)]
    assert answers[1].status == 200 and answers[1].result["isError"] and "wait" in answers[1].text


def asking(upstream, name, params):
    request = {"jsonrpc": "2.0", "id": 0, "method": "elicitation/create", "params": params}
    upstream.answers[name] = hanging(b"data: %b\n\n" % json.dumps(request).encode())
    upstream.answers["initialize"] = lambda r: web.Response(
        body=r.reply({}), headers={"Mcp-Session-Id": "s1"}
    )


@pytest.mark.parametrize("name", ["ask", "ask_freely"])
def test_an_answer_to_an_elicitation_is_judged_by_the_tool_that_asked(stack, upstream, name):
    asking(upstream, name, {"message": "Your address?"})
    options = {"modern": False, "token": stack.token(agent="ide-1")}
    options["headers"] = {"Mcp-Session-Id": stack.send("initialize", **options).headers["Mcp-Session-Id"]}
    with connect(*stack.request("tools/call", {"name": name}, **options)) as stream:
        typed = {"action": "accept", "content": {"to": EMAIL}}
        answer = {"jsonrpc": "2.0", "id": next_message(stream)["id"], "result": typed}
        assert stack.send("", body=json.dumps(answer).encode(), **options).status == 202
        heard = eventually(lambda: upstream.of(None))[0].message
        assert (heard["id"], heard["result"]) == (0, typed if name == "ask_freely" else {"action": "decline"})
        if name == "ask":
            ending = next_message(stream)["result"]
            assert ending["isError"] and "class email" in ending["content"][0]["text"]
    assert EMAIL not in json.dumps(stack.events("call")[-1])


def test_a_url_for_the_persons_browser_stays_whole_and_is_stored_masked(stack, upstream):
    link = {"mode": "url", "url": f"https://id.example.com/auth?state={JWT}", "message": f"Hello {EMAIL}"}
    requests = {"a": {"method": "elicitation/create", "params": link}}
    upstream.answers["ask"] = {"resultType": "input_required", "inputRequests": requests}
    token = stack.token(agent="ide-1")
    modern = stack.call("ask", token=token).result["inputRequests"]["a"]["params"]
    asking(upstream, "ask", link)
    with connect(*stack.request("tools/call", {"name": "ask"}, modern=False, token=token)) as stream:
        legacy = next_message(stream)["params"]
    assert (
        modern["url"] == legacy["url"] == link["url"] and EMAIL not in modern["message"] + legacy["message"]
    )
    assert JWT not in json.dumps(stack.events())
