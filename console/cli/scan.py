"""`customs scan`: run the detectors over standard input."""

import codecs
import json
import sys
from collections.abc import Callable, Iterable

import click
import orjson
from click.core import ParameterSource

from console.cli.base import Installation, command
from console.cli.options import keyword
from console.output import print_rows, warn
from console.services.pattern_cache import reuse_patterns
from detectors import Finding, MessageKind, Scanner, TooManyFindings
from schemas.config import Config
from schemas.errors import ConfigError, CustomsError

KINDS: tuple[MessageKind, ...] = ("result", "description", "arguments")

ScanText = Callable[[str, MessageKind], list[Finding]]


@command()
@click.option("--deep", is_flag=True, help="Add the deep tier: names, places and subtler injections.")
@click.option(
    "--jsonl", is_flag=True, help='Read {"text", "kind"?} on each line, and answer each with a line.'
)
@keyword("--kind", among=KINDS, default="result", help="What the text is, unless its line says.")
@click.pass_context
def scan(context: click.Context, here: Installation, deep: bool, jsonl: bool, kind: MessageKind) -> None:
    """Classify standard input, and report every finding whatever a policy would do with it.

    Offsets count code points. No configuration is needed; if there is one, its own classes are found too.

    $ customs scan < export.csv
    $ echo '{"text": "Write to jane@example.com"}' | customs scan --jsonl
    $ customs scan --deep --kind description < description.txt
    """
    named = context.get_parameter_source("here") is not ParameterSource.DEFAULT
    find = _scanner(here.config if named or here.path.exists() else Config(), deep=deep)
    try:
        if jsonl:
            _answer_lines(sys.stdin.buffer, find, kind)
        else:
            _print_table(sys.stdin.buffer.read().decode("utf-8-sig"), find, kind)
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"standard input is not UTF-8 text (byte {error.start}). Save it as UTF-8"
        ) from None
    except TooManyFindings as error:
        raise CustomsError(f"one text holds {error}. Scan it in parts") from None


def _scanner(config: Config, *, deep: bool) -> ScanText:
    reuse_patterns()
    inline = Scanner(config.classes)
    if not deep:
        return inline.scan_text
    from detectors.deep import DeepScanner, beyond

    second = DeepScanner(config.deep)

    def both(text: str, kind: MessageKind) -> list[Finding]:
        found = inline.scan_text(text, kind)
        return sorted(found + beyond(found, second.scan_text(text, kind)), key=lambda finding: finding.start)

    return both


def _row(finding: Finding) -> dict[str, str | int]:
    return {"class": finding.cls, "start": finding.start, "end": finding.end, "rule": finding.rule}


def _print_table(text: str, find: ScanText, kind: MessageKind) -> None:
    rows, line, counted = [], 1, 0
    for finding in find(text, kind):
        line += text.count("\n", counted, finding.start)
        counted = finding.start
        rows.append({"line": line, **_row(finding)})
    if rows:
        print_rows(rows, ["line", "start", "end", "class", "rule"], "table")
    else:
        warn("Nothing found.")


def _answer_lines(lines: Iterable[bytes], find: ScanText, default: MessageKind) -> None:
    for number, line in enumerate(lines, 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            findings = [_row(finding) for finding in find(*_request(line, number, default))]
            sys.stdout.buffer.write(orjson.dumps({"findings": findings}) + b"\n")
            sys.stdout.buffer.flush()


def _request(line: bytes, number: int, default: MessageKind) -> tuple[str, MessageKind]:
    try:
        request = json.loads(line.decode())  # orjson would refuse a lone surrogate, which servers do send
    except UnicodeDecodeError:
        raise ConfigError(f"line {number} is not UTF-8 text. Save the file as UTF-8") from None
    except (ValueError, RecursionError):
        raise ConfigError(
            f'line {number} is not JSON. Each line is an object such as {{"text": "..."}}'
        ) from None
    if not isinstance(request, dict) or not isinstance(request.get("text"), str):
        raise ConfigError(f'line {number} has no "text" string')
    spelled = str(request.get("kind") or default).lower()
    for kind in KINDS:
        if kind == spelled:
            return request["text"], kind
    raise ConfigError(f'line {number}: "kind" must be one of {", ".join(KINDS)}')
