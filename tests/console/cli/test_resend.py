"""`customs resend`."""

from aiohttp import web

from tests.support.programs import eventually
from tests.support.stack import Stack
from tests.support.upstream import serving


def test_an_alert_that_is_refused_again_holds_back_no_other(tmp_path):
    refused, taken = ["first", "second"], []

    async def receive(request):
        target = (await request.json())["unmapped"]["target"]
        taken.append((target, target not in refused))
        return web.Response(status=400 if target in refused else 200)

    with serving(receive) as url:
        routes = {"crm": {"upstream": "http://127.0.0.1:1/mcp", "agents": {"bot": {"tools": ["none"]}}}}
        stack = Stack(tmp_path, routes=routes, alerts={"sinks": [{"type": "webhook", "url": url}]})
        with stack.running():
            assert stack.call("first").error and stack.call("second").error
            eventually(lambda: ("second", False) in taken)
        refused.remove("second")
        done = stack.customs("resend", "webhook", "--since", "1h", code=1)
    assert ("second", True) in taken and "Sent 1 alerts" in done.stdout
    assert "webhook answered 400 to 1 more" in done.stderr
