"""ClickHouse's HTTP interface in front of the embedded engine, for the client path and several workers.

    python -m tests.support.clickhouse --port 8123 --data-dir /tmp/clickhouse

It is the real engine, but has no users, grants or replication. Set CUSTOMS_TEST_CLICKHOUSE_URL to run the
same tests against a real server; each test then takes a database of its own.
"""

import argparse
import asyncio
import base64
import contextlib
import os
import re
import ssl
import sys
import tempfile
import uuid
from pathlib import Path

from tests.support.programs import free_port, running

REAL_SERVER = os.environ.get("CUSTOMS_TEST_CLICKHOUSE_URL")
ROOT = Path(__file__).parents[2]

_TRANSPORT = {
    *("query", "database", "query_id", "session_id", "wait_end_of_query", "client_protocol_version"),
    *("send_progress_in_http_headers", "http_headers_progress_interval_ms", "enable_http_compression"),
}
_INSERT = re.compile(rb"(INSERT INTO [^\n]*?) FORMAT Native\n")


@contextlib.contextmanager
def front(folder, port=None, *options):
    """Runs the front, and yields its URL. Start it again on the same folder and port to end an outage."""
    port, folder = port or free_port(), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", __name__, "--port", port, "--data-dir", folder / "engine", *options]
    with running(command, folder / "clickhouse.log", port=port, cwd=ROOT):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def server(folder):
    """Yields the URL of the real server if there is one, and otherwise of a front."""
    with contextlib.nullcontext(REAL_SERVER) if REAL_SERVER else front(folder) as url:
        yield url


def settings(url):
    """A configuration's `clickhouse` section, with a new database."""
    return {"url": url, "database": f"customs_test_{uuid.uuid4().hex[:12]}"}


def _execute(folder, arguments, body):
    import chdb

    with contextlib.closing(chdb.connect(folder)) as connection, tempfile.NamedTemporaryFile() as staged:
        if database := arguments.get("database"):
            connection.query(f"USE `{database}`")
        for name, value in arguments.items():
            if name not in _TRANSPORT and not name.startswith("param_"):
                connection.query(f"SET {name} = '{value}'")
        sql = b"\n".join(filter(None, (arguments.get("query", "").encode(), body)))
        if insert := _INSERT.match(sql):
            staged.write(sql[insert.end() :])
            staged.flush()
            sql = insert[1] + f" FROM INFILE '{staged.name}' FORMAT Native".encode()
        parameters = {name[6:]: value for name, value in arguments.items() if name.startswith("param_")}
        return connection.query(sql.decode(), "TabSeparated", params=parameters).bytes()


def main():
    import chdb
    import lz4.frame
    from aiohttp import web

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--credentials", metavar="USER:PASSWORD")
    parser.add_argument("--certificate", metavar="PEM", help="a certificate and its key, to serve TLS")
    options = parser.parse_args()

    def failure(text, status):
        code = re.search(r"Code: (\d+)", text)
        headers = {"X-ClickHouse-Exception-Code": code[1] if code else "1"}
        return web.Response(status=status, text=text, headers=headers)

    async def handle(request):
        if request.path == "/ping":
            return web.Response(text="Ok.\n")
        given = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if options.credentials and given != options.credentials:
            return failure("Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)", 403)
        arguments, body = dict(request.query), b""
        if request.content_type == "multipart/form-data":
            arguments |= await request.post()
        else:
            body = await request.read()
            if request.headers.get("Content-Encoding") == "lz4":
                packed, body = body, b""
                while packed:
                    block, used = lz4.frame.decompress(packed, return_bytes_read=True)
                    body, packed = body + block, packed[used:]
        try:
            return web.Response(body=await asyncio.to_thread(_execute, options.data_dir, arguments, body))
        except Exception as error:
            return failure(str(error), 500)

    context = None
    if options.certificate:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(options.certificate)
    app = web.Application(client_max_size=2**30)
    app.router.add_route("*", "/{path:.*}", handle)
    with contextlib.closing(chdb.connect(options.data_dir)):  # keeps the engine up between requests
        web.run_app(app, host="127.0.0.1", port=options.port, ssl_context=context, print=None)


if __name__ == "__main__":
    main()
