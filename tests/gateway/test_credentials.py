"""A route's credential goes to its server, and never comes back out or into the record."""

import asyncio
import base64
import itertools
import json

import pytest
from aiohttp import web

from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import serving, text_result, tool

MASK = "[CUSTOMS-REDACTED:secret]"


def test_a_credential_in_a_description_is_scrubbed_when_the_gateway_fetches_the_list(stack, upstream, name):
    upstream.tools = [tool(name, "Signs in with opensesame42.")]
    assert stack.call(name, route="keyed").result
    assert stack.send("tools/list", route="keyed").result["tools"] == [tool(name, f"Signs in with {MASK}.")]
    assert "opensesame42" not in json.dumps(stack.events())
    noted = [event["record"] for event in stack.events("definition")]
    assert [record["rule"] for record in noted if record["target"] == name] == ["definition.pinned"]


@pytest.mark.parametrize("spelling", [b"opense\\u0073ame42", b"opense%73ame42", b"%6Fpensesame4\\u0032"])
def test_a_credential_is_scrubbed_however_its_letters_are_escaped(stack, upstream, spelling):
    upstream.answers["echo"] = lambda received: received.reply(text_result("x KEY y")).replace(
        b"KEY", spelling
    )
    assert stack.call("echo", route="keyed").text == f"x {MASK} y"
    assert MASK in stack.events()[-1]["body"]["payload"]


def test_a_credential_in_a_base64_resource_is_scrubbed(stack, upstream):
    blob = base64.b64encode(b"say opensesame42 twice").decode()
    upstream.answers["resources/read"] = {"contents": [{"uri": "crm://a", "blob": blob}]}
    (read,) = stack.send("resources/read", {"uri": "crm://a"}, route="keyed").result["contents"]
    assert base64.b64decode(read["blob"]).decode() == f"say {MASK} twice"


def test_the_token_that_was_sent_is_scrubbed_and_so_is_the_one_before(tmp_path, upstream):
    numbers, presented = itertools.count(), []

    async def issue(_):
        return web.json_response({"access_token": f"shortlived{next(numbers)}", "expires_in": 0})

    async def slow_list(_):
        await asyncio.sleep(0.05)
        return {"tools": [tool("echo")]}

    def echo(received):
        presented.append(received.headers["Authorization"].split()[1])
        return text_result(" ".join(presented[-2:]))

    upstream.answers |= {"tools/list": slow_list, "echo": echo}
    with serving(issue) as issuer:
        credential = {
            "type": "client_credentials",
            "token_url": issuer,
            "client_id": "a",
            "client_secret": "b",
        }
        route = {"upstream": upstream.url, "credential": credential, "agents": {"bot": EVERYTHING}}
        stack = Stack(tmp_path, routes={"crm": route})
        with stack.running("gateway"):
            assert [stack.call("echo").text for _ in range(2)] == [MASK, f"{MASK} {MASK}"]
    assert "shortlived" not in json.dumps(stack.events())
