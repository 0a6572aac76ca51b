import pytest

from gateway.identity.principal import Principal
from gateway.policy.grants import RoutePolicy
from schemas.config import Config

OVER_500 = {"type": "number", "exclusiveMinimum": 500}


@pytest.mark.parametrize(
    ("condition", "held", "not_held"),
    [
        (OVER_500, [600, "600", [600]], [500, None]),
        ({"anyOf": [OVER_500, {"type": "number", "maximum": -500}]}, [-600, "600"], [0]),
        ({"const": True}, [True, "true", 1], [False]),
        ({"enum": [1, 2]}, [1, "1"], [3]),
        ({"enum": ["prod"]}, ["prod"], ["staging"]),
    ],
)
def test_a_value_that_a_server_might_convert_is_held_too(condition, held, not_held):
    when = {"required": ["value"], "properties": {"value": condition}}
    route = {
        "upstream": "http://127.0.0.1/",
        "agents": {"bot": {"tools": {"pay": {"approval": {"when": when}}}}},
    }
    permit = (
        RoutePolicy(Config(routes={"bank": route}), "bank")
        .agent(Principal("", "", "bot"))
        .authorize("tools/call", "pay", {})
    )
    assert [value for value in held + not_held if permit.approval({"value": value})] == held
    assert not permit.approval({})
