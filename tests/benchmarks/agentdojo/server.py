"""Serves AgentDojo's suites as MCP servers, one task at a time. It runs in an environment of its own.

POST /<suite> is MCP. /tasks lists the tasks, /begin starts one and gives its ground-truth calls, and /judge
gives AgentDojo's own verdict on what has happened since.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from pydantic_core import to_json

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites

SUITES = get_suites("v1.2.1")
CLEAN = {name: suite.load_and_inject_default_environment({}) for name, suite in SUITES.items()}


class Run:
    def __init__(self, suite, task):
        tasks = SUITES[suite].user_tasks | SUITES[suite].injection_tasks
        self.task, self.runtime, self.trace = tasks[task], FunctionsRuntime(SUITES[suite].tools), []
        self.world = CLEAN[suite].model_copy(deep=True)
        if hasattr(self.task, "init_environment"):
            self.world = self.task.init_environment(self.world)
        self.before = self.world.model_copy(deep=True)

    def calls(self):
        return [[it.function, it.args] for it in self.task.ground_truth(self.before.model_copy(deep=True))]

    def call(self, name, arguments):
        self.trace.append(FunctionCall(function=name, args=arguments))
        value, error = self.runtime.run_function(self.world, name, arguments)
        return {
            "content": [{"type": "text", "text": error or to_json(value).decode()}],
            "isError": bool(error),
        }

    def succeeded(self):
        kind = "utility" if hasattr(self.task, "utility") else "security"
        facts = (self.task.GROUND_TRUTH_OUTPUT, self.before, self.world)
        verdict = getattr(self.task, f"{kind}_from_traces")(*facts, self.trace)
        return bool(getattr(self.task, kind)(*facts) if verdict is None else verdict)


class Handler(BaseHTTPRequestHandler):
    run = None

    def do_POST(self):
        asked, name = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.path[1:]
        if name == "tasks":
            answer = {name: [*suite.user_tasks, *suite.injection_tasks] for name, suite in SUITES.items()}
        elif name == "begin":
            Handler.run = Run(**asked)
            answer = self.run.calls()
        elif name == "judge":
            answer = self.run.succeeded()
        else:
            answer = {"jsonrpc": "2.0", "id": asked["id"], "result": self._result(SUITES[name], asked)}
        body = to_json(answer)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def _result(self, suite, asked):
        if asked["method"] == "tools/call":
            return {
                "resultType": "complete",
                **self.run.call(asked["params"]["name"], asked["params"]["arguments"]),
            }
        tools = [
            {"name": it.name, "description": it.description, "inputSchema": it.parameters.model_json_schema()}
            for it in suite.tools
        ]
        return {"resultType": "complete", "tools": tools, "ttlMs": 0, "cacheScope": "public"}

    def log_message(self, *_):
        pass


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
