"""Writes the reference pages and the JSON Schemas from the code, with the details in notes.toml.

    .venv/bin/python docs/generate.py

tests/infra/deploy/test_reference.py fails while any of them is stale.
"""

import inspect
import json
import re
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import click
from pydantic import TypeAdapter

from console.cli import customs
from infra import metrics
from infra.store import open_store
from schemas import alerts, bundle, chain, control, events
from schemas.config import Config
from schemas.config.restart import NEEDS_RESTART
from schemas.migrations import migrations

Schema = dict[str, Any]

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. Change the code, and run that again. -->"
TEXT = {"type": "string"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def kind_of(schema: Schema) -> str:
    """A JSON Schema's type, in words."""
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(kind_of(each) for each in choices if each.get("type") != "null"))
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return code(*values)
    if schema.get("type") == "array":
        return f"list of {kind_of(schema['items'])}" if "items" in schema else "list"
    if schema.get("type") == "object":
        value = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        return f"map to {kind_of(value)}" if isinstance(value, dict) else "map"
    return {"string": "text", None: "any"}.get(schema.get("type"), schema.get("type", ""))


def configuration() -> Iterator[str]:
    schema = Config.model_json_schema()
    yield "# Configuration"
    yield (
        "Unknown keys are errors. `${NAME}` reads the environment, and `${file:PATH}` a file. "
        "Relative paths start at the configuration's folder. Every running process follows the file. "
        "A change to a key that needs a restart is refused by name in the log, and the rest takes effect."
    )
    for name, section in {"Top level": schema, **schema["$defs"]}.items():
        rows = []
        for key, field in section["properties"].items():
            default = "" if field.get("default") in (None, [], {}) else code(json.dumps(field["default"]))
            default = "required" if key in section.get("required", ()) else default
            inner = [schema["$defs"][each] for each in re.findall(r"\[(\w+)\]", kind_of(field))]
            meaning = next((each["description"] for each in (field, *inner) if "description" in each), "")
            restart = " **Needs a restart.**" if section is schema and key in NEEDS_RESTART else ""
            rows.append((code(key), kind_of(field), default, meaning + restart))
        yield from (f"## {name}", section.get("description", ""))
        yield table(("Key", "Type", "Default", "Meaning"), rows)


def commands(group: click.Group = customs, parent: click.Context | None = None) -> Iterator[str]:
    if parent is None:
        parent = click.Context(group, info_name="customs")
        yield "# Commands"
        yield (
            "Each takes `-c FILE`, which is `customs.yaml` by default, and shows examples under `--help`. "
            "Exit 0 is success, 1 a failed check or a refusal, and 2 bad usage or configuration."
        )
    for name in group.list_commands(parent):
        command = group.get_command(parent, name)
        assert command
        context = click.Context(command, parent, name)
        if isinstance(command, click.Group):
            yield from commands(command, context)
            continue
        arguments = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
        yield f"## {' '.join([context.command_path, *arguments])}"
        yield inspect.cleandoc(command.help or "").partition("\b")[0].strip()
        records = [each.get_help_record(context) for each in command.params if "-c" not in each.opts]
        if options := [(code(record[0]), record[1]) for record in records if record]:
            yield table(("Option", "Meaning"), options)


def remarks(module: Any, definition: str) -> dict[str, str]:
    """The comment that ends each name's line, in one of the module's top-level definitions."""
    block = re.search(rf"(?ms)^(?:class )?{definition}\b.*?(?=^\S)", f"{inspect.getsource(module)}\n.")
    assert block
    return dict(re.findall(r'(?m)^    "?(\w[\w ]*).*?  # (.+)$', block[0]))


def choices(module: Any, definition: str) -> str:
    said = remarks(module, definition)
    names = get_args(getattr(module, definition))
    return table((definition, "Meaning"), [(code(name), said.get(name, "")) for name in names])


def event_fields() -> Iterator[str]:
    yield "# Events"
    yield "An event is a record and a body. [The format](../format.md) says how they are hashed and chained."
    for name, part in TypeAdapter(events.Event).json_schema()["$defs"].items():
        said = remarks(events, name)
        kinds = {key: kind_of(field) for key, field in part["properties"].items()}
        kinds |= {key: "[see below](#kinds-and-outcomes)" for key in ("kind", "outcome") if key in kinds}
        rows = [(code(key), kind, said.get(key, "")) for key, kind in kinds.items()]
        yield from (f"## {name}", part["description"], table(("Field", "Type", "Holds"), rows))
    yield from ("## Kinds and outcomes", choices(events, "EventKind"), choices(events, "Outcome"))
    yield "## Control messages"
    yield "A message's `subject` is its matter, followed by what it applies to."
    yield choices(control, "SubjectKind")
    yield from ("## Damage", "What `customs audit verify` may find.", choices(bundle, "DamageKind"))


def alert_rules() -> Iterator[str]:
    yield from ("# Alerts", "## Security rules", "An exact name wins over its family's.")
    rules = [(code(rule), *meaning) for rule, meaning in alerts.RULES.items()]
    yield table(("Rule", "Severity", "Raised when"), [*rules, ("any other", *alerts.describe(""))])
    yield "## Format"
    yield (
        "An alert is a Detection Finding (class 2004) of [OCSF](https://schema.ocsf.io) 1.3, and its Kafka "
        "key is its id. The tests check alerts against OCSF's JSON Schema, and [ours](../schemas/alert.json)."
    )
    attributes = {
        "finding_info.uid": "the id",
        "finding_info.analytic.name": "the rule",
        "finding_info.title": "what the rule means",
        "message": "what happened",
        "severity_id": "1 (informational) to 5 (critical); `severity` has the word",
        "activity_id": "1 for a group's first message, 2 for a higher count",
        "count": "the size of the group",
        "finding_info.first_seen_time": "its start, in milliseconds since the epoch; also `last_seen_time`",
        "unmapped": f"{code(*alerts.Particulars.__annotations__)} (the first {alerts.MAX_CALL_IDS})",
    }
    yield table(("Attribute", "Holds"), [(code(name), holds) for name, holds in attributes.items()])


def views() -> Iterator[str]:
    scripts = [files("schemas.migrations") / migration.name for migration in migrations()]
    sql = "\n".join(script.read_text(encoding="utf-8") for script in scripts)
    pattern = r"(?ms)((?:^--[^\n]*\n)*)^CREATE (?:OR REPLACE VIEW|TABLE IF NOT EXISTS) (\w+)(.*?);$"
    definitions = {name: (comment, text) for comment, name, text in re.findall(pattern, sql)}
    yield "# Views and tables"
    yield "Read the views. A table may hold a row more than once until it is merged, so read it with `FINAL`."
    with tempfile.TemporaryDirectory() as folder, open_store(Config(data_dir=Path(folder))) as store:
        listed = "SELECT name, engine = 'View' AS view FROM system.tables WHERE database = currentDatabase()"
        for row in list(store.stream(f"{listed} ORDER BY view DESC, name")):
            if (name := row["name"]) not in definitions:
                continue
            comment, text = definitions[name]
            parameters = dict(re.findall(r"\{(\w+):([^}]+)\}", text))
            call = f"({', '.join(f'{each} = ...' for each in parameters)})" if parameters else ""
            yield f"## {name}{call}{'' if row['view'] else ' (table)'}"
            yield re.sub(r"(?m)^-- ?", "", comment).strip()
            source = name + call.replace("...", "'1800000000'")  # is text, a number and a time
            store.command(f"CREATE OR REPLACE VIEW described AS SELECT * FROM {source}")
            columns = store.stream("SELECT name, type FROM system.columns WHERE table = 'described'")
            yield table(("Column", "Type"), [(code(each["name"]), plain(each["type"])) for each in columns])


def plain(column_type: str) -> str:
    """Without what only says how it is stored."""
    while wrapped := re.fullmatch(r"(?:LowCardinality\(|SimpleAggregateFunction\(\w+, )(.*)\)", column_type):
        column_type = wrapped[1]
    return column_type


def catalogue() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "`/metrics` covers every process that shares the data directory. "
        "[Sample alerting rules](../../infra/deploy/prometheus-rules.yaml) use these names."
    )
    rows = [(code(each.name), each.kind, code(*each.labels), each.meaning) for each in metrics.CATALOGUE]
    yield table(("Metric", "Type", "Labels", "Meaning"), rows)


def versioned(model: type, version: int, *, without: str = "", **more: Schema) -> Schema:
    """A dataclass's schema, with the fields that its encoder adds."""
    fields = {"v": {"const": version}, **TypeAdapter(model).json_schema()["properties"], **more}
    fields.pop(without, None)
    return {"type": "object", "properties": fields, "required": list(fields)}


def json_schemas() -> dict[str, Schema]:
    claims = versioned(chain.Checkpoint, chain.VERSION, without="signed", type={"const": "checkpoint"})
    statement = TEXT | {"contentMediaType": "application/json", "contentSchema": claims}
    envelope = {"statement": statement, "key": TEXT, "signature": TEXT | {"contentEncoding": "base64"}}
    return {
        "configuration": Config.model_json_schema(),
        "event": TypeAdapter(events.Event).json_schema(),
        "control": versioned(control.Control, control.VERSION, mac=TEXT),
        "checkpoint": {"type": "object", "properties": envelope, "required": list(envelope)},
        "alert": TypeAdapter(alerts.DetectionFinding).json_schema(),
    }


def with_notes(blocks: Iterable[str], notes: dict[str, str]) -> Iterator[str]:
    """A page's blocks, with each note at the end of the section whose heading it names."""
    waiting = ""
    for block in blocks:
        if heading := re.match(r"## (\w+(?: [a-z]+\b)*)", block):
            yield waiting
            waiting = notes.pop(heading[1], "").strip()
        yield block
    yield waiting
    assert not notes, f"notes.toml names headings that do not exist: {', '.join(notes)}"


def generated() -> dict[Path, str]:
    """Each file's text."""
    pages = {"configuration": configuration, "commands": commands, "events": event_fields, "views": views}
    notes, texts = tomllib.loads((DOCS / "notes.toml").read_text(encoding="utf-8")), {}
    for name, page in (pages | {"metrics": catalogue, "alerts": alert_rules}).items():
        blocks = with_notes(page(), notes.get(name, {}))
        texts[DOCS / f"reference/{name}.md"] = "\n\n".join(filter(None, [*blocks, NOTICE]))
    for name, schema in json_schemas().items():
        heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"Customs {name}"}
        texts[DOCS / f"schemas/{name}.json"] = json.dumps(heading | schema | heading, indent=2)
    return {path: f"{text}\n" for path, text in texts.items()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
