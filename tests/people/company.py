import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.provider import Browser, Provider, link_in
from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import Upstream, tool

CHILD = {"command": [sys.executable, str(Path(__file__).parent.parent / "support/child.py"), "2025-11-25"]}


class Company:
    def __init__(self, folder, postgres):
        self.folder, self.postgres, self.database = folder, postgres, postgres.new_database()
        self.issuer, self.third_party, self.upstream = Provider(), Provider(), Upstream([tool("echo")])

    def routes(self):
        agents = {"bot": EVERYTHING, "other": EVERYTHING}
        limited = {"tools": ["*"], "rate_limits": [{"calls": 200, "seconds": 1e6}]}
        connecting = {"credential": {"type": "connect"}, "legacy": True, "agents": agents}
        over_500 = {"groups": ["finance"], "when": {"properties": {"amount": {"exclusiveMinimum": 500}}}}
        bank = {
            "results": {"email": "pseudonymize"},
            "tools": {
                "get_contact": {},
                "receipt": {"approval": {}, "arguments": {"email": "pass", "secret": "pass"}},
                "wizard": {"approval": None},
                "hasty": {"approval": {"seconds": 3}},
                "refund": {"approval": over_500},
            },
        }
        labels = {"inbox": ["private", "untrusted"], "contacts": ["private"], "post": ["outbound"]}
        tools = {name: {"labels": it} for name, it in (labels | {"purge": ["destructive"]}).items()}
        mail = {"tools": ["*"], "arguments": {"pii": "pass"}, "results": {"email": "pseudonymize"}}
        few = mail | {"tools": ["send"]}
        desk = {"bot": mail, "waived": mail | {"trifecta_waiver": "A test."}, "sender": few}
        desk["careful"] = few | {"contain": True}
        return {
            "bank": {"upstream": self.upstream.url, "legacy": True, "agents": {"bot": bank, "other": bank}},
            "desk": {
                "upstream": self.upstream.url,
                "agents": desk,
                "tools": tools | {"send": {"labels": ["outbound"], "destinations": ["to"]}},
            },
            "web": {
                "upstream": self.upstream.url,
                "labels": ["untrusted"],
                "agents": dict.fromkeys(desk, EVERYTHING),
            },
            "hub": {"upstream": f"{self.third_party.url}/mcp", **connecting},
            "plain": {"upstream": self.upstream.url, **connecting},
            "keyed": {
                **connecting,
                "upstream": self.upstream.url,
                "credential": {"type": "connect", "key_header": "X-Key"},
            },
            "local": {**connecting, "upstream": CHILD, "credential": {"type": "connect", "key_env": "KEY"}},
            "crm": {"upstream": self.upstream.url, "agents": {"bot": EVERYTHING, "limited": limited}},
        }

    @contextlib.contextmanager
    def running(self):
        with self.issuer.running(), self.third_party.running(), self.upstream.running():
            oidc = {"issuer": self.issuer.url, "client_id": "customs", "viewers": {"groups": ["analysts"]}}
            self.settings = {
                "routes": self.routes(),
                "state": {"url": self.database},
                "console": {"oidc": oidc},
            }
            self.settings |= {"issuers": [{"issuer": self.issuer.url}], "keys_dir": str(self.folder / "keys")}
            self.settings["known_destinations"] = ["*@example.com", "https://*.example.com/*"]
            self.settings["endpoints"] = {"all": {"routes": ["hub", "bank", "desk"], "legacy": True}}
            self.one = Stack(self.folder / "one", **self.settings)
            self.two = self.replica("two")
            with self.one.running("gateway"), self.two.running("gateway"):
                yield self

    def replica(self, name, **settings):
        return Stack(self.folder / name, **self.settings | {"public_url": self.one.base} | settings)

    def person(self, name, browser):
        return Person(self, name, browser)

    def actions(self, person):
        records = [event["record"] for stack in (self.one, self.two) for event in stack.events("action")]
        theirs = [
            it for it in sorted(records, key=lambda it: it["time"]) if it["detail"].get("person") == person
        ]
        return [(it["rule"].removeprefix("action."), it["person"]) for it in theirs]


@dataclass
class Person:
    company: Company
    name: str
    browser: Browser

    def token(self, route, agent="bot"):
        return self.company.one.token(route, self.name, agent, iss=self.company.issuer.url)

    def send(self, route, method, params=None, *, agent="bot", at=None, **options):
        stack = at or self.company.one
        return stack.send(method, params, route=route, token=self.token(route, agent), **options)

    def call(self, route, tool, arguments=None, **options):
        return self.send(route, "tools/call", {"name": tool, "arguments": arguments or {}}, **options)

    def race(self, count, *call, **options):
        """The same call many times at once, on both replicas."""
        replicas = [self.company.one, self.company.two] * (count // 2)
        with ThreadPoolExecutor(min(count, 50)) as threads:
            return list(threads.map(lambda stack: self.call(*call, at=stack, **options), replicas))

    def decide(self, link, decision="approve", **fields):
        page = self.browser.get(f"{self.company.one.base}/me")
        return self.browser.submit(page, link, decision=decision, **fields)

    def connect(self, route="hub", tool="whoami", agent="bot", **fields):
        link = link_in(self.call(route, tool, agent=agent))
        done = self.browser.submit(self.browser.get(link), **fields)
        assert done.status_code == 200 and "Connected" in done.text, done.text
        return link
