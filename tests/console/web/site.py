"""The traffic that the console's tests look at."""

import contextlib
import json

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from console.services import queries
from console.web.sessions import Sessions
from infra.config_file import load_config
from infra.store import open_store
from tests.support.programs import eventually
from tests.support.stack import Stack
from tests.support.upstream import Upstream, text_result, tool

MARKUP = "\"'><img id=planted src=x><b>bold</b>"
EMAIL = "jane.roe@example.com"
REMARK = "Hello, my name is Maria Lind and I would like a refund."


class Site(Stack):
    @contextlib.contextmanager
    def busy(self):
        names = ("lookup", "send", "ticket", "erase", "spare", "changing")
        self.upstream = Upstream([*map(tool, names), tool(MARKUP, MARKUP)])
        self.upstream.answers = {"lookup": text_result(f"Write to {EMAIL}"), "ticket": text_result(REMARK)}
        grants = {"tools": ["lookup", "send", "ticket", "spare", "changing", "*planted*"]}
        with self.upstream.running():
            agents = {"bot": grants, "rogue": grants, MARKUP: grants}
            self.configure(routes={"crm": {"upstream": self.upstream.url, "agents": agents}})
            with self.running(), open_store(load_config(self.path)) as self.store:
                self._send_traffic()
                alerted = "SELECT uniqExact(agent) = 3 FROM alerts WHERE agent != ''"
                eventually(lambda: self.store.value(alerted), what="the alerts")
                last = eventually(
                    lambda: self.store.value("SELECT call_id FROM calls WHERE target = 'ticket'")
                )
                eventually(lambda: queries.call(self.store, last)["classified"] != "pending")
                yield self

    def _send_traffic(self):
        self.send("tools/list")
        provider, carried = TracerProvider(), {}
        bearer = {"Authorization": f"Bearer {self.token()}"}
        exporter = OTLPSpanExporter(f"{self.base}/v1/traces", headers=bearer)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        said = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "model-1"}
        said["gen_ai.output.messages"] = REMARK
        with provider.get_tracer("agent").start_as_current_span("chat", attributes=said):
            TraceContextTextMapPropagator().inject(carried)
            self.send("tools/call", {"name": "lookup", "_meta": carried})
        provider.shutdown()
        self.call("send", {"to": EMAIL})
        self.call("erase", token=self.token(agent="rogue"))
        hostile = self.token(person=f"{MARKUP}!", agent=MARKUP, preferred_username=MARKUP)
        assert MARKUP in json.loads(self.call(MARKUP, {MARKUP: MARKUP}, token=hostile).text)
        self.call("=1+1", token=hostile)
        self.call("ticket")

    def link(self):
        return Sessions(load_config(self.path)).new_link()

    def listed(self):
        return {each["name"]: each["description"] for each in self.send("tools/list").result["tools"]}

    def change(self, name, description):
        """The server now offers another definition, which waits for review."""
        others = [each for each in self.upstream.tools if each["name"] != name]
        self.upstream.tools = [*others, tool(name, description)]
        assert self.listed()[name] != description

    def actions(self, **equal):
        rows = self.store.query("SELECT * FROM actions ORDER BY time")
        return [(row["action"], row["person"]) for row in rows if equal.items() <= row.items()]


def reloading(page, locator):
    """Waits for something that reaches the console a moment after it happened."""
    eventually(lambda: locator.count() or not page.reload(), what=locator)
    return locator
