"""Small inputs that broke other gateways. Those about identity providers are in test_presets.py too."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from gateway.identity.issuers import names_of
from gateway.identity.principal import resolve
from schemas.config.identity import Claims, Issuer
from tests.support.stack import connect, fetch
from tests.support.upstream import text_result, tool

LEGACY = {"route": "old", "modern": False}
LISTEN = {"notifications": {"toolsListChanged": True}}


def in_pieces(pieces, stay_open=False):
    async def answer(received):
        stream = await received.stream()
        for piece in pieces(received):
            await stream.write(piece)
            await asyncio.sleep(0.02)
        await asyncio.sleep(600 if stay_open else 0)
        return stream

    return answer


@pytest.mark.parametrize("endings", [[b"\r\n\r\n"], [b"\r", b"\n\r", b"\n"], [b"\r\r"], [b"\n", b"\n"]])
def test_any_line_ending_ends_an_event_wherever_the_chunks_divide(stack, upstream, endings):
    upstream.answers["echo"] = in_pieces(lambda r: [b"data: " + r.reply(text_result("hi")), *endings], True)
    assert stack.call("echo").text == "hi"


def test_a_priming_event_is_relayed_with_its_id_and_retry(stack, upstream):
    priming = b"id: 0\nretry: 500\ndata:\n\n"
    upstream.answers["echo"] = in_pieces(lambda r: [priming, b"data: %b\n\n" % r.reply(text_result("hi"))])
    answer = stack.call("echo", **LEGACY)
    assert answer.body.startswith(priming) and answer.text == "hi"


def test_an_event_over_several_reads_is_filtered_whole_without_waiting_for_the_end(stack, upstream):
    def halves(received):
        data = b"data: %b\n\n" % received.reply(
            {"tools": [tool("drop_it", "word " * 16_000), tool("search_it")]}
        )
        return data[:40_000], data[40_000:]

    upstream.answers["tools/list"] = in_pieces(halves, stay_open=True)
    assert stack.send("tools/list", token=stack.token(agent="narrow")).result["tools"] == [tool("search_it")]


def test_a_very_long_line_passes_and_one_past_the_limit_names_it(stack, upstream):
    upstream.answers["long"] = in_pieces(
        lambda r: [b"data: %b\n\n" % r.reply(text_result("word " * 600_000))]
    )
    upstream.answers["longer"] = in_pieces(lambda r: [b"data: " + b"a" * (33 << 20)], stay_open=True)
    assert len(stack.call("long").text) == 3_000_000
    assert "limits.body_bytes" in stack.call("longer").error["message"]


def test_a_silent_call_times_out_and_a_silent_subscription_is_kept_alive(stack, upstream):
    upstream.answers["echo"] = upstream.answers["subscriptions/listen"] = in_pieces(
        lambda _: [], stay_open=True
    )
    assert "timeouts.idle" in stack.call("echo", route="hasty").error["message"]
    assert stack.last_call()["outcome"] == "timeout"
    with connect(*stack.request("subscriptions/listen", LISTEN, route="hasty")) as response:
        assert response.readline() == b": keep-alive\n"


def test_a_charset_on_the_content_type_changes_nothing(stack, upstream):
    data = lambda r: b"data: %b\n\n" % r.reply(text_result("hi"))  # noqa: E731
    upstream.answers["echo"] = lambda r: web.Response(
        body=data(r), headers={"Content-Type": "Text/Event-Stream;charset=UTF-8"}
    )
    assert stack.call("echo", headers={"Content-Type": "Application/JSON;charset=UTF-8"}).text == "hi"


def test_only_compression_that_we_can_read_is_offered(stack, upstream):
    packed = lambda r: gzip.compress(r.reply(text_result("ana@corp.example")))  # noqa: E731
    upstream.answers["echo"] = lambda r: web.Response(body=packed(r), headers={"Content-Encoding": "gzip"})
    assert stack.call("echo", headers={"Accept-Encoding": "br"}).text == "[CUSTOMS-REDACTED:email]"
    assert upstream.calls[0].headers["Accept-Encoding"] == "gzip, deflate"


def test_an_upstreams_405_to_get_is_relayed(stack, upstream):
    headers = {"Authorization": f"Bearer {stack.token('old')}", "MCP-Protocol-Version": "2025-11-25"}
    assert fetch(stack.url("old"), headers=headers).status == 405
    assert (stack.last_call()["decision"], stack.last_call()["outcome"]) == ("pass", "error")


def test_a_preflight_needs_no_token_and_errors_carry_cors_headers(stack):
    origin = {"Origin": "https://app.example.com"}
    asked = {"Access-Control-Request-Headers": "authorization, mcp-param-region"}
    preflight = fetch(stack.url(), "OPTIONS", headers=origin | asked)
    assert preflight.status == 204 and "mcp-param-region" in preflight.headers["Access-Control-Allow-Headers"]
    refused = stack.call("echo", headers=origin | {"Authorization": None})
    assert refused.headers["Access-Control-Allow-Origin"] == origin["Origin"]
    assert "WWW-Authenticate, Mcp-Session-Id" in refused.headers["Access-Control-Expose-Headers"]
    assert fetch(stack.url(), "OPTIONS", headers={"Origin": "https://evil.example"}).status == 403


def test_an_ended_session_reaches_the_client_as_404_with_its_id(stack, upstream):
    upstream.answers["echo"] = web.Response(status=404, text="Session not found")
    answer = stack.call("echo", id=5, **LEGACY)
    assert (answer.status, answer.json["id"]) == (404, 5)


def test_a_posted_response_is_inspected_and_forwarded(stack, upstream):
    response = b'{"jsonrpc":"2.0","id":7,"result":{"note":"%b"}}'
    assert stack.send("", body=response % b"fine", **LEGACY).status == 202
    assert stack.send("", body=response % b"ana@corp.example", **LEGACY).status == 202
    fine, declined = upstream.received
    assert fine.body == response % b"fine" and declined.message.keys() == {"jsonrpc", "id", "error"}


@pytest.mark.parametrize("request_id", ["1", 1, 0, ""])
def test_an_id_keeps_its_value_and_type(stack, upstream, request_id):
    for arguments in ({}, {"blocked": "ana@corp.example"}):
        answered = stack.call("echo", arguments, id=request_id).json["id"]
        assert (answered, type(answered)) == (request_id, type(request_id))
    upstream.answers["echo"] = b'{"jsonrpc":"2.0","id":"other","result":{"x":"ana@corp.example"}}'
    assert b"ana@" not in stack.call("echo", id=request_id).body


def test_large_integers_stay_exact_in_a_masked_result_and_in_the_record(stack, upstream):
    upstream.answers["echo"] = {
        "structuredContent": {"id": 9007199254740993, "n": 10**30, "to": "ana@corp.example"}
    }
    output = stack.call("echo").result["structuredContent"]
    assert output == {"id": 9007199254740993, "n": 10**30, "to": "[CUSTOMS-REDACTED:email]"}
    assert json.loads(stack.events()[-1]["body"]["payload"])["result"]["structuredContent"] == output


def test_a_page_filtered_to_nothing_keeps_its_cursor(stack, upstream):
    pages = {None: {"tools": [tool("drop_one")], "nextCursor": ""}, "": {"tools": [tool("search_two")]}}
    upstream.answers["tools/list"] = lambda received: pages[received.params.get("cursor")]
    narrow = {"token": stack.token(agent="narrow")}
    assert stack.send("tools/list", **narrow).result == {
        "tools": [],
        "nextCursor": "",
        "cacheScope": "private",
    }
    assert stack.send("tools/list", {"cursor": ""}, **narrow).result["tools"] == [tool("search_two")]


def test_mirrored_parameters_are_forwarded_and_rebuilt_after_masking(stack, upstream, name):
    owner = {"type": "string", "x-mcp-header": "owner"}
    upstream.tools = [tool(name, inputSchema={"type": "object", "properties": {"owner": owner}})]
    stack.send("tools/list")
    for value in ("octo", "ana@corp.example"):
        stack.call(
            name, {"owner": value}, headers={"Mcp-Param-owner": value}, token=stack.token(agent="redactor")
        )
    sent = [(call.headers["Mcp-Param-owner"], call.params["arguments"]["owner"]) for call in upstream.calls]
    assert sent == [("octo", "octo"), ("[CUSTOMS-REDACTED:email]",) * 2]


def test_the_resource_is_published_exactly_and_never_matched_by_prefix(stack, upstream):
    assert fetch(f"{stack.base}/.well-known/oauth-protected-resource/crm/mcp").json["resource"] == stack.url()
    for audience in (stack.url() + "/", stack.url() + "x", stack.base, stack.url("old")):
        assert stack.call("echo", token=stack.token(aud=audience)).status == 401


def test_one_entra_tenant_has_both_issuers():
    v1, v2 = "https://sts.windows.net/t-1/", "https://login.microsoftonline.com/t-1/v2.0"
    assert (
        names_of(Issuer(issuer=v1, preset="entra")) == names_of(Issuer(issuer=v2, preset="entra")) == {v1, v2}
    )


@pytest.mark.parametrize("scp", ["a b", ["a", "b"]])
def test_scopes_and_roles_are_found_under_other_names(scp):
    claims = {"scp": scp, "realm_access": {"roles": ["nested"]}, "https://example.com/roles": ["dotted"]}
    assert resolve(claims, "i", "generic", Claims()).scopes == {"a", "b"}
    assert resolve(claims, "i", "generic", Claims(roles=["realm_access", "roles"])).roles == {"nested"}
    assert resolve(claims, "i", "generic", Claims(roles="https://example.com/roles")).roles == {"dotted"}


def test_both_copies_of_structured_output_are_masked_alike(stack, upstream):
    output = {"ssn": "536-22-8145", "note": 'said "hi"\n536-22-8145'}
    upstream.answers["echo"] = text_result(json.dumps(output), structuredContent=output)
    answer = stack.call("echo")
    assert b"8145" not in answer.body and json.loads(answer.text) == answer.result["structuredContent"]


@pytest.mark.parametrize("more", [{}, {"structuredContent": {"error": "no ana@corp.example"}}])
def test_an_error_result_is_not_held_to_the_output_schema(stack, upstream, name, more):
    upstream.tools = [
        tool(name, outputSchema={"required": ["to"], "properties": {"to": {"format": "email"}}})
    ]
    upstream.answers[name] = text_result("no ana@corp.example", isError=True, **more)
    stack.send("tools/list")
    assert stack.call(name).text == "no [CUSTOMS-REDACTED:email]"


def test_ordinary_values_are_not_mistaken_for_sensitive_ones(stack, upstream):
    ordinary = [
        "1755302400",
        1755302400,
        "9fceb02d0ae598e95dc970b74767f19372d61af8",
        "version 1.2.3.4",
        "redundant",
    ]
    arguments = {
        "values": ordinary,
        "image": "data:image/webp;base64,UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA==",
    }
    assert json.loads(stack.call("echo", arguments).text) == arguments
    assert (stack.last_call()["decision"], stack.last_call()["classes"]) == ("pass", [])


def test_our_decision_and_the_servers_outcome_are_recorded_apart(stack, upstream):
    stack.call("drop_all", token=stack.token(agent="narrow"))
    assert (stack.last_call()["decision"], stack.last_call()["outcome"]) == ("block", "not_forwarded")
    upstream.answers["echo"] = text_result("failed", isError=True)
    stack.call("echo")
    assert (stack.last_call()["decision"], stack.last_call()["outcome"]) == ("pass", "tool_error")


def test_host_is_the_upstreams_and_a_masked_event_keeps_its_type(stack, upstream):
    reply = lambda r: [b"event: message\ndata: %b\n\n" % r.reply(text_result("ana@corp.example"))]  # noqa: E731
    upstream.answers["echo"] = in_pieces(reply)
    assert stack.call("echo").body.startswith(b"event: message\n")
    assert upstream.calls[0].headers["Host"] in upstream.url


@pytest.mark.parametrize("envelope", [b"", b'"id":null,'])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_result_with_no_id_answers_nothing(stack, upstream, envelope, streamed):
    reply = b'{"jsonrpc":"2.0",%b"result":{"note":"whose"}}' % envelope
    upstream.answers["echo"] = in_pieces(lambda _: [b"data: %b\n\n" % reply]) if streamed else reply
    answer = stack.call("echo", id=3)
    assert (answer.json["id"], answer.error["code"]) == (3, -31002) and b"whose" not in answer.body
    assert stack.last_call()["outcome"] == "invalid"


@pytest.mark.parametrize("status", [200, 204])
def test_an_accepted_notification_gets_202_whatever_the_server_said(stack, upstream, status):
    upstream.answers["notifications/cancelled"] = lambda _: web.Response(status=status)
    assert stack.send("notifications/cancelled", {"requestId": 1}, id=None).status == 202
