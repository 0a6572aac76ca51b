"""Holds a report to the same terms as a call: a person, a known agent, no suspension, and the rate limits."""

from dataclasses import replace

from gateway.exchange.authorization import certain_refusal
from gateway.identity.verifier import Token
from gateway.refusal import Refusal
from gateway.registry import Registry


async def admit(registry: Registry, token: Token) -> None:
    """Raises unless some route would hear from this caller. Reports have allowances of their own."""
    principal, routes = token.principal, registry.in_force.snapshot.routes.values()
    refusals = {route.name: certain_refusal(route, token, registry.control.get) for route in routes}
    if all(refusals.values()):
        reason = f"the agent {principal.agent} is not named by any route"
        causes = [refusal for refusal in refusals.values() if refusal and refusal.rule != "agent.denied"]
        raise replace(causes[0]) if causes else Refusal("agent.denied", reason, status=403)
    for route in routes:
        if not refusals[route.name] and not route.audiences.isdisjoint(token.audiences):
            limits = permit.rate_limits if (permit := route.policy.agent(principal).find("", "")) else []
            await registry.rates.admit(
                [(f"{key}, for reports", limit) for key, limit in limits], principal, ""
            )
