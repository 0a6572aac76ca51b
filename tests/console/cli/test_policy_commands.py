"""init, doctor, token and policy."""

import asyncio
import copy
import json

import pytest
from aiohttp import web
from ruamel.yaml import YAML

from console.services.policy.suggest import suggest
from infra.config_file import load_config
from schemas.config import Config
from schemas.config.reach import Reach
from schemas.config.routes import Route
from tests.support.programs import CUSTOMS, customs, eventually, free_port, running
from tests.support.servers import python_client, third_party
from tests.support.stack import Stack
from tests.support.upstream import Upstream, text_result, tool

EMAIL = "ana@corp.example"


def test_init_up_and_a_client_make_a_masked_call_and_a_block_leads_to_its_fix(tmp_path):
    async def query(sql):
        async with python_client(server["url"], server["headers"]["Authorization"].split()[1]) as client:
            return (await client.call_tool("execute_query", {"sql": sql})).content[0].text

    path, port = tmp_path / "customs.yaml", free_port()
    with third_party("motherduck", tmp_path) as url:
        printed = customs("init", url, "--allow", "execute_query", "--port", port, cwd=tmp_path).stdout
        (server,) = json.loads(printed)["mcpServers"].values()
        with running([CUSTOMS, "gateway"], tmp_path / "log", port=port, cwd=tmp_path):
            assert "SEALED:email" in asyncio.run(query("SELECT 'ana' || chr(64) || 'corp.example'"))
            reason = asyncio.run(query(f"SELECT length('{EMAIL}')"))
            assert (
                "`email: pass` under routes.motherduck.agents.my-agent.tools.execute_query.arguments"
                in reason
            )
            path.write_text(
                path.read_text().replace('"execute_query": {}', '"execute_query": {arguments: {email: pass}}')
            )
            eventually(lambda: "16" in asyncio.run(query(f"SELECT length('{EMAIL}')")))
    assert "exists" in customs("init", cwd=tmp_path, code=2).stderr


def test_init_grants_only_what_reads_and_keeps_the_servers_text_out_of_the_file(tmp_path):
    by_email = {
        "type": "object",
        "properties": {"contactEmail": {"type": "string"}, "city": {"type": "string"}},
    }
    tools = [tool("find_customer", inputSchema=by_email), tool("delete_customer"), tool("frobnicate")]
    tools += [tool("get_*"), tool("get_${HOME}"), tool('get_x": {}\n          "*')]
    with Upstream(tools).running() as upstream:
        customs("init", upstream.url, "--route", "crm", cwd=tmp_path)
    granted = load_config(tmp_path / "customs.yaml").routes["crm"].agents["my-agent"].tools
    assert {name: grant.arguments for name, grant in granted.items()} == {"find_customer": {"email": "pass"}}
    assert '#   "find_customer": {labels: [private]}' in (tmp_path / "customs.yaml").read_text()


def test_doctor_says_what_to_fix(tmp_path):
    with Upstream([tool("a")]).running() as new, Upstream().running() as old:
        old.answers = {
            "server/discover": lambda _: web.Response(status=400),
            "initialize": {"protocolVersion": "2025-06-18"},
        }
        urls = {"new": new.url, "old": old.url, "gone": "http://127.0.0.1:1/mcp"}
        routes = {
            name: {"upstream": url, "agents": {"bot": {"tools": ["a", "typo"]}}} for name, url in urls.items()
        }
        away = {"kafka": {"bootstrap": "127.0.0.1:1"}, "clickhouse": {"url": "http://127.0.0.1:1"}}
        printed = Stack(tmp_path, routes=routes, **away).customs("doctor", code=1).stdout
    assert "ok    route new: revision 2026-07-28, 1 tools; no tool matches the grant of typo" in printed
    assert "ok    route old: revision 2025-06-18" in printed
    assert all(f"FAIL  {name}" in printed for name in ("route gone", "Kafka", "ClickHouse"))


def test_token_mints_only_when_asked_to_and_explains_a_refusal(tmp_path):
    stack = Stack(tmp_path, routes={"crm": {"upstream": "http://127.0.0.1:1/mcp", "agents": {"bot": {}}}})
    assert "development_tokens" in stack.customs("token", code=2).stderr
    stack.configure(development_tokens=True)
    minted = stack.customs("token", "--person", "dev", "--scope", "a").stdout
    explained = " ".join(stack.customs("token", "-", stdin=minted).stdout.split())
    assert "person: dev agent: bot scopes: a route crm: accepted" in explained
    assert "refused with 403: no person" in stack.customs("token", stack.token(person="bot"), code=1).stdout
    assert f"it must be {stack.url()}" in stack.customs("token", stack.token("other"), code=1).stdout


AGENT = {
    "results": {"pii": "pass"},
    "tools": {
        "get_*": {},
        "send": {
            "arguments_schema": {"properties": {"to": {"format": "email"}}},
            "arguments": {"email": "pass"},
        },
    },
}


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    with Upstream().running() as upstream:
        upstream.answers["get_customer"] = text_result(EMAIL)
        stack = Stack(
            tmp_path_factory.mktemp("used"),
            routes={"crm": {"upstream": upstream.url, "agents": {"bot": AGENT}}},
        )
        with stack.running("gateway"):
            for name, arguments in [
                ("get_customer", {}),
                ("get_order", {}),
                ("drop", {}),
                ("send", {"to": EMAIL}),
            ]:
                stack.call(name, arguments)
            stack.call("get_order", headers={"Mcp-Name": "lie"})
            stack.send("tools/list")
    return stack


def replay(stack, agent):
    candidate, settings = stack.folder / "candidate.yaml", copy.deepcopy(stack.settings)
    settings["routes"]["crm"]["agents"]["bot"] = agent
    candidate.write_text(json.dumps(settings))
    rows = map(
        json.loads, stack.customs("policy", "replay", candidate, "--format", "jsonl").stdout.splitlines()
    )
    return [(row["target"], row["was"], row["decision"], bool(row["unsure"])) for row in rows]


def test_replay_lists_only_what_would_change_and_says_where_it_is_unsure(used):
    assert replay(used, AGENT) == []
    stricter = {
        "arguments_schema": {"properties": {"to": {"pattern": "@corp"}}},
        "arguments": {"email": "pass"},
    }
    assert replay(used, {"tools": {"get_customer": {}, "drop": {}, "send": stricter}}) == [
        ("get_customer", "pass", "redact", False),
        ("get_order", "pass", "block", False),
        ("drop", "block", "pass", True),
        ("send", "pass", "block", True),
    ]


def test_suggest_covers_what_was_used_and_no_more(used):
    agent = YAML(typ="safe").load(used.customs("policy", "suggest").stdout)["routes"]["crm"]["agents"]["bot"]
    cleared = {"results": {"email": "pass"}}
    assert agent == {
        "tools": {"get_customer": cleared, "get_order": {}, "send": AGENT["tools"]["send"] | cleared}
    }
    assert replay(used, agent) == []


def test_explain_names_the_line_that_decides(used):
    line = next(n for n, text in enumerate(used.path.read_text().splitlines(), 1) if '"pii"' in text)
    printed = used.customs("policy", "explain", "--tool", "get_x", "--result", EMAIL).stdout
    assert (
        f"customs.yaml:{line}: routes.crm.agents.bot.results.pii" in printed and "decision: pass" in printed
    )
    blocked = used.customs(
        "policy", "explain", "--tool", "get_x", "--arguments", f'{{"a": "{EMAIL}"}}', code=1
    )
    assert "a default" in blocked.stdout and "decision: block" in blocked.stdout


def test_cases_pass_or_fail_by_their_line(used):
    cases = used.folder / "cases.yaml"
    cases.write_text(
        "\ufeffcases:\r\n- {tool: get_x, expect: Pass}\r\n- {tool: x, expect: block, rule: tool.denied}\r\n"
    )
    used.customs("policy", "test", cases)
    cases.write_text("cases:\n- {tool: get_x, expect: pass}\n- {tool: drop, expect: pass}\n")
    assert (
        "cases.yaml:3): expected pass, got tool.denied"
        in used.customs("policy", "test", cases, code=1).stdout
    )
    cases.write_text("cases: []")
    used.customs("policy", "test", cases, code=2)


TEAMS = """
x-support: &support {require: {groups: [support]}, tools: ["get_*"], results: {email: pass}}
kafka: {bootstrap_servers: "${UNSET_BROKERS}"}
machines: {nightly: {answers_to: ana}}
routes:
  crm:
    upstream: "${UNSET_URL}"
    credential: {type: static, value: "${UNSET_SECRET}"}
    profile: internal
    agents:
      "*": [*support, {tools: ["*", "!refund"]}]
"""


def test_cases_cover_teams_profiles_and_machines_and_need_no_secret(tmp_path):
    (tmp_path / "customs.yaml").write_text(TEAMS)
    cases = [
        {"group": "support", "tool": "get_a", "result": "bo@corp.example", "expect": "pass"},
        {"groups": ["sales"], "tool": "get_a", "result": "bo@corp.example", "expect": "redact"},
        {"tool": "find", "arguments": {"to": "bo@corp.example"}, "expect": "pass"},
        {"group": "support", "tool": "refund", "expect": "block", "rule": "tool.denied"},
        {"agent": "nightly", "unattended": True, "tool": "find", "expect": "pass"},
        {
            "agent": "weekly",
            "unattended": True,
            "tool": "find",
            "expect": "block",
            "rule": "identity.no_person",
        },
    ]
    (tmp_path / "cases.yaml").write_text(json.dumps({"cases": cases}))
    assert customs("policy", "test", "cases.yaml", cwd=tmp_path).stdout.count("ok ") == len(cases)
    explained = customs(
        "policy", "explain", "--tool", "a", "--result", "bo@corp.example", cwd=tmp_path
    ).stdout
    assert "pseudonymize [customs.yaml:9: routes.crm.profile]" in explained


def test_a_suggestion_keeps_globs_lists_and_what_shadows_a_glob():
    agents = {
        "*": [{"require": {"groups": ["a"]}, "tools": ["get_*"]}, {"tools": ["*", "!refund"]}],
        "unused": {"tools": ["x"]},
    }
    config = Config.model_validate({"routes": {"crm": {"upstream": "http://127.0.0.1/", "agents": agents}}})
    used = {"route": "crm", "agent": "ide-1", "method": "tools/call", "arguments": [], "results": []}
    drafted = YAML().load(suggest(config, [used | {"target": name} for name in ("find", "re*")]))
    assert drafted["routes"]["crm"]["agents"] == {
        "*": [{"require": {"groups": ["a"]}}, {"tools": {"find": {}, "!refund": {}, "*": {}}}],
        "unused": {},
    }


def test_a_glob_that_stays_in_a_suggestion_takes_no_tool_from_stricter_terms():
    strict = {"require": {"groups": ["a"]}, "tools": {"get_*": {}}, "results": {"pii": "block"}}
    agents = {"bot": [strict, {"tools": {"*": {}, "refund": {"approval": {}}}}]}
    config = Config.model_validate({"routes": {"crm": {"upstream": "http://127.0.0.1/", "agents": agents}}})
    used = {"route": "crm", "agent": "bot", "method": "tools/call", "arguments": [], "results": []}
    assert YAML().load(suggest(config, [used | {"target": "x*"}]))["routes"]["crm"]["agents"] == agents


@pytest.mark.parametrize(
    ("second", "holds_all_three"), [({"groups": ["b"]}, False), ({"groups": ["b", "a"]}, True), ({}, True)]
)
def test_the_trifecta_is_what_one_person_can_hold(second, holds_all_three):
    labels = {"read": {"labels": ["private", "untrusted"]}, "send": {"labels": ["outbound"]}}
    grants = [{"require": {"groups": ["a"]}, "tools": ["*", "!send"]}, {"require": second, "tools": ["send"]}]
    route = {
        "upstream": "http://127.0.0.1/",
        "tools": labels,
        "agents": {"*": grants, "x": {"trifecta_waiver": "-"}},
    }
    reach = Reach(Config.model_construct(routes={"crm": Route.model_validate(route)}))
    assert any(len(reach.labels(holder)) == 3 for holder in reach.holders()) == holds_all_three


@pytest.mark.parametrize(("key", "hint"), [("requires", "did you mean require?"), ("listens", "remove it")])
def test_a_misspelt_key_is_compared_with_its_own_section(tmp_path, key, hint):
    route = {"upstream": "http://127.0.0.1/", "agents": {"*": [{key: 1}]}}
    (tmp_path / "customs.yaml").write_text(json.dumps({"routes": {"crm": route}}))
    assert (
        f"routes.crm.agents.*.0.{key}: unknown key; {hint}" in customs("check", cwd=tmp_path, code=2).stderr
    )
