"""The store's tables and views, as numbered files of statements that are each safe to run twice.

A statement ends with a semicolon at the end of a line. `$database` stands for the database's name, which
ClickHouse adds to a table's name by itself, but not to that of a view with parameters.
"""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Migration(NamedTuple):
    number: int
    name: str
    statements: list[str]


@cache
def migrations() -> list[Migration]:
    found = []
    for file in files(__name__).iterdir():
        if file.name.endswith(".sql"):
            text = re.sub(r"(?m)^\s*--.*\n", "", file.read_text(encoding="utf-8"))
            statements = [part.strip() for part in re.split(r"(?m);\s*$", text) if part.strip()]
            found.append(Migration(int(file.name.partition("_")[0]), file.name, statements))
    return sorted(found)


@cache
def derivation(table: str) -> str:
    """The SELECT that fills a derived table, as this program ships it and not as the store now has it."""
    name = f"derive_{table}"
    opening = re.compile(
        f"CREATE MATERIALIZED VIEW IF NOT EXISTS {name} TO {table} AS|ALTER TABLE {name} MODIFY QUERY"
    )
    statements = [statement for migration in migrations() for statement in migration.statements]
    return next(opening.sub("", text, 1) for text in reversed(statements) if opening.match(text))
