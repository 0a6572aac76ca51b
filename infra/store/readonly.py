"""Runs a query that a person typed, if its syntax tree holds nothing but what is listed here.

ClickHouse's `readonly` setting is no sandbox: under it, `file()` still reads a key and `INTO OUTFILE` still
overwrites a file.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Final

from infra.store.base import QueryFailed, Row, Store
from schemas.errors import CustomsError

MAX_QUERY_CHARACTERS: Final = 100_000

_NODES: Final = re.compile(
    """SelectWithUnionQuery|SelectIntersectExceptQuery|SelectQuery|Subquery|WithElement|ExpressionList
    |TablesInSelectQuery|TablesInSelectQueryElement|TableExpression|TableIdentifier|TableJoin|ArrayJoin
    |Function|Identifier|Literal|Asterisk|QualifiedAsterisk|ColumnsTransformerList|ColumnsExceptTransformer
    |OrderByElement|WindowDefinition""",
    re.VERBOSE,
)
_IN: Final = re.compile(r"in|(?:not|global|globalNot)In")
_FUNCTIONS: Final = re.compile(
    rf"""{_IN.pattern}|and|or|not|xor|if|multiIf|caseWithExpression|lambda|exists|CAST|_CAST|accurateCast\w*
    |equals|notEquals|less|greater|(?:less|greater)OrEquals|is(?:Not)?(?:Null|DistinctFrom)|ifNull|nullIf
    |coalesce|assumeNotNull|transform|least|greatest|plus|minus|multiply|divide|modulo|intDiv|negate|abs|sign
    |round\w*|floor|ceil|trunc|sqrt|pow|power|exp|log|log2|log10|bit[A-Z]\w*|bar|formatReadable\w+
    |to[A-Z]\w*|from(?:Unix|Days)\w+|parseDateTime\w*|formatDateTime|now|now64|today|yesterday|age
    |year|quarter|month|week|day|hour|minute|second|version
    |date_?(?:diff|add|sub|trunc|name)|(?:add|subtract)(?:Seconds|Minutes|Hours|Days|Weeks|Months|Years)
    |(?:not)?i?like|match|extract\w*|replace\w*|position\w*|multiSearch\w+|startsWith|endsWith|splitBy\w+
    |concat\w*|substr\w*|(?:left|right|lower|upper|length|reverse)(?:UTF8)?|(?:left|right)Pad|trim\w*|repeat
    |empty|notEmpty|format|hex|unhex|SHA256|cityHash64|(?:simple)?JSON(?:Extract\w*|Has|Length|Type)|JSON_VALUE
    |domain|protocol|path|array\w*|has|hasAny|hasAll|indexOf|range|tuple\w*|map\w*|grouping
    |(?:count|sum|min|max|avg|any|anyLast|argMin|argMax|uniq|uniqExact|uniqCombined|median\w*|quantiles?\w*
        |group(?:Uniq)?Array|groupConcat|topK|stddev(?:Pop|Samp)|var(?:Pop|Samp)|corr|histogram
        )(?:Distinct|Array|Map|OrNull|If)*
    |row_number|rank|dense_rank|percent_rank|ntile|(?:lag|lead)(?:InFrame)?|(?:first|last|nth)_value""",
    re.VERBOSE | re.IGNORECASE,
)
_QUOTED_TEXT: Final = re.compile(r"'(?:[^'\\]|\\.)*'|(`(?:[^`\\]|\\.)*`)")
_LINE: Final = re.compile(r"( *)(\w+) ?(.*?)(?: \(alias .*?\))?(?: \(children \d+\))?")


class QueryRefused(CustomsError):
    pass


@dataclass
class _Node:
    kind: str
    name: str
    children: list["_Node"] = field(default_factory=list)


def run(store: Store, query: str) -> Generator[Row, None, None]:
    if len(query) > MAX_QUERY_CHARACTERS:
        raise QueryRefused(f"the query is longer than {MAX_QUERY_CHARACTERS} characters")
    # As a parameter the text cannot run. What comes back is one statement, with no comments.
    canonical = store.value("SELECT formatQuerySingleLine({query:String})", {"query": query})
    if any("\\" in name for name in _QUOTED_TEXT.findall(canonical)):
        raise QueryRefused("a name may not hold control characters or backslashes")
    wrapped = f"SELECT * FROM ({canonical})"
    try:
        lines = [row["explain"] for row in store.stream(f"SELECT explain FROM (EXPLAIN AST {wrapped})")]
    except QueryFailed:
        raise QueryRefused("only one SELECT is allowed, without FORMAT or INTO OUTFILE") from None
    catalogue = "SELECT name FROM system.{} WHERE {}"
    tables = {row["name"] for row in store.stream(catalogue.format("tables", "database = currentDatabase()"))}
    functions = {row["name"].lower() for row in store.stream(catalogue.format("functions", "1"))}
    for node in _parse(lines):
        _check(node, tables, functions)
    return store.stream(wrapped, limited=True)


def _parse(lines: list[str]) -> list[_Node]:
    """Every node, parents first. The depth of a line is its indentation."""
    nodes: list[_Node] = []
    ancestors: list[_Node] = []
    for line in lines:
        if not (parts := _LINE.fullmatch(line)):
            raise QueryRefused("the query's syntax tree cannot be read")
        node = _Node(parts[2], parts[3])
        del ancestors[len(parts[1]) :]
        if ancestors:
            ancestors[-1].children.append(node)
        ancestors.append(node)
        nodes.append(node)
    return nodes


def _check(node: _Node, tables: set[str], functions: set[str]) -> None:
    if not _NODES.fullmatch(node.kind):
        what = {"Set": "SETTINGS", "WindowListElement": "a named WINDOW"}.get(node.kind, node.kind)
        raise QueryRefused(f"{what} is not allowed in a query")
    if node.kind == "TableExpression" and any(
        child.kind == "Function" and child.name not in tables for child in node.children
    ):
        raise QueryRefused("table functions are not allowed; select from a view, such as `calls`")
    if node.kind == "TableIdentifier" or (node.kind == "Function" and node.name in tables):
        _check_table(node.name)
    # A view with parameters is written like a function.
    if node.kind == "Function" and (node.name not in tables or node.name.lower() in functions):
        _check_function(node.name)
        arguments = node.children[0].children if node.children else []
        # `x IN name` reads a table, and `arrayMap(name, ...)` calls a function.
        if _IN.fullmatch(node.name) and arguments and arguments[-1].kind == "Identifier":
            _check_table(arguments[-1].name)
            # Even a view's name may be an alias for another table.
            raise QueryRefused("write IN (SELECT ...), IN (a, b) or has(array, value)")
        higher_order = node.name.lower().startswith(("array", "map")) and node.name not in ("array", "map")
        first = arguments[0] if higher_order and len(arguments) > 1 else None
        if first and first.kind == "Identifier" and first.name.lower() in functions:
            _check_function(first.name)


def _check_table(name: str) -> None:
    if name == "bodies":
        raise QueryRefused("`bodies` holds payloads, which queries may not read")
    if not re.fullmatch(r"\w+|system\.one", name):  # which is what a SELECT without FROM reads
        raise QueryRefused(f"{name} is not one of Customs's views; name them without a database")


def _check_function(name: str) -> None:
    if not _FUNCTIONS.fullmatch(name):
        raise QueryRefused(f"the function {name} is not among those that queries may call")
