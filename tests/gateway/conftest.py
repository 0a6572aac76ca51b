import itertools

import pytest

from tests.support.stack import EVERYTHING, MARKERS, Stack
from tests.support.upstream import Upstream

AGENTS = {
    "bot": EVERYTHING,
    "narrow": {
        "tools": ["search_*"],
        "resources": ["crm://docs/*"],
        "prompts": ["greet"],
        "results": MARKERS,
    },
    "redactor": {**EVERYTHING, "arguments": {"pii": "redact"}},
    "cleared": {**EVERYTHING, "results": MARKERS | {"email": "pass"}},
    "strict": {**EVERYTHING, "results": {"secret": "block"}},
    "aliased": {
        "results": {"email": "pseudonymize"},
        "tools": {"*": {}, "send": {"arguments": {"email": "pass"}}},
    },
    "conditional": {
        "tools": {
            "scoped": {"require": {"scopes": ["crm:write"]}},
            "grouped": {"require": {"groups": ["support"]}},
            "with_role": {"require": {"roles": ["admin"]}},
            "bounded": {"arguments_schema": {"properties": {"limit": {"maximum": 10}}}},
            "own": {"equals_claim": {"user": "sub"}},
            "limited": {"rate_limits": [{"calls": 2, "seconds": 3600}]},
            "lenient": {"ignore_rules": ["email.*"]},
        }
    },
}
_names = itertools.count()


@pytest.fixture(scope="session")
def _served(tmp_path_factory):
    with Upstream().running() as upstream:
        route = {"upstream": upstream.url, "agents": AGENTS}
        routes = {
            "crm": {**route, "methods": ["x/extra"], "handles": ["basket_id", "access_token"]},
            "old": {**route, "legacy": True},
            "hasty": {**route, "timeouts": {"idle": 0.5}},
            "patient": {**route, "wait_for_deep": True},
            "down": {**route, "upstream": "http://127.0.0.1:1/mcp"},
            "keyed": {**route, "credential": {"type": "static", "header": "X-Key", "value": "opensesame42"}},
            "tried": {**route, "shadow": {"bot": {"tools": ["kept"], "results": {"email": "pass"}}}},
        }
        stack = Stack(
            tmp_path_factory.mktemp("gateway"),
            routes=routes,
            allowed_origins=["https://app.example.com"],
            deep={"pretrained": False},
        )
        with stack.running("gateway"):
            yield stack, upstream
        assert '"level":"error"' not in stack.log.read_text()


@pytest.fixture
def stack(_served):
    return _served[0]


@pytest.fixture
def upstream(_served):
    upstream = _served[1]
    upstream.tools, upstream.answers, upstream.received = [], {}, []
    return upstream


@pytest.fixture
def name():
    """A tool's name that no earlier test has pinned."""
    return f"tool_{next(_names)}"
