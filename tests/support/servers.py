"""Other people's MCP servers and the official clients."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.programs import free_port, running
from tests.support.third_party import cached, node_folder, python_bin, run


@contextlib.contextmanager
def third_party(name, folder):
    """Runs the server on loopback, and gives its URL."""
    port, environment = free_port(), {"PATH": os.environ["PATH"], "HOME": str(folder)}
    address = ["--host", "127.0.0.1", "--port", port]
    match name:
        case "motherduck":
            command = [python_bin() / "mcp-server-motherduck", "--transport", "http", *address]
            command += ["--db-path", ":memory:", "--read-write"]
            environment["FASTMCP_CHECK_FOR_UPDATES"] = "off"
        case "excel":
            command = [python_bin() / "excel-mcp-server", "streamable-http", *address, "--allow-dir", folder]
        case "python-everything":
            command = [python_bin() / "python", "-m", "mcp_everything_server", "--port", port]
            environment["PYTHONPATH"] = str(_sdk_source() / "examples/servers/everything-server")
        case "node-everything":
            # It names no host when it listens, so one is put in for it.
            preload = Path(folder, "loopback.cjs")
            preload.write_text(
                "const s = require('net').Server.prototype, listen = s.listen;\n"
                "s.listen = function (port, ...rest) { return listen.call(this, port, '127.0.0.1', ...rest) }"
            )
            command = [
                node(),
                "-r",
                preload,
                node_folder() / "node_modules/.bin/mcp-server-everything",
                "streamableHttp",
            ]
            environment["PORT"] = str(port)
    with running(command, Path(folder, f"{name}.log"), port=port, env=environment):
        yield f"http://127.0.0.1:{port}/mcp"


def program(name, *arguments):
    """The `upstream` of one of other people's stdio servers."""
    if name == "python-everything":
        source = str(_sdk_source() / "examples/servers/everything-server")
        run_it = "from mcp_everything_server.server import mcp; mcp.run()"
        return {"command": [str(python_bin() / "python"), "-c", run_it], "env": {"PYTHONPATH": source}}
    script = [node(), node_folder() / f"node_modules/.bin/mcp-server-{name}"]
    return {
        "command": list(
            map(str, [*([python_bin() / "mcp-server-git"] if name == "git" else script), *arguments])
        )
    }


def _sdk_source():
    def install(folder):
        run(python_bin() / "pip", "download", "--no-deps", "--no-binary", "mcp", "mcp==2.4.1", "-d", folder)
        shutil.unpack_archive(folder / "mcp-2.4.1.tar.gz", folder)

    return cached("sdk", "2.4.1", install) / "mcp-2.4.1"


def node():
    return node_folder() / "node_modules/.bin/node"


@contextlib.asynccontextmanager
async def python_client(url, token=None, auth=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, auth=auth, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


def typescript_client(url, token, negotiate, tool, arguments, old=False):
    """Lists the tools and calls one. Returns the revision, the tools' names and the result."""
    task = {"url": url, "token": token, "negotiate": negotiate, "tool": tool, "arguments": arguments}
    task["old"] = old  # the 1.x SDK
    done = subprocess.run(
        [node(), "--input-type=module", "-", json.dumps(task)],
        input=Path(__file__).with_name("client.mjs").read_text(),
        cwd=node_folder(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
