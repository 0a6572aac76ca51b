import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import click
import jwt

from console.cli.base import Installation, command
from console.cli.options import entitlement_options, token_options
from console.output import cell
from console.parsing import choose, routes_behind
from gateway.identity.issuers import names_of
from gateway.identity.principal import Principal, resolve
from gateway.identity.verifier import require_person, verifier_of
from gateway.policy.grants import RoutePolicy
from gateway.policy.snapshot import audiences_of
from gateway.refusal import Refusal
from infra.keys import Keys
from schemas.config import Config
from schemas.config.identity import Claims
from schemas.errors import ConfigError, CustomsError


@command()
@click.argument("given", required=False, metavar="[TOKEN]")
@click.option(
    "--route", help="The route or endpoint that it is for. Needed to mint one if there are several."
)
@token_options
@entitlement_options
@click.option("--sign-in", is_flag=True, help="Print a one-time link to that person's own pages instead.")
async def token(here: Installation, given: str | None, route: str | None, **held: Any) -> None:
    """Mint a development token or, given a TOKEN, explain how it is read and whether it is let in.

    Give - to read the token from standard input, which keeps it out of your shell's history.

    $ customs token --route crm --agent support-bot --person dev
    $ customs token --route crm -
    $ customs token --sign-in --person dev
    """
    config = here.config
    if given:
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if given == "-" else given
        routes = [choose("route", route, config.doors)] if route else list(config.doors)
        await _explain(config, routes, text.strip().removeprefix("Bearer "))
        return
    if not config.development_tokens:
        raise ConfigError(
            f"{here.path}: add `development_tokens: true` to mint tokens that the gateway accepts"
        )
    if held.pop("sign_in"):
        from console.services.shared import sharing
        from gateway.pages.sessions import new_link

        async with sharing(config) as shared:
            click.echo(await new_link(config, shared, held["person"], held["groups"]))
        return
    route = choose("route", route, config.doors if route else config.routes)
    holder = [held.pop(name) for name in ("person", "agent", "hours")]
    held["scope"] = " ".join(held.pop("scopes"))
    click.echo(here.token(route, *holder, **{name: value for name, value in held.items() if value}))


async def _explain(config: Config, routes: list[str], text: str) -> None:
    verifier, accepted = verifier_of(config, Keys(config)), False
    principal, verdicts = _unverified(config, text), {}
    for route in routes:
        try:
            principal = (await verifier.verify(f"Bearer {text}", audiences_of(config, route))).principal
            require_person(principal)
            _check_agent(config, route, principal)
            verdicts[f"route {route}"], accepted = "accepted", True
        except Refusal as refusal:
            wanted = f"; it must be {' or '.join(sorted(audiences_of(config, route)))}"
            reason = refusal.reason + (wanted if refusal.rule == "token.audience" else "")
            verdicts[f"route {route}"] = f"refused with {refusal.status}: {reason}"
    problems = {f"keys of {i.settings.issuer}": i.problem for i in verifier.issuers if i.problem}
    for name, value in {**(_facts(principal) if principal else {}), **problems, **verdicts}.items():
        if value:
            click.echo(f"{cell(name) + ':':12} {cell(value)}")
    if not accepted:
        raise CustomsError("this token is refused")


def _check_agent(config: Config, door: str, principal: Principal) -> None:
    """Raises unless some route behind this URL names the agent."""
    *others, last = routes_behind(config, door)
    for route in others:
        with suppress(Refusal):
            RoutePolicy(config, route).agent(principal)
            return
    RoutePolicy(config, last).agent(principal)


def _unverified(config: Config, text: str) -> Principal | None:
    """Who the token claims to be, unchecked, so that a refused one can be explained too."""
    with suppress(jwt.PyJWTError):
        claims = jwt.decode(text, options={"verify_signature": False})
        name = str(claims.get("iss"))
        for issuer in config.issuers:
            if name in names_of(issuer):
                return resolve(claims, name, issuer.preset, issuer.claims)
        return resolve(claims, name, "generic", Claims())
    return None


def _facts(principal: Principal) -> dict[str, object]:
    expires = None
    with suppress(TypeError, ValueError, OverflowError, KeyError):
        expires = datetime.fromtimestamp(principal.claims["exp"], UTC)
    return {
        "issuer": principal.issuer,
        "audience": principal.claims.get("aud"),
        "expires": expires,
        "kind": f"{principal.kind}, because {principal.why}",
        "person": principal.person,
        "name": principal.name,
        "agent": principal.agent,
        "acting for": principal.actors,
        **principal.entitlements,
    }
