"""From an mcp.json to one working entry: import, up, client, with the official servers and clients."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.support.programs import CUSTOMS, customs, free_port, running
from tests.support.servers import node, python_client, typescript_client
from tests.support.third_party import cached, node_folder, python_bin, run
from tests.support.upstream import Upstream, text_result, tool

OLD_PYTHON_CLIENT = """
import asyncio, json, sys
from mcp import ClientSession
from mcp.client.streamable_http import streamablehttp_client

async def main(url, token, tool, arguments):
    async with streamablehttp_client(url, {"Authorization": f"Bearer {token}"}) as (read, write, _):
        async with ClientSession(read, write) as session:
            await session.initialize()
            tools = [each.name for each in (await session.list_tools()).tools]
            result = await session.call_tool(tool, json.loads(arguments))
    print(json.dumps({"tools": tools, "result": result.model_dump(mode="json")}))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    """The client's one entry, and a call to each server with what its result holds."""
    folder, work, port = tmp_path_factory.mktemp("entry"), tmp_path_factory.mktemp("work"), free_port()
    run("git", "init", "-b", "trunk", work)
    (work / "note.txt").write_text("Kept in a file.")

    def script(name, *arguments):
        return {"command": str(node()), "args": [str(node_folder() / "node_modules/.bin" / name), *arguments]}

    with Upstream([tool("get_order")]).running() as upstream:
        upstream.answers["get_order"] = text_result("Shipped.")
        servers = {
            "filesystem": script("mcp-server-filesystem", str(work)),
            "git": {"command": str(python_bin() / "mcp-server-git"), "args": ["--repository", str(work)]},
            "memory": script("mcp-server-memory") | {"env": {"MEMORY_FILE_PATH": str(work / "memory.jsonl")}},
            "everything": script("mcp-server-everything", "stdio"),
            "shop": {"type": "http", "url": upstream.url},
        }
        (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        customs("import", "mcp.json", "--port", port, cwd=folder)
        calls = [
            ("filesystem_read_text_file", {"path": str(work / "note.txt")}, "Kept in a file."),
            ("git_git_status", {"repo_path": str(work)}, "trunk"),
            ("memory_read_graph", {}, "entities"),
            ("everything_echo", {"message": "hello"}, "Echo: hello"),
            ("shop_get_order", {}, "Shipped."),
        ]
        with running([CUSTOMS, "up"], folder / "up.log", port=port, cwd=folder):
            [server] = json.loads(customs("client", "claude-code", cwd=folder).stdout)["mcpServers"].values()
            yield server["url"], server["headers"]["Authorization"].removeprefix("Bearer "), calls


def current_python(url, token, name, arguments):
    async def call():
        async with python_client(url, token, mode="auto") as client:
            tools = [each.name for each in (await client.list_tools()).tools]
            return {
                "tools": tools,
                "result": (await client.call_tool(name, arguments)).model_dump(by_alias=True),
            }

    return asyncio.run(call())


def old_python(url, token, name, arguments):
    def install(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", "--no-compile", "mcp==1.30.0")

    python = cached("python-client", [sys.version, "mcp==1.30.0"], install) / "bin/python"
    command = [python, "-c", OLD_PYTHON_CLIENT, url, token, name, json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)


def current_typescript(url, token, name, arguments):
    return typescript_client(url, token, True, name, arguments)


def old_typescript(url, token, name, arguments):
    return typescript_client(url, token, False, name, arguments, old=True)


@pytest.mark.parametrize("client", [current_python, old_python, current_typescript, old_typescript])
def test_each_client_reaches_every_server_through_the_one_entry(entry, client):
    url, token, calls = entry
    for name, arguments, expected in calls:
        got = client(url, token, name, arguments)
        assert {name for name, *_ in calls} <= set(got["tools"])
        assert not got["result"].get("isError") and expected in json.dumps(got["result"]), name
