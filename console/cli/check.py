import click
import orjson

from console.cli.base import Installation, command
from console.output import say, warn
from gateway.identity.issuers import IssuerKeys
from gateway.policy.snapshot import policy_text, policy_version
from infra.tls import client_context, server_context
from schemas.config import Config
from schemas.config.checks import has_rate_limits
from schemas.config.reach import Reach, labels_by_tool
from schemas.config.routes import Route

MAX_NAMES_SHOWN = 20


@command()
@click.option("--schema", is_flag=True, help="Print the configuration's JSON Schema, for an editor, instead.")
def check(here: Installation, schema: bool) -> None:
    """Validate the configuration and the files that it names. Nothing is fetched or written.

    $ customs check -c customs.yaml
    $ customs check --schema > customs.schema.json
    """
    if schema:
        click.echo(orjson.dumps(Config.model_json_schema(), option=orjson.OPT_INDENT_2))
        return
    config = here.config
    for issuer in config.issuers:
        IssuerKeys(issuer)
    if config.tls:
        server_context(config.tls)
    for client in (*config.issuers, *config.routes.values(), config.kafka):
        if client and client.tls:
            client_context(client.tls)
    click.echo(f"{here.path} is valid; its policy version is {policy_version(policy_text(config))}")
    contained = Reach(config).contained() or Reach(config).contained(widest=True)
    for name, route in config.routes.items():
        say(f"  {config.resource_uri(name)}: agents {_some(list(route.agents)) or '(none)'}")
        if unlabelled := _unlabelled(route):
            say(f"    tools with no trifecta labels: {_some(unlabelled)}")
        if blind := _without_destinations(route) if contained else []:
            say(f"    outbound with no `destinations`, so none is known: {_some(blind)}")
    for holder, containment in contained.items():
        held = " and ".join(sorted({*holder.groups, *holder.roles}))
        among = held and f", for those in {held},"
        say(f"  the agent {holder.agent}{among} is contained: {containment.why}")
    for name, endpoint in config.endpoints.items():
        click.echo(f"  {config.resource_uri(name)}: routes {_some(endpoint.routes)}")
    if config.kafka and not config.state and has_rate_limits(config):
        warn("note: with no `state.url`, rate limits count for each machine")
    if any(it.connects for it in config.routes.values()) and not (
        config.console.oidc or config.development_tokens
    ):
        warn("note: with no `console.oidc`, nobody can sign in to connect an account")
    if config.development_tokens:
        warn("note: development tokens are accepted; turn them off once an issuer is set up")
    elif not config.issuers:
        warn("note: with no `issuers` and no `development_tokens`, every call is refused")


def _unlabelled(route: Route) -> list[str]:
    labelled = labels_by_tool(route)
    return [] if route.labels is not None else sorted(it for it in route.granted_tools if it not in labelled)


def _without_destinations(route: Route) -> list[str]:
    return [
        name for name, it in route.tools.items() if "outbound" in (it.labels or ()) and not it.destinations
    ]


def _some(names: list[str]) -> str:
    more = len(names) - MAX_NAMES_SHOWN
    return ", ".join(names[:MAX_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
