"""The official clients and the conformance suite, against other people's servers."""

import asyncio
import contextlib
import itertools
import json
import re
import subprocess

import aiohttp
import pytest
from aiohttp import web
from mcp.types import CreateMessageResult, ElicitResult, TextContent

from tests.support.servers import node, program, python_client, third_party, typescript_client
from tests.support.stack import EVERYTHING, Stack
from tests.support.third_party import node_folder
from tests.support.upstream import serving

MASK = "[CUSTOMS-REDACTED:email]"
WRITER = {**EVERYTHING, "arguments": {"pii": "pass"}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    with contextlib.ExitStack() as started:
        names = ("motherduck", "excel", "node-everything", "python-everything")
        urls = {name: started.enter_context(third_party(name, folder)) for name in names}
        routes = {
            name: {"upstream": url, "legacy": True, "agents": {"bot": WRITER}} for name, url in urls.items()
        }
        routes["modern"] = {"upstream": urls["python-everything"], "agents": {"bot": EVERYTHING}}
        stack = Stack(folder / "customs", routes=routes, keys_dir=str(folder / "keys"))
        started.enter_context(stack.running("gateway"))
        yield stack


async def python_call(stack, route, negotiate, tool, arguments):
    async with python_client(
        stack.url(route), stack.token(route), mode="auto" if negotiate else "legacy"
    ) as client:
        tools = [listed.name for listed in (await client.list_tools()).tools]
        result = (await client.call_tool(tool, arguments)).model_dump(by_alias=True)
        return {"version": client.protocol_version, "tools": tools, "result": result}


def call_with(client, stack, route, *task):
    if client == "python":
        return asyncio.run(python_call(stack, route, *task))
    return typescript_client(stack.url(route), stack.token(route), *task)


@pytest.mark.parametrize("negotiate", [True, False])
@pytest.mark.parametrize("client", ["python", "typescript"])
@pytest.mark.parametrize(
    ("route", "tools", "modern"),
    [("motherduck", 4, True), ("excel", 46, True), ("node-everything", 13, False)],
)
def test_each_client_works_with_each_server_in_each_era(stack, client, negotiate, route, tools, modern):
    task = {
        "motherduck": ("execute_query", {"sql": "SELECT 'ana@corp.example' AS email"}),
        "excel": ("create_workbook", {"path": f"{client} {negotiate} ana@corp.example book.xlsx"}),
        "node-everything": ("echo", {"message": "ana@corp.example"}),
    }[route]
    got = call_with(client, stack, route, negotiate, *task)
    assert got["version"] == ("2026-07-28" if negotiate else "2025-11-25")
    called = [event["record"] for event in stack.events("close") if event["record"]["method"] == "tools/call"]
    assert called[-1]["server_version"] == ("2026-07-28" if modern and negotiate else "2025-11-25")
    assert len(got["tools"]) == tools
    assert not got["result"].get("isError"), got["result"]
    assert MASK in json.dumps(got["result"]) and "ana@" not in json.dumps(got["result"])


@contextlib.contextmanager
def relaying(choose, token, only_modern=None):
    """Sends each request on to `choose()` with the token, keeping Host and Origin. It may serve one era."""

    async def relay(request):
        if only_modern == (request.headers.get("MCP-Protocol-Version") != "2026-07-28"):
            return web.Response(status=400, text="Bad Request: unsupported protocol version")
        headers = request.headers.copy()
        headers["Authorization"] = f"Bearer {token}"
        headers.pop("Transfer-Encoding", None)
        async with (
            aiohttp.ClientSession(skip_auto_headers=["Accept", "Content-Type"]) as http,
            http.request(
                request.method, choose(), headers=headers, data=await request.read() or None
            ) as answer,
        ):
            kept = {name: value for name, value in answer.headers.items() if name != "Transfer-Encoding"}
            response = web.StreamResponse(status=answer.status, headers=kept)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response

    with serving(relay) as url:
        yield url


def replica_of(stack, folder, public_url):
    return Stack(
        folder, routes=stack.settings["routes"], keys_dir=stack.settings["keys_dir"], public_url=public_url
    )


@pytest.mark.parametrize(
    ("mode", "tool"), [("legacy", "test_elicitation"), ("auto", "test_input_required_result_multi_round")]
)
async def test_two_replicas_serve_one_session_or_multi_round_call_in_turn(stack, tmp_path, mode, tool):
    async def answer(context, params):
        return ElicitResult(
            action="accept", content=dict.fromkeys(params.requested_schema["properties"], "blue")
        )

    route, public = "python-everything", "https://mcp.example.com"
    replicas = [replica_of(stack, tmp_path / name, public) for name in "ab"]
    turns = itertools.cycle(replica.url(route) for replica in replicas)
    with relaying(turns.__next__, replicas[0].token(route)) as url, contextlib.ExitStack() as started:
        for replica in replicas:
            replica.configure(allowed_hosts=[url.removeprefix("http://")])
            started.enter_context(replica.running("gateway"))
        async with python_client(url, mode=mode, elicitation_callback=answer) as client:
            result = await client.call_tool(tool, {"message": "Colour?"} if mode == "legacy" else {})
    assert not result.is_error and "blue" in result.content[0].text
    served = [{event["record"]["method"] for event in replica.events("call")} for replica in replicas]
    assert all(served) and (mode == "legacy" or all("tools/call" in methods for methods in served))


def checks_of(url, revision, folder):
    suite = [node(), node_folder() / "node_modules/.bin/conformance", "server", "--url", url]
    subprocess.run([*suite, "--requirements", revision, "-o", folder], capture_output=True, timeout=200)
    outcomes = {}
    for path in folder.glob("*/checks.json"):
        scenario = re.split(r"-\d{4}-\d\d-\d\dT", path.parent.name)[0]
        for check in json.loads(path.read_text()):
            outcomes.setdefault((scenario, check["id"]), []).append(check)
    return outcomes


@pytest.mark.parametrize(
    ("revision", "route"),
    [("2026-07-28", "modern"), ("2026-07-28", "python-everything"), ("2025-11-25", "python-everything")],
)
def test_the_conformance_suite_loses_nothing_through_the_gateway(stack, tmp_path, revision, route):
    def successes(checks):
        return sum(check["status"] == "SUCCESS" for check in checks)

    direct = checks_of(stack.settings["routes"][route]["upstream"], revision, tmp_path / "direct")
    replica = replica_of(stack, tmp_path / "replica", "https://mcp.example.com")
    with relaying(lambda: replica.url(route), replica.token(route)) as url:
        replica.configure(allowed_hosts=[url.removeprefix("http://")], allowed_origins=[url])
        with replica.running("gateway"):
            through = checks_of(f"{url}/mcp", revision, tmp_path / "through")
    lost = {
        name: through.get(name)
        for name, checks in direct.items()
        if successes(through.get(name, [])) < successes(checks)
    }
    assert not lost, json.dumps(list(lost.items()), indent=1)
    assert sum(map(successes, through.values())) >= {"2026-07-28": 169, "2025-11-25": 84}[revision]


ERAS = {"modern": "2026-07-28", "legacy": "2025-11-25"}
# By the caller's era and the server's: the scenarios or checks that are lost, and why.
NOT_RESUMABLE = {
    "server-sse-polling": "streams that the gateway makes have no event ids, so they cannot be resumed",
    "server-sse-streams-functional": "a reply that comes alone is sent as JSON, so there is no stream to try",
}
LOST_IN_TRANSLATION = {
    ("modern", "legacy"): {
        "server-input-required-result": "the server's tools for these fail in a 2025 session",
        "sep-2575-server-sends-": "the server declares no listChanged to a 2025 client",
    },
    ("legacy", "modern"): NOT_RESUMABLE
    | dict.fromkeys(
        ("server-elicitation", "tools-call-elicitation", "tools-call-sampling"),
        "the server's tools for these send requests of their own, which it cannot do in 2026-07-28",
    ),
    ("legacy", "stdio"): NOT_RESUMABLE,
}


@pytest.fixture(scope="module")
def translating(stack, tmp_path_factory):
    """The same server as one that has only one era, and over stdio, behind two workers."""
    direct = stack.settings["routes"]["python-everything"]["upstream"]
    with contextlib.ExitStack() as started:
        upstreams = {
            era: started.enter_context(relaying(lambda: direct, "-", era == "modern")) for era in ERAS
        }
        upstreams["stdio"] = program("python-everything") | {"roots": True}
        routes = {
            name: {"upstream": each, "legacy": True, "agents": {"bot": EVERYTHING}}
            for name, each in upstreams.items()
        }
        front = Stack(
            tmp_path_factory.mktemp("translating"),
            routes=routes,
            workers=2,
            public_url="https://mcp.example.com",
        )
        front.relays = {
            (route, era): started.enter_context(
                relaying(lambda route=route: front.url(route), front.token(route, era))
            )
            for route in routes
            for era in ERAS
        }
        hosts = [url.removeprefix("http://") for url in front.relays.values()]
        front.configure(allowed_hosts=hosts, allowed_origins=list(front.relays.values()))
        started.enter_context(front.running("gateway"))
        yield front
    assert '"level":"error"' not in front.log.read_text(), front.log.read_text()[-3000:]


@pytest.mark.parametrize(
    ("era", "route"), [("modern", "legacy"), ("legacy", "modern"), ("modern", "stdio"), ("legacy", "stdio")]
)
def test_the_conformance_suite_loses_only_what_cannot_be_translated(stack, translating, tmp_path, era, route):
    def successes(checks):
        return sum(check["status"] == "SUCCESS" for check in checks)

    direct = checks_of(
        stack.settings["routes"]["python-everything"]["upstream"], ERAS[era], tmp_path / "direct"
    )
    through = checks_of(f"{translating.relays[route, era]}/mcp", ERAS[era], tmp_path / "through")
    lost = {
        name: through.get(name)
        for name, checks in direct.items()
        if successes(through.get(name, [])) < successes(checks)
    }
    excused = LOST_IN_TRANSLATION.get((era, route), {})
    unexcused = {
        name: [c.get("errorMessage") for c in checks or ()]
        for name, checks in lost.items()
        if not any(reason in " ".join(name) for reason in excused)
    }
    assert not unexcused, "\n".join(f"{name} {str(why)[:170]}" for name, why in unexcused.items())


@pytest.mark.parametrize(
    ("mode", "route", "tool", "arguments"),
    [
        ("auto", "legacy", "test_elicitation", {"message": "Colour?"}),
        ("auto", "legacy", "test_sampling", {"prompt": "Colour?"}),
        ("legacy", "modern", "test_input_required_result_multi_round", {}),
        ("legacy", "modern", "test_input_required_result_sampling", {}),
        ("legacy", "stdio", "test_elicitation", {"message": "Colour?"}),
    ],
)
async def test_elicitation_and_sampling_are_translated_both_ways_across_workers(
    translating, mode, route, tool, arguments
):
    async def elicited(context, params):
        return ElicitResult(
            action="accept", content=dict.fromkeys(params.requested_schema["properties"], "blue")
        )

    async def sampled(context, params):
        return CreateMessageResult(
            role="assistant", model="none", content=TextContent(type="text", text="blue")
        )

    # The relay in front opens a connection for each request, so they fall on either worker.
    url = translating.relays[route, "legacy"]
    async with python_client(
        url, mode=mode, elicitation_callback=elicited, sampling_callback=sampled
    ) as client:
        assert client.protocol_version == ERAS["legacy" if mode == "legacy" else "modern"]
        for _ in range(6):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error and "blue" in result.content[0].text
