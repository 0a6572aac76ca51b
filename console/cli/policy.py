import json
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from console.cli.base import Installation, group
from console.cli.options import FILE, Parsed, entitlement_options, format_option, since_option
from console.output import Row, print_rows, printable, warn
from console.parsing import validated
from console.services.pattern_cache import reuse_patterns
from console.services.policy.trial import Cases, Question, Step, Trial, strongest
from infra.config_file import line_of, load, load_policy
from schemas.errors import ConfigError, CustomsError

CALL_FACTS = ("time", "call_id", "person", "agent", "route", "target")


@group()
def policy() -> None:
    """Try a policy with the gateway's own decision code, before it meets live traffic."""
    reuse_patterns()


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None


JSON = Parsed("text", _json)


def _describe(step: Step, path: Path) -> str:
    where = f"{path}:{line_of(path, step.key)}: {step.key}" if step.key else "a default"
    return printable(f"{step.decision:7} {step.reason} [{where}]")


@policy.command()
@click.option("--route", help="Needed if there are several.")
@click.option("--agent", help="Needed if the route names several.")
@click.option("--person", default="someone", help="The token's subject.")
@click.option("--issuer", help="The token's issuer. By default, the first that is configured.")
@click.option("--unattended", is_flag=True, help="The token has no person.")
@entitlement_options
@click.option("--claims", default="{}", type=JSON, help="Further claims of the token, as JSON.")
@click.option("--tool", help="The tool to call.")
@click.option("--resource", help="Or the resource to read.")
@click.option("--prompt", help="Or the prompt to get.")
@click.option("--arguments", default="{}", type=JSON, help="As JSON.")
@click.option("--result", help="Text that the server might return.")
@click.option("--marked", is_flag=True, help="The agent has read untrusted content.")
def explain(here: Installation, **question: Any) -> None:
    """Say what would happen to a call, and which line decides. Exits 1 if it would be blocked or held.

    $ customs policy explain --agent support-bot --tool get_customer --arguments '{"id": 7}'
    """
    asked = validated(Question, question)
    steps = Trial(load_policy(here.path)).run(asked)
    for step in steps:
        click.echo(_describe(step, here.path))
    click.echo(f"decision: {strongest(steps).decision}")
    raise SystemExit(int(strongest(steps).decision == "block"))


@policy.command()
@click.argument("cases_file", type=FILE)
def test(here: Installation, cases_file: Path) -> None:
    """Run a file of calls and the decisions that you expect. Exits 1 if any differs.

    The file holds a list such as `cases: [{tool: delete_customer, expect: block}]`.

    $ customs policy test cases.yaml
    """

    def place(index: int) -> str:
        return f"{cases_file}:{line_of(cases_file, f'cases.{index}')}"

    trial, cases, failed = Trial(load_policy(here.path)), load(cases_file, Cases).cases, 0
    for index, case in enumerate(cases):
        try:
            step = strongest(trial.run(case))
        except ConfigError as error:
            raise ConfigError(f"{place(index)}: {error}") from None
        name = printable(case.name or str(case.tool or case.resource or case.prompt))
        if step.decision == case.expect and case.rule in (None, step.rule):
            click.echo(f"ok    {name}")
        else:
            failed += 1
            expected = printable(f"{case.expect} {case.rule or ''}".strip())
            click.echo(f"FAIL  {name} ({place(index)}): expected {expected}, got {step.rule}")
            click.echo(f"      {_describe(step, here.path)}")
    if failed:
        raise CustomsError(f"{failed} of {len(cases)} cases failed")


@policy.command()
@click.argument("candidate", type=FILE)
@since_option
@format_option
def replay(here: Installation, candidate: Path, since: datetime | None, output_format: str) -> None:
    """List the recorded calls whose decision would change under the configuration CANDIDATE.

    `was` is the recorded decision, and `unsure` says where the masked record cannot settle the new one.

    $ customs policy replay candidate.yaml --since 7d --format jsonl
    """
    from console.services.policy.history import recorded_calls
    from console.services.policy.replay import Replay

    judge, counts = Replay(here.config, load_policy(candidate)).judge, Counter[str]()

    def changes() -> Iterator[Row]:
        with here.store() as store:
            for call in recorded_calls(store, since):
                verdict, row = judge(call), call.row
                counts.update(all=1, unsure=bool(verdict.unsure), changed=verdict.decision != row["decision"])
                if verdict.decision != row["decision"]:
                    facts = {name: row[name] for name in (*CALL_FACTS, "method")}
                    new = {"decision": verdict.decision, "reason": verdict.reason}
                    yield {**facts, "was": row["decision"], **new, "unsure": "; ".join(verdict.unsure)}

    print_rows(changes(), (*CALL_FACTS, "was", "decision", "reason", "unsure"), output_format)
    warn("{changed} of {all} calls would change; {unsure} are unsure".format_map(counts))


@policy.command()
@since_option
def suggest(here: Installation, since: datetime | None) -> None:
    """Draft the narrowest grants that cover what was really used, to replace each route's `agents`.

    $ customs policy suggest --since 30d
    """
    from console.services.policy import suggest as drafting

    with here.store() as store:
        used = store.stream(drafting.USED, {"since": since or datetime.fromtimestamp(0, UTC)})
        click.echo(drafting.suggest(here.config, used), nl=False)
