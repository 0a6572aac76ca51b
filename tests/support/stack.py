"""A Customs under test: an issuer's key, a configuration, the real processes, and a plain HTTP caller."""

import contextlib
import http.client
import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from infra.log.journal import Journal
from schemas import events
from tests.support.programs import CUSTOMS, customs, eventually, free_port, running

MODERN = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
ISSUER = "https://id.example.com"
KEY = rsa.generate_private_key(65537, 2048)
SIGNING_KEY = jwt.Key.load(KEY, "RS256")
KEY_SET = {"keys": [{**jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True), "kid": "k1"}]}
ALL_GRANTED = {"tools": ["*"], "resources": ["*"], "prompts": ["*"]}
# Markers are the same in every run, so most tests ask for them instead of stand-ins.
MARKERS = {"pii": "redact", "secret": "redact", "injection": "redact"}
EVERYTHING = {**ALL_GRANTED, "results": MARKERS}

_ids = itertools.count(1)


def without_none(mapping):
    return {key: value for key, value in mapping.items() if value is not None}


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def messages(self):
        if "event-stream" not in self.headers.get("Content-Type", ""):
            return [json.loads(self.body)]
        data = [line[5:] for line in self.body.splitlines() if line.startswith(b"data:")]
        return [json.loads(text) for text in data if text.strip()]

    @property
    def json(self):
        return self.messages[-1]

    @property
    def result(self):
        assert "result" in self.json, self.body
        return self.json["result"]

    @property
    def error(self):
        assert "error" in self.json, self.body
        return self.json["error"]

    @property
    def text(self):
        return self.result["content"][0]["text"]


def connect(url, method="POST", body=None, headers=(), context=None):
    """Sends exactly these headers, repeats too, and gives the open response."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    connection.connect()
    pairs = list(headers.items() if isinstance(headers, dict) else headers)
    path = parts.path + (f"?{parts.query}" if parts.query else "")
    connection.putrequest(method, path, skip_host="Host" in dict(pairs), skip_accept_encoding=True)
    for name, value in [*pairs, ("Content-Length", len(body or b"")), ("Connection", "close")]:
        connection.putheader(name, value)
    with contextlib.suppress(ConnectionError):  # a refusal may arrive before the body has left
        connection.endheaders(body)
    return connection.getresponse()


def fetch(url, method="GET", body=None, headers=(), context=None):
    with connect(url, method, body, headers, context) as response:
        return Answer(response.status, response.headers, response.read())


class Stack:
    """`Stack(folder, routes={...})` writes the configuration; `with stack.running():` serves it."""

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log = self.folder / "customs.yaml", self.folder / "customs.log"
        (self.folder / "jwks.json").write_text(json.dumps(KEY_SET))
        self.settings = {
            "listen": f"127.0.0.1:{free_port()}",
            "admin_listen": f"127.0.0.1:{free_port()}",
            "issuers": [{"issuer": ISSUER, "jwks_file": "jwks.json"}],
        }
        self.configure(**settings)
        self.base = f"http{'s' if 'tls' in settings else ''}://{self.settings['listen']}"
        self.admin = f"http://{self.settings['admin_listen']}"
        self.context = None

    def configure(self, **settings):
        self.settings = without_none(self.settings | settings)
        self.path.with_suffix(".draft").write_text(json.dumps(self.settings, indent=1))
        self.path.with_suffix(".draft").replace(self.path)

    @contextlib.contextmanager
    def running(self, command="up", *arguments, program=CUSTOMS, **options):
        with running([program, command, "-c", self.path, *arguments], self.log, **options) as process:

            def ready():
                assert process.poll() is None, self.log.read_text()
                with contextlib.suppress(OSError):
                    return command == "processors" or fetch(f"{self.admin}/readyz").status == 200

            eventually(ready, 90, "readiness")
            yield process

    def url(self, route="crm"):
        return f"{self.base}/{route}/mcp"

    def token(self, route="crm", person="person-1", agent="bot", **claims):
        audience = f"{self.settings.get('public_url', self.base)}/{route}/mcp"
        usual = {"iss": ISSUER, "aud": audience, "sub": person, "client_id": agent, "exp": time.time() + 3600}
        return jwt.encode(without_none(usual | claims), SIGNING_KEY, headers={"kid": "k1"})

    def request(
        self,
        method,
        params=None,
        *,
        route="crm",
        token=None,
        headers=None,
        modern=True,
        body=None,
        **envelope,
    ):
        """The URL, body and headers of a correct request. A header given as None is left out."""
        params = dict(params or {})
        usual = {
            "Authorization": f"Bearer {token or self.token(route)}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": MODERN if modern else "2025-11-25",
        }
        if modern:
            params["_meta"] = META | params.get("_meta", {})
            usual |= {
                "Mcp-Method": method,
                "Mcp-Name": params.get("name", params.get("uri", params.get("taskId"))),
            }
        message = without_none(
            {"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params} | envelope
        )
        body = json.dumps(message).encode() if body is None else body
        return self.url(route), "POST", body, without_none(usual | (headers or {})), self.context

    def send(self, method, params=None, **options):
        return fetch(*self.request(method, params, **options))

    def call(self, tool, arguments=None, **options):
        return self.send("tools/call", without_none({"name": tool, "arguments": arguments}), **options)

    def customs(self, *arguments, **options):
        return customs(*arguments, "-c", self.path, **options)

    def rows(self, *filters, count=None):
        """`customs audit calls`, once it shows `count` calls that have ended."""

        def read():
            printed = self.customs("audit", "calls", "--format", "jsonl", *filters).stdout
            return [json.loads(line) for line in printed.splitlines()]

        def complete():
            rows = read()
            return rows if sum(row["outcome"] != "unknown" for row in rows) >= count else None

        return eventually(complete, what=f"{count} audit rows") if count else read()

    def events(self, kind=None):
        """What the embedded journal holds, where no processors run to trim it."""
        found = []
        for path in self.folder.glob(".customs/journal/events-*.db"):
            with contextlib.closing(Journal(path)) as journal:
                offset = 0
                while entries := journal.read(offset):
                    found += [json.loads(entry.value) for entry in entries]
                    offset = entries[-1].offset + 1
        return [event for event in found if kind in (None, event["record"]["kind"])]

    def last_call(self):
        """The newest call's records, merged so that its strongest decision shows."""
        call = self.events("call")[-1]["record"]["call"]
        records = [event["record"] for event in self.events() if event["record"]["call"] == call]
        merged = {key: value for record in records for key, value in record.items()}
        return merged | max(
            reversed(records), key=lambda record: events.STRENGTH[record.get("decision", "pass")]
        )
