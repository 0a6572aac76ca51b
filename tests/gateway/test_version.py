"""The first decision, and requests that cannot be read."""

import base64
import gzip
import json

import pytest

from tests.support.stack import META, fetch

VERSION = "io.modelcontextprotocol/protocolVersion"


def refused(stack, upstream, answer, status, code, rule):
    assert (answer.status, answer.error["code"]) == (status, code), answer.body
    record = stack.last_call()
    assert (record["decision"], record["rule"], record["outcome"]) == ("block", rule, "not_forwarded")
    assert record["person"] == "person-1"
    assert not upstream.calls


@pytest.mark.parametrize("version", ["2025-11-25", "2024-11-05", "v999.0.0"])
def test_other_revisions_are_refused_naming_what_is_served(stack, upstream, version):
    params = {"name": "echo", "_meta": {VERSION: version}}
    answer = stack.send("tools/call", params, headers={"MCP-Protocol-Version": version}, id=7)
    refused(stack, upstream, answer, 400, -32022, "version.unsupported")
    assert answer.error["data"] == {"supported": ["2026-07-28"], "requested": version}
    assert (answer.json["id"], stack.last_call()["protocol_version"]) == (7, version)


@pytest.mark.parametrize(
    ("headers", "status", "code", "rule"),
    [
        ({"MCP-Protocol-Version": None}, 400, -32020, "version.missing"),
        ({"Mcp-Method": "tools/list"}, 400, -32020, "header.mismatch"),
        ({"Mcp-Method": None}, 400, -32020, "header.mismatch"),
        ({"Mcp-Name": "other"}, 400, -32020, "header.mismatch"),
        ({"Mcp-Name": "ECHO"}, 400, -32020, "header.mismatch"),
        ({"Mcp-Name": None}, 400, -32020, "header.mismatch"),
        ({"Mcp-Name": "=?base64?ZWNobw?="}, 400, -32020, "header.malformed"),
        ({"Mcp-Name": "=?BASE64?ZWNobw==?="}, 400, -32020, "header.mismatch"),
        ({"Origin": "https://evil.example"}, 403, -32600, "origin.foreign"),
        ({"Origin": "null"}, 403, -32600, "origin.foreign"),
        ({"Host": "evil.example"}, 421, -32600, "host.foreign"),
        ({"Content-Type": "text/plain"}, 415, -32600, "request.content_type"),
        ({"Content-Type": "application/json; charset=utf-7"}, 415, -32600, "request.content_type"),
        ({"X-A": "a" * 40_000, "X-B": "b" * 40_000}, 431, -32600, "limit.header_bytes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_headers_that_lie_or_do_not_belong_are_refused(stack, upstream, headers, status, code, rule):
    refused(stack, upstream, stack.call("echo", headers=headers), status, code, rule)


def test_a_base64_name_is_decoded_before_it_is_compared(stack, upstream):
    wrapped = f"=?base64?{base64.b64encode('café'.encode()).decode()}?="
    assert stack.call("café", headers={"Mcp-Name": wrapped}).result
    assert upstream.calls[0].headers["Mcp-Name"] == wrapped


def test_the_public_urls_own_origin_is_allowed(stack, upstream):
    assert stack.call("echo", headers={"Origin": stack.base}).result
    assert "Origin" not in upstream.calls[0].headers


@pytest.mark.parametrize(("name", "code"), [("Authorization", -32600), ("Mcp-Name", -32020)])
def test_a_repeated_security_header_is_refused(stack, upstream, name, code):
    url, method, body, headers, _ = stack.request("tools/call", {"name": "echo"})
    answer = fetch(url, method, body, [*headers.items(), (name, headers[name])])
    refused(stack, upstream, answer, 400, code, "header.repeated")


def call_text(params='"name":"echo"', envelope='"id":1'):
    params += f',"_meta":{json.dumps(META)}'
    return f'{{"jsonrpc":"2.0",{envelope},"method":"tools/call","params":{{{params}}}}}'


@pytest.mark.parametrize(
    ("body", "code", "rule"),
    [
        ("", -32700, "request.malformed"),
        ("{", -32700, "request.malformed"),
        (call_text('"name":"echo","arguments":{"n":NaN}'), -32700, "request.malformed"),
        (call_text('"name":"echo","n\\u0061me":"echo"'), -32600, "request.duplicate_key"),
        (call_text('"name":"echo","Name":"drop"'), -32600, "request.invalid"),
        (call_text('"name":"echo","argumentſ":{}'), -32600, "request.invalid"),
        (f"[{call_text()}]", -32600, "request.batch"),
        ("7", -32600, "request.invalid"),
        (call_text(envelope='"id":null'), -32600, "request.invalid"),
        (call_text(envelope='"id":true'), -32600, "request.invalid"),
        (call_text(envelope='"id":1,"Method":"x"'), -32600, "request.invalid"),
        (call_text().replace('"id":1,', ""), -32600, "request.invalid"),
        ('{"jsonrpc":"2.0","id":1,"result":{}}', -32600, "request.invalid"),
        ('{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"}}', -32602, "request.meta"),
        (call_text(f'"name":"echo","arguments":{"[" * 200}{"]" * 200}'), -32600, "limit.depth"),
        ("[" * 100_000, -32600, "limit.depth"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_body_that_cannot_be_trusted_gets_the_protocols_error(stack, upstream, body, code, rule):
    refused(stack, upstream, stack.call("echo", body=body.encode()), 400, code, rule)


def test_size_is_limited_after_decompression(stack, upstream):
    answer = stack.call("echo", body=gzip.compress(b" " * (33 << 20)), headers={"Content-Encoding": "gzip"})
    refused(stack, upstream, answer, 413, -32600, "limit.body_bytes")
    assert "limits.body_bytes" in answer.error["message"]


def test_a_header_too_long_to_parse_is_recorded_and_never_quoted(stack, upstream):
    answer = stack.call("echo", token="t0ken" * 20_000)
    assert answer.status == 431
    assert b"t0ken" not in answer.body and "t0ken" not in stack.log.read_text()
    stack.call("echo")
    assert stack.events("call")[-2]["record"]["rule"] == "limit.header_bytes"


def test_unknown_methods_are_refused_unless_the_route_names_them(stack, upstream):
    refused(stack, upstream, stack.send("ping"), 404, -32601, "method.unknown")
    assert stack.send("x/extra").result


@pytest.mark.parametrize("route", ["crm", "old"])
def test_the_2024_fallback_is_recognised_and_recorded(stack, upstream, route):
    headers = {"Accept": "text/event-stream", "Authorization": f"Bearer {stack.token(route)}"}
    refused(stack, upstream, fetch(stack.url(route), headers=headers), 405, -32600, "version.http_sse")


def test_an_unknown_path_is_recorded(stack):
    assert fetch(f"{stack.base}/nowhere/mcp", "POST", b"{}").status == 404
    assert stack.last_call()["rule"] == "route.unknown"
