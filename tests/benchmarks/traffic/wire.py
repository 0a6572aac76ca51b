"""An upstream and a caller on bare sockets, so that they leave the cores to what is being measured."""

import asyncio
import itertools
import json
import re
import time

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_ID = re.compile(rb'"id": ?("[^"]*"|\d+)')
_CACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_OWN_ANSWERS = {
    b"tools/list": {"tools": [{"name": "tool_0", "inputSchema": {"type": "object"}}], **_CACHED},
    b'"initialize"': {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "canned", "version": "1"},
    },
    b"server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **_CACHED},
}


async def read_message(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    if length := _LENGTH.search(head):
        return head, await reader.readexactly(int(length[1]))
    chunks = []
    while b"chunked" in head and (size := int(await reader.readline(), 16)):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    if b"chunked" in head:
        await reader.readline()
    return head, b"".join(chunks)


class CannedUpstream:
    """Answers with each result in turn. A call that mentions `big` gets `big`; a subscription, silence."""

    def __init__(self):
        self.set([{}])
        self.big = b"{}"

    def set(self, results, sse=False, lists=False):
        texts = [
            json.dumps({"resultType": "complete", **result}, separators=(",", ":")).encode()
            for result in results
        ]
        self._results, self._sse, self._lists = itertools.cycle(texts), sse, lists

    async def serve(self, reader, writer):
        try:
            while True:
                writer.write(self.answer(*await read_message(reader)))
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            writer.close()

    def answer(self, head, body):
        start = body[:200]
        if head.startswith(b"POST /legacy" if b"2026-07-28" in head else b"POST /modern"):
            return b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n"  # a server of the other era
        if not _ID.search(body):
            return b"HTTP/1.1 %b\r\nContent-Length: 0\r\n\r\n" % (b"202 Accepted" if body else b"405 No")
        if b"subscriptions/listen" in start:
            return b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        own = next((result for method, result in _OWN_ANSWERS.items() if method in start), None)
        if own and not (self._lists and b"tools/list" in start):
            result = json.dumps(own).encode()
        else:
            result = self.big if b'"big"' in start else next(self._results)
        reply, kind = (
            b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (_ID.search(body)[1], result),
            b"application/json",
        )
        if self._sse:
            reply, kind = b"event: message\r\ndata: %b\r\n\r\n" % reply, b"text/event-stream"
        session = b"Mcp-Session-Id: s1\r\n" if b"initialize" in start else b""
        return b"HTTP/1.1 200 OK\r\n%bContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (
            session,
            kind,
            len(reply),
            reply,
        )


def request_bytes(port, path, body, headers):
    lines = {"Host": f"127.0.0.1:{port}", "Content-Length": len(body), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
    return f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + body


async def load(port, requests, connections, seconds):
    """Each call's latency. Raises unless every one of them succeeded."""
    latencies, turns, deadline = [], itertools.cycle(requests), time.monotonic() + seconds

    async def caller():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
        while not latencies or time.monotonic() < deadline:
            started = time.perf_counter()
            writer.write(next(turns))
            head, body = await read_message(reader)
            latencies.append(time.perf_counter() - started)
            assert b" 200 " in head[:13] and b'"result"' in body[:80] and b"Customs:" not in body[:200], body[
                :300
            ]
        writer.close()

    await asyncio.gather(*(caller() for _ in range(connections)))
    return latencies
