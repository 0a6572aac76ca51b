"""One call as a conversation of messages, with no socket: the caller, the server and the log are lists."""

import asyncio
import json

from gateway.budget import Hold
from gateway.endpoint.relay import EndpointRelay
from gateway.protocol import sse
from gateway.protocol.messages import Frame
from gateway.registry import Registry
from gateway.relay import Relay
from infra.config_file import load_config
from infra.control import ControlState
from infra.keys import Keys
from schemas.errors import Unrecordable
from schemas.log import Topic
from tests.support.clock import MovableClock
from tests.support.stack import Stack


class Conversation:
    """`transcript` holds all that happened, in order: ("recorded" | "forwarded" | "released", what)."""

    def __init__(self, folder, endpoints=None, **route):
        routes = {"crm": {"upstream": "http://127.0.0.1:1/mcp", **route}}
        self.stack = Stack(folder, routes=routes, endpoints=endpoints)
        self.transcript, self.clock, self.refuses = [], MovableClock(), lambda topic, value: False
        self._replies = []
        config = load_config(self.stack.path)
        self.registry = Registry(
            config, Keys(config), ControlState(config, Keys(config), self), self, self.clock
        )
        self.registry.in_force.servers["crm"].transport = self

    async def call(self, method, params=None, *, replies=(), **options):
        """Each reply is a body, or a list of events' data. Those of the gateway's own requests come first."""
        _, _, body, headers, _ = self.stack.request(method, params, id=1, **options)
        self._replies, client = list(replies), _Client(self.transcript, body, headers)
        client.hold = Hold(self.registry.budget, self.registry.in_force.snapshot.limits)
        door = self.registry.in_force.snapshot.doors[options.get("route", "crm")]
        answer = await (EndpointRelay if door.members else Relay)(self.registry, door, client).serve()
        await client.stream({}, answer.body)
        return answer

    def summary(self):
        """Each step in a word or two."""
        words = {
            "recorded": lambda event: event["record"]["kind"],
            "forwarded": lambda message: message["method"],
            "released": lambda message: (
                message.get("method") or ("result" if "result" in message else "error")
            ),
        }
        return [f"{step} {words[step](what)}" for step, what in self.transcript]

    def append(self, topic, key, value):
        """As the log: a write is durable a turn of the event loop later."""

        async def write():
            await asyncio.sleep(0)
            if self.refuses(topic, value):
                raise Unrecordable("the disk is full")
            if topic == Topic.EVENTS:
                self.transcript.append(("recorded", json.loads(value)))

        return asyncio.ensure_future(write())

    async def send(self, outgoing):
        """As the transport."""
        self.transcript.append(("forwarded", message := json.loads(outgoing.body)))
        return _Reply(self._replies.pop(0), message.get("id"))

    def close(self):
        pass


class _Client:
    method, streaming, handed_on = "POST", False, False

    def __init__(self, transcript, body, headers):
        self._transcript, self._body = transcript, body
        self.headers = {name.lower(): value for name, value in headers.items()}

    async def read(self, *_):
        return self._body

    def check(self):
        pass

    async def stream(self, headers, data):
        self.streaming = True
        if text := data.rpartition(b"data: ")[2].strip():
            self._transcript.append(("released", json.loads(text)))


class _Reply:
    status, headers, arrived = 200, {}, False

    def __init__(self, messages, request_id):
        self.streamed = isinstance(messages, list)
        self._messages, self._id = iter(messages if self.streamed else [messages]), request_id

    async def read(self):
        message = next(self._messages, None)
        while callable(message):  # something that happens between two events
            await message()
            message = next(self._messages, None)
        if message is None:
            return None
        data = json.dumps(
            {"jsonrpc": "2.0"} | ({} if "method" in message else {"id": self._id}) | message
        ).encode()
        return Frame(data, next(iter(sse.Framer(1 << 20).feed(sse.message(data)))) if self.streamed else None)

    def close(self, answered):
        pass
