import asyncio
import os
from collections.abc import Awaitable
from contextlib import aclosing
from pathlib import Path

import click

from console.cli.base import Installation, command
from console.output import printable
from console.services.survey import survey
from gateway.connections.discovery import NoOAuth, discover
from gateway.connections.records import settings_of
from gateway.identity.fetch import FetchError
from gateway.identity.issuers import IssuerKeys, offers_pkce
from gateway.refusal import UpstreamFault
from infra.state import State
from infra.store import open_store
from processors.sinks import Sender
from schemas import events
from schemas.alerts import Alert
from schemas.config import Config
from schemas.config.identity import Issuer
from schemas.config.log import Kafka
from schemas.config.routes import Route
from schemas.errors import CustomsError
from schemas.globs import Globs

PROBE_SECONDS = 30


@command()
@click.option("--send-test", is_flag=True, help="Also send each alert sink a test message.")
async def doctor(here: Installation, send_test: bool) -> None:
    """Probe the issuers, the upstreams, the shared state, Kafka and ClickHouse, and say what to fix.

    $ customs doctor -c customs.yaml
    """
    config = here.config
    probes = {f"issuer {issuer.issuer}": _issuer(issuer) for issuer in config.issuers}
    probes |= {f"route {name}": _upstream(route, config) for name, route in config.routes.items()}
    probes["data directory"] = _folder(config.data_dir)
    if config.state or State(config).exists:
        probes["shared state"] = _state(config)
    probes |= {
        f"provider of {name}": _provider(config, name) for name, it in config.routes.items() if it.connects
    }
    if config.kafka:
        probes["Kafka"] = _kafka(config.kafka)
    if config.clickhouse:
        probes["ClickHouse"] = asyncio.to_thread(_clickhouse, config)
    for name in config.alerts.named_sinks() if send_test else ():
        probes[f"sink {name}"] = asyncio.to_thread(_sink, config, name)
    results = await asyncio.gather(*map(_outcome, probes.values()))
    for name, (passed, text) in zip(probes, results, strict=True):
        click.echo(f"{'ok  ' if passed else 'FAIL'}  {printable(name)}: {printable(text)}")
    if failures := sum(not passed for passed, _ in results):
        raise CustomsError(f"{failures} of the checks failed")


async def _outcome(probe: Awaitable[str]) -> tuple[bool, str]:
    try:
        return True, await asyncio.wait_for(probe, PROBE_SECONDS)
    except TimeoutError:
        return False, f"no answer in {PROBE_SECONDS} s"
    except UpstreamFault as fault:
        return False, fault.reason
    except CustomsError as error:
        return False, str(error)


async def _issuer(settings: Issuer) -> str:
    issuer = IssuerKeys(settings)
    await issuer.refresh()
    if issuer.problem:
        raise CustomsError(f"{issuer.problem}. Check `issuer`, or give `jwks_url`")
    if issuer.metadata and not offers_pkce(issuer.metadata, settings.preset):
        raise CustomsError("its metadata lacks PKCE S256, so MCP clients and the console will not sign in")
    return f"{len({key.key_id for key in issuer.keys})} signing keys"


async def _upstream(route: Route, config: Config) -> str:
    anonymous = route.model_copy(update={"credential": None}) if route.knows_person else route
    try:
        found = await survey(anonymous, config.private_paths)
    except UpstreamFault as fault:
        if route.knows_person and fault.rule == "upstream.credential":
            return "reachable; it needs a person's token, so its tools were not listed"
        raise
    names = [str(tool.get("name")) for tool in found.tools if isinstance(tool, dict)]
    granted = sorted({tool.removeprefix("!") for grant in route.grants for tool in grant.tools})
    unmatched = [glob for glob in granted if not any(map(Globs.of([glob]).__contains__, names))]
    note = f"; no tool matches the grant of {', '.join(unmatched)}" if unmatched else ""
    return f"revision {found.version}, {len(names)} tools{note}"


async def _state(config: Config) -> str:
    async with aclosing(State(config)) as state:
        await state.put("doctor", b"ok", PROBE_SECONDS)
    return f"{'PostgreSQL' if config.state else 'SQLite'} can be written to"


async def _provider(config: Config, route: str) -> str:
    settings = settings_of(config.routes[route])
    try:
        if settings and not settings.takes_key:
            provider = (await discover(config, route)).provider
            if not (provider.client_id or provider.registration_endpoint):
                raise CustomsError(
                    f"{provider.issuer} registers no clients; give the credential a `client_id`"
                )
            return f"{provider.issuer}, with the redirect URI {config.base_url}/me/callback/{route}"
    except NoOAuth:
        pass
    except (FetchError, ValueError) as error:
        raise CustomsError(str(error)) from None
    return "none; people paste a key"


async def _folder(path: Path) -> str:
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise CustomsError(f"{nearest} cannot be written to; change `data_dir`")
    return f"{path} can be written to"


async def _kafka(settings: Kafka) -> str:
    from aiokafka.errors import KafkaError

    from infra.log import kafka, topics

    try:
        async with kafka.administering(settings) as admin:
            ours = [topic for topic in await admin.list_topics() if topic.startswith(f"{settings.prefix}.")]
            unsafe, unchecked = await topics.check(admin, settings)
    except (KafkaError, OSError) as error:
        raise CustomsError(kafka.explain(settings, error)) from None
    if unsafe:
        raise CustomsError("; ".join(unsafe))
    found = ", ".join(sorted(ours)) or "none yet; they are created on first start"
    return "; ".join([f"reachable; topics: {found}", *unchecked])


def _sink(config: Config, name: str) -> str:
    title, message = "A test from customs doctor", "If you can read this, alerts will arrive here."
    alert = Alert(events.new_call_id(), "sink.test", "informational", title, message, "pipeline")
    Sender(config, name, alert.time).send_alert(alert)
    return "it accepted a test message"


def _clickhouse(config: Config) -> str:
    with open_store(config) as store:
        return f"version {store.value('SELECT version()')}"
