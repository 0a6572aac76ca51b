"""Files that are read and written through the gateway's own decisions, with no socket and no record."""

import json

from gateway.catalogue.definitions import Definition, KnownTool
from gateway.exchange import arguments, authorization, version
from gateway.exchange.received import receive
from gateway.exchange.results import judge
from gateway.identity.principal import Principal
from gateway.identity.secret import Secret
from gateway.identity.verifier import Token
from gateway.policy.snapshot import Snapshot
from gateway.protocol import messages
from infra.config_file import load_config
from infra.keys import Keys
from tests.support.stack import ALL_GRANTED, ISSUER, Stack
from tests.support.upstream import text_result, tool

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "content": {"type": "string"}}}


class Workspace:
    """Both routes, `crm` and `other`, serve the same `files`. The tool `send` is outbound."""

    def __init__(self, folder, grant=ALL_GRANTED, **route):
        route |= {
            "upstream": "http://127.0.0.1:1/",
            "agents": {"bot": grant},
            "tools": {"send": {"labels": ["outbound"]}},
        }
        self._stack = Stack(folder, routes={"crm": route, "other": route})
        config = load_config(self._stack.path)
        self._snapshot, self.files = Snapshot(config, Keys(config)), {}

    def read(self, path, ensure_ascii=False, **who):
        cleared = self.clear("read", {"path": path}, **who)
        reply = {"jsonrpc": "2.0", "id": 1, "result": text_result(self.files[path])}
        raw = json.dumps(reply, ensure_ascii=ensure_ascii).encode()
        (received,) = receive(raw, cleared.call.request.message, Secret(), self._snapshot.limits)
        return json.loads(judge(cleared, received, {}, None).inspection.wire)["result"]["content"][0]["text"]

    def write(self, path, content, name="write", **who):
        """Raises a Refusal, or stores what the server would get."""
        body = self.clear(name, {"path": path, "content": content}, **who).body
        self.files[path] = json.loads(body)["params"]["arguments"]["content"]

    def clear(self, name, given, route="crm", person="ana"):
        _, _, body, headers, _ = self._stack.request(
            "tools/call", {"name": name, "arguments": given}, token="-", id=1
        )
        served, headers = self._snapshot.routes[route], {key.lower(): value for key, value in headers.items()}
        request = version.check(served, messages.parse(body, self._snapshot.limits), headers)
        token = Token("token", Secret(), Principal(ISSUER, person, "bot"), frozenset(), 0, 0, None, ())
        caller = authorization.identify(served, token)
        opened = authorization.open_handles(served, request, caller)
        call = authorization.authorize(served, request, caller, opened, lambda _: None)
        return arguments.clear(
            call, KnownTool(Definition(json.dumps(tool(name, inputSchema=_SCHEMA)).encode()), {})
        )
