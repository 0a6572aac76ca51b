"""One URL for several routes."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from gateway.endpoint import lists
from gateway.endpoint.news import LATE_SECONDS
from tests.gateway.test_streams import LISTEN, event, hanging, next_message
from tests.support.conversation import Conversation
from tests.support.stack import EVERYTHING, Stack, connect
from tests.support.upstream import Upstream, text_result, tool

OMITTED = "customs/omitted"


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    with contextlib.ExitStack() as started:
        servers = {name: started.enter_context(Upstream().running()) for name in ("files", "crm", "crm_eu")}
        routes = {
            name: {"upstream": each.url, "agents": {"bot": EVERYTHING}} for name, each in servers.items()
        }
        routes["crm"]["agents"] |= {"narrow": {"tools": ["get_*"]}}
        routes["down"] = {"upstream": "http://127.0.0.1:1/mcp", "agents": {"bot": {"tools": ["*"]}}}
        routes["gone"] = routes["down"] | {"agents": {"bot": EVERYTHING}}
        routes["personal"] = routes["down"] | {"credential": {"type": "connect"}}
        endpoints = {"all": {"routes": ["files", "crm", "crm_eu", "down"], "legacy": True, "list_seconds": 2}}
        endpoints["holey"] = {"routes": ["files", "crm", "gone"]}
        endpoints["mine"] = {"routes": ["files", "personal"]}
        stack = Stack(tmp_path_factory.mktemp("endpoints"), routes=routes, endpoints=endpoints)
        started.enter_context(stack.running("gateway"))
        yield stack, servers
    assert '"level":"error"' not in stack.log.read_text(), stack.log.read_text()[-3000:]


@pytest.fixture
def servers(_served):
    for each in _served[1].values():
        each.tools, each.answers, each.received = [], {}, []
    return _served[1]


def names(answer, key="tools", field="name"):
    return [item[field] for item in answer.result[key]]


def test_a_list_holds_each_routes_tools_by_its_own_policy_and_says_what_it_lacks(stack, servers):
    pages = {
        None: {"tools": [tool("read")], "nextCursor": "2"},
        "2": {"tools": [tool("x" * 60)], "nextCursor": "2"},
    }
    servers["files"].answers["tools/list"] = lambda received: pages[received.params.get("cursor")]
    servers["crm"].tools, servers["crm_eu"].tools = (
        [tool("get_a"), tool("purge"), tool("eu_get_a")],
        [tool("get_a")],
    )
    listed = stack.send("tools/list", route="all")
    assert names(listed) == ["files_read", "crm_get_a", "crm_purge", "crm_eu_get_a"]
    assert [each["route"] for each in listed.result["_meta"][OMITTED]] == ["down", "files", "crm"]
    before = len(stack.events("call"))
    assert names(stack.send("tools/list", route="all", token=stack.token("all", agent="narrow"))) == [
        "crm_get_a"
    ]
    assert [each["record"]["route"] for each in stack.events("call")[before:]] == ["crm"]


def test_a_call_reaches_its_own_server_under_its_own_name_and_is_recorded_so(stack, servers):
    assert json.loads(stack.call("crm_eu_get_a", {"n": 1.10}, route="all").text) == {"n": 1.1}
    (call,) = servers["crm_eu"].calls
    assert call.params["name"] == call.headers["Mcp-Name"] == "get_a" and not servers["crm"].calls
    assert [stack.last_call()[name] for name in ("server", "route", "target")] == [
        stack.url("all"),
        "crm_eu",
        "get_a",
    ]
    assert stack.call("other_get_a", route="all").error["code"] == -32602
    assert stack.call("crm_purge", route="all", token=stack.token("all", agent="narrow")).error


def test_an_endpoint_is_an_audience_of_its_own(stack, servers):
    assert stack.call("crm_a", route="all", token=stack.token("crm")).status == 401
    assert stack.call("a", route="crm", token=stack.token("all")).status == 401
    refused = stack.call("crm_a", route="all", headers={"Authorization": None})
    assert "/oauth-protected-resource/all/mcp" in refused.headers["WWW-Authenticate"]
    assert stack.send("tools/list", route="all", token=stack.token("all", agent="stranger")).status == 403
    assert stack.call("files_a", route="mine", modern=False).status == 400


def test_a_slow_server_costs_only_its_own_tools(stack, servers):
    async def slow(_):
        await asyncio.sleep(60)

    servers["files"].answers["tools/list"], servers["crm"].tools = slow, [tool("get_a")]
    listed = stack.send("tools/list", route="all")
    assert names(listed) == ["crm_get_a"] and "list_seconds" in listed.result["_meta"][OMITTED][1]["reason"]
    closed = [each["record"] for each in stack.events("close") if each["record"]["route"] == "files"][-1]
    assert (closed["outcome"], closed["reason"]) == ("timeout", "it did not answer in 2 s (list_seconds)")


def test_a_server_that_is_not_connected_offers_the_tool_that_gives_its_link(stack, servers):
    servers["files"].tools = [tool("read")]
    assert names(stack.send("tools/list", route="mine")) == ["files_read", "personal_customs_connect"]
    assert "/me/" in stack.call("personal_customs_connect", route="mine").text


def test_a_long_list_is_paged_in_a_stable_order():
    listed = lists.Listed({route: [{"name": f"t{n}"} for n in range(1500)] for route in "ab"}, {})
    first = lists.merged(listed, "tools", "ab", 0)
    second = lists.merged(listed, "tools", "ab", int(first["nextCursor"]))
    assert [each["name"] for each in first["tools"] + second["tools"]] == [
        f"{r}_t{n}" for r in "ab" for n in range(1500)
    ]
    assert "nextCursor" not in second


def test_resources_templates_prompts_and_completions_find_their_own_server(stack, servers):
    for name, each in servers.items():
        each.answers["resources/list"] = {"resources": [{"uri": f"{name}://a"}, {"uri": "both://a"}]}
        each.answers["resources/templates/list"] = {
            "resourceTemplates": [{"uriTemplate": f"db://{name}/{{id}}"}]
        }
        each.answers["resources/read"] = lambda r, name=name: {
            "contents": [{"uri": r.params["uri"], "text": name}]
        }
        each.answers["prompts/get"] = each.answers["completion/complete"] = {"from": name}
    uris = names(stack.send("resources/list", route="all"), "resources", "uri")
    assert uris[:4] == ["files://a", "customs://files/both://a", "crm://a", "customs://crm/both://a"]
    for uri, owner in [
        *zip(uris[:4], ["files"] * 2 + ["crm"] * 2, strict=True),
        ("db://crm/7", "crm"),
        ("files://unlisted", "files"),
    ]:
        assert stack.send("resources/read", {"uri": uri}, route="all").result["contents"][0]["text"] == owner
    assert "no one server" in stack.send("resources/read", {"uri": "both://a"}, route="all").error["message"]
    assert stack.send("prompts/get", {"name": "crm_greet"}, route="all").result["from"] == "crm"
    for ref in (
        {"type": "ref/prompt", "name": "crm_greet"},
        {"type": "ref/resource", "uri": "db://crm/{id}"},
    ):
        assert stack.send("completion/complete", {"ref": ref}, route="all").result["from"] == "crm"
    assert servers["crm"].of("completion/complete")[0].params["ref"]["name"] == "greet"


def test_a_server_cannot_take_a_uri_of_anothers_template_by_listing_it(stack, servers):
    for name, each in servers.items():
        each.answers["resources/list"] = {"resources": [{"uri": "notes://7"}] if name == "files" else []}
        templates = [{"uriTemplate": "notes://{id}"}] if name == "crm" else []
        each.answers["resources/templates/list"] = {"resourceTemplates": templates}
    asked = {"route": "all", "token": stack.token("all", "reader")}
    assert "no one server" in stack.send("resources/read", {"uri": "notes://7"}, **asked).error["message"]
    assert not servers["files"].of("resources/read")
    assert names(stack.send("resources/list", **asked), "resources", "uri") == ["customs://files/notes://7"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_link_in_a_result_can_be_read_through_the_endpoint(stack, servers, streamed):
    own = ["crm://a", "both://a", "made://just-now", "customs://files/x", "https://example.com/a"]
    result = {"content": [{"type": "resource_link", "uri": uri, "name": "n"} for uri in own]}

    async def as_events(received):
        response = await received.stream()
        await response.write(b"data: %s\n\n" % received.reply(result))
        return response

    for name, each in servers.items():
        each.answers["resources/list"] = {"resources": [{"uri": f"{name}://a"}, {"uri": "both://a"}]}
        each.answers["resources/read"] = lambda r, name=name: {"contents": [{**r.params, "text": name}]}
    servers["crm"].answers["link"] = as_events if streamed else result
    asked = {"route": "all", "token": stack.token("all", "linker")}
    uris = names(stack.call("crm_link", **asked), "content", "uri")
    assert uris == [own[0], *(f"customs://crm/{uri}" for uri in own[1:4]), own[4]]
    for uri in uris[:4]:
        (read,) = stack.send("resources/read", {"uri": uri}, **asked).result["contents"]
        assert (read["uri"], read["text"]) == (uri, "crm")


def test_a_server_that_is_down_neither_blocks_the_others_resources_nor_loses_its_own(stack, servers):
    def read(uri):
        return stack.send("resources/read", {"uri": uri}, route="holey")

    servers["files"].answers["resources/list"] = {"resources": [{"uri": "files://a"}]}
    servers["crm"].answers["resources/list"] = {"resources": [{"uri": "crm://a"}]}
    servers["files"].answers["resources/read"] = {"contents": []}
    assert read("files://a").result["contents"] == []
    assert "could be gone's" in read("files://unlisted").error["message"]
    servers["crm"].answers["resources/list"] = lambda _: web.Response(status=503)
    servers["files"].answers["resources/list"] = {"resources": [{"uri": "crm://a"}]}
    listed = stack.send("resources/list", route="holey")
    assert names(listed, "resources", "uri") == ["customs://files/crm://a"]
    assert "both files and crm" in read("crm://a").error["message"]


def test_a_legacy_subscriber_hears_of_a_resource_by_the_uri_in_its_list(stack, servers):
    def begin(received):
        body = received.reply({"protocolVersion": "2025-11-25", "capabilities": {}})
        return web.Response(body=body, content_type="application/json", headers={"Mcp-Session-Id": "s"})

    for each in servers.values():
        each.answers |= {"initialize": begin, "resources/list": {"resources": [{"uri": "both://a"}]}}
    news = event("notifications/resources/updated", uri="both://a")

    async def later(received):
        await asyncio.sleep(0.2)
        return await hanging(news)(received)

    servers["crm"].answers["GET"] = later
    legacy = {"route": "all", "modern": False, "token": stack.token("all", "old-subscriber")}
    url, _, _, headers, _ = stack.request("ping", **legacy)
    with connect(url, "GET", None, headers) as stream:
        assert next_message(stream)["params"]["uri"] == "customs://crm/both://a"


def test_tasks_and_request_states_go_back_only_to_the_server_that_gave_them(stack, servers):
    servers["crm"].answers |= {
        "export": {"resultType": "task", "taskId": "t1"},
        "tasks/get": {"status": "working"},
    }
    servers["crm"].answers["ask"] = {"resultType": "input_required", "requestState": "s"}
    task = stack.call("crm_export", route="all").result["taskId"]
    assert stack.send("tasks/get", {"taskId": task}, route="all").result["status"] == "working"
    assert stack.send("tasks/get", {"taskId": task}, route="all", token=stack.token("all", "person-2")).error
    state = stack.call("crm_ask", route="all").result["requestState"]
    assert stack.send("tools/call", {"name": "files_ask", "requestState": state}, route="all").error
    assert not servers["files"].received


def test_one_subscription_carries_the_news_of_every_route(stack, servers):
    for name, each in servers.items():
        news = event("notifications/resources/updated", uri=f"{name}://a")
        each.answers["resources/list"] = {"resources": [{"uri": f"{name}://a"}]}
        each.answers["subscriptions/listen"] = hanging(
            event("notifications/subscriptions/acknowledged"), news
        )
    wanted = {"notifications": {"toolsListChanged": True, "resourceSubscriptions": ["customs://crm/crm://a"]}}
    token = stack.token("all", "subscriber")
    with connect(*stack.request("subscriptions/listen", wanted, route="all", token=token)) as stream:
        assert next_message(stream)["method"].endswith("acknowledged")
        assert {next_message(stream)["params"]["uri"] for _ in servers} == {
            "customs://crm/crm://a",
            "files://a",
            "crm_eu://a",
        }
    asked = {
        name: each.of("subscriptions/listen")[0].params["notifications"] for name, each in servers.items()
    }
    assert asked["crm"]["resourceSubscriptions"] == ["crm://a"] and asked["files"] == {
        "toolsListChanged": True
    }


def test_a_route_whose_server_drops_its_stream_is_listened_to_again(stack, servers):
    async def once(received):
        servers["crm"].answers["subscriptions/listen"] = hanging(event("notifications/tools/list_changed"))
        response = await received.stream()
        await response.write(b": bye\n\n")
        return response

    servers["crm"].answers["subscriptions/listen"] = once
    with connect(*stack.request("subscriptions/listen", LISTEN, route="all")) as stream:
        assert next_message(stream)["method"].endswith("acknowledged")
        assert next_message(stream)["method"] == "notifications/tools/list_changed"


def test_a_server_that_was_down_is_tried_again_and_the_subscriber_is_told(stack, servers):
    def down(_):
        servers["crm"].answers["subscriptions/listen"] = hanging()
        return web.Response(status=503)

    servers["crm"].answers["subscriptions/listen"] = down
    with connect(*stack.request("subscriptions/listen", LISTEN, route="all")) as stream:
        _, news = next_message(stream), next_message(stream)
    assert news["method"] == "notifications/tools/list_changed"
    assert [len(servers[name].of("subscriptions/listen")) for name in ("crm", "files")] == [2, 1]


def test_a_subscriber_is_told_of_a_server_that_was_slow_to_start(stack, servers):
    async def late(received):
        await asyncio.sleep(LATE_SECONDS + 0.1)
        return await hanging()(received)

    servers["crm"].answers["subscriptions/listen"] = late
    with connect(*stack.request("subscriptions/listen", LISTEN, route="all", id="news")) as stream:
        _, news = next_message(stream), next_message(stream)
    assert (news["method"], *news["params"]["_meta"].values()) == ("notifications/tools/list_changed", "news")


def test_a_list_that_never_ends_costs_only_its_own_tools(stack, servers):
    servers["crm"].tools = [tool("get_a")]
    servers["files"].answers["tools/list"] = lambda received: {
        "tools": [],
        "nextCursor": str(len(servers["files"].received)),
        "padding": "1 " * 500_000,
    }
    listed = stack.send("tools/list", route="all")
    assert names(listed) == ["crm_get_a"] and listed.result["_meta"][OMITTED][1]["route"] == "files"
    assert stack.last_call()["reason"] == "answered by the endpoint, without down, files"


@pytest.mark.parametrize("method", ["tools/list", "server/discover"])
async def test_an_endpoint_that_cannot_record_answers_503(tmp_path, method):
    conversation = Conversation(tmp_path, {"all": {"routes": ["crm"]}}, agents={"bot": EVERYTHING})
    conversation.refuses = lambda topic, value: True
    assert (await conversation.call(method, route="all")).status == 503


def test_a_legacy_caller_has_one_session_and_every_servers_instructions(stack, servers):
    for name, each in servers.items():
        each.answers["initialize"] = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "instructions": f"I am {name}.",
        }
        each.answers["who"] = text_result(name)
    legacy = {"route": "all", "modern": False}
    begun = stack.send("initialize", {"protocolVersion": "2025-11-25"}, **legacy)
    assert all(
        part in begun.result["instructions"] for part in ("files_:\nI am files.", "down is not available")
    )
    legacy["headers"] = {"Mcp-Session-Id": begun.headers["Mcp-Session-Id"]}
    assert stack.send("notifications/initialized", id=None, **legacy).status == 202
    assert [stack.call(f"{name}_who", **legacy).text for name in servers] == list(servers)
    assert stack.send("ping", **legacy).result == {}
    assert stack.call("crm_who", token=stack.token("all", "person-2"), **legacy).status == 404


@pytest.mark.parametrize(
    ("routes", "problem"),
    [(["a", "a_b"], "is also a tool of a"), (["a", "c"], "unknown route"), (["l" * 63], "over 64")],
)
def test_check_catches_names_that_collide_or_are_too_long(tmp_path, routes, problem):
    grants = {"a": "b_c", "a_b": "c", "l" * 63: "c"}
    served = {
        name: {"upstream": "http://127.0.0.1:1/", "agents": {"bot": {"tools": [it]}}}
        for name, it in grants.items()
    }
    assert (
        problem
        in Stack(tmp_path, routes=served, endpoints={"all": {"routes": routes}})
        .customs("check", code=2)
        .stderr
    )
