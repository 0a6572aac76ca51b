"""Holds a report to the same terms as a call: a person, a known agent, no suspension, and the rate limits."""

from dataclasses import replace

from gateway.exchange.authorization import certain_refusal, refused_by_all
from gateway.identity.verifier import Token
from gateway.registry import Registry


async def admit(registry: Registry, token: Token) -> None:
    """Raises unless some route would hear from this caller. Reports have allowances of their own."""
    principal, snapshot, controls = token.principal, registry.in_force.snapshot, registry.control.get
    if refusal := refused_by_all(snapshot.routes.values(), token, controls):
        raise replace(refusal)
    doors = [door for door in snapshot.doors.values() if not door.audiences.isdisjoint(token.audiences)]
    for route in {each.name: each for door in doors for each in door.members.values() or [door]}.values():
        if not certain_refusal(route, token, controls):
            limits = permit.rate_limits if (permit := route.policy.agent(principal).find("", "")) else []
            await registry.rates.admit(
                [(f"{key}, for reports", limit) for key, limit in limits], principal, ""
            )
