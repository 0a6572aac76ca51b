"""The third decision."""

import pytest

from tests.support.upstream import text_result, tool


@pytest.fixture
def narrow(stack):
    return {"token": stack.token(agent="narrow")}


def test_an_agent_that_is_not_named_gets_nothing(stack, upstream):
    assert stack.send("tools/list", token=stack.token(agent="stranger")).status == 403
    assert stack.last_call()["rule"] == "agent.denied"
    assert not upstream.received


def test_a_denial_names_the_key_that_would_allow_the_call(stack, upstream, narrow):
    assert stack.call("search_all", **narrow).result
    assert "routes.crm.agents.narrow.tools" in stack.call("delete_all", **narrow).error["message"]
    assert [call.params["name"] for call in upstream.calls] == ["search_all"]


@pytest.mark.parametrize(
    ("method", "key", "field", "allowed", "denied"),
    [
        ("tools/list", "tools", "name", "search_notes", "delete_notes"),
        ("prompts/list", "prompts", "name", "greet", "plot"),
        ("resources/list", "resources", "uri", "crm://docs/a/b", "crm://hr/a"),
        ("resources/templates/list", "resourceTemplates", "uriTemplate", "crm://docs/{id}", "crm://hr/{id}"),
    ],
)
def test_lists_show_only_what_the_agent_may_use(stack, upstream, narrow, method, key, field, allowed, denied):
    upstream.answers[method] = {
        key: [{field: denied}, {field: allowed}],
        "ttlMs": 10**9,
        "cacheScope": "public",
    }
    assert stack.send(method, **narrow).result == {
        key: [{field: allowed}],
        "ttlMs": 60_000,
        "cacheScope": "private",
    }
    assert stack.last_call()["decision"] == "modify"


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("prompts/get", {"name": "plot"}),
        ("resources/read", {"uri": "crm://hr/pay"}),
        ("resources/read", {"uri": "crm://docs/%2e%2e/hr/pay"}),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "plot"}}),
        ("completion/complete", {"ref": {"type": "ref/resource", "uri": "crm://hr/{id}", "name": "greet"}}),
        (
            "subscriptions/listen",
            {"notifications": {"resourceSubscriptions": ["crm://docs/a", "crm://hr/a"]}},
        ),
    ],
)
def test_every_way_to_name_a_resource_or_prompt_is_authorized(stack, upstream, narrow, method, params):
    assert stack.send(method, params, **narrow).error["code"] == -31001
    assert not upstream.received


def test_a_read_returns_no_other_resource_than_those_allowed(stack, upstream, narrow):
    contents = [{"uri": "crm://docs/a", "text": "a"}, {"uri": "crm://hr/pay", "text": "b"}]
    upstream.answers["resources/read"] = {"contents": contents}
    assert stack.send("resources/read", {"uri": "crm://docs/a"}, **narrow).result["contents"] == contents[:1]


def test_discovery_lists_only_the_revisions_that_are_served(stack, upstream):
    upstream.answers["server/discover"] = {"supportedVersions": ["2026-07-28", "2025-11-25", "2024-11-05"]}
    assert stack.send("server/discover").result["supportedVersions"] == ["2026-07-28"]
    assert stack.send("server/discover", route="old").result["supportedVersions"] == [
        "2026-07-28",
        "2025-11-25",
    ]


def conditional(stack, **claims):
    return {"token": stack.token(agent="conditional", **claims)}


def test_a_missing_scope_gives_the_challenge(stack, upstream):
    answer = stack.call("scoped", **conditional(stack, scope="crm:read"))
    assert answer.status == 403
    for part in ('error="insufficient_scope"', 'scope="crm:write"', "resource_metadata="):
        assert part in answer.headers["WWW-Authenticate"]
    assert stack.call("scoped", **conditional(stack, scope="crm:read crm:write")).result


@pytest.mark.parametrize(
    ("name", "claims"), [("grouped", {"groups": ["support"]}), ("with_role", {"roles": "admin"})]
)
def test_membership_decides_calls_and_lists_and_gives_no_challenge(stack, upstream, name, claims):
    upstream.tools = [tool(name)]
    answer = stack.call(name, **conditional(stack))
    assert answer.error["code"] == -31001 and "WWW-Authenticate" not in answer.headers
    assert stack.send("tools/list", **conditional(stack)).result["tools"] == []
    assert stack.send("tools/list", **conditional(stack, **claims)).result["tools"] == [tool(name)]
    assert stack.call(name, **conditional(stack, **claims)).result


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("bounded", {"limit": 10}, {"limit": 11}),
        ("own", {"user": "person-1"}, {"user": "person-2"}),
        ("own", {"user": "person-1"}, None),
        ("own", {"user": "person-1"}, {"user": "person-1", "User": "person-2"}),
        ("bounded", {"limit": 10}, {"limit": 10, "LIMIT": 11}),
    ],
)
def test_argument_rules(stack, upstream, name, good, bad):
    assert stack.call(name, bad, **conditional(stack)).result["isError"]
    assert "isError" not in stack.call(name, good, **conditional(stack)).result
    assert len(upstream.calls) == 1


def test_a_rate_limit_is_each_persons_own(stack, upstream):
    answers = [stack.call("limited", **conditional(stack)) for _ in range(3)]
    assert [answer.status for answer in answers] == [200, 200, 429]
    assert 0 < int(answers[2].headers["Retry-After"]) <= 1800
    assert stack.call("limited", **conditional(stack, person="person-2")).status == 200


def test_a_shadow_policy_is_recorded_and_not_enforced(stack, upstream):
    assert stack.call("dropped", route="tried").result
    assert (stack.last_call()["decision"], stack.last_call()["shadow_decision"]) == ("pass", "block")
    upstream.answers["kept"] = text_result("ana@corp.example")
    assert "ana@" not in stack.call("kept", route="tried").text
    assert (stack.last_call()["decision"], stack.last_call()["shadow_decision"]) == ("redact", "pass")
