"""Collects harmless results from third-party MCP servers, and prints every finding in them for reading.

python -m tests.benchmarks.detection.real_results [GIT_REPOSITORY]
"""

import asyncio
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

from mcp import Client, StdioServerParameters

from detectors import Scanner
from tests.support.third_party import python_bin

COLUMNS = """
    i AS id, uuid() AS request_id, md5(i::TEXT) AS etag, sha256(i::TEXT) AS digest, hash(i) AS big_id,
    1755302400 + i * 977 AS created, 1755302400000 + i * 9773 AS created_ms, random() AS score,
    round(random() * 1e6, 2) AS amount, (random() * 1e10)::BIGINT AS bytes, 'SKU-' || (i * 7919) AS sku,
    TIMESTAMPTZ '2026-01-01' + INTERVAL (i * 977) SECOND AS seen, 'report ' || i || '.pdf' AS name,
    concat_ws('.', i % 9, i % 31, i % 7, i % 400) AS version, random() * 180 - 90 AS latitude
"""
CATALOGUES = ("duckdb_functions", "duckdb_settings", "duckdb_keywords", "duckdb_types", "pg_timezone_names")


def library_repository(folder):
    """A commit for each of 80 modules of the standard library. Our own history is full of test data."""
    git = ["git", "-C", folder, "-c", "user.name=Builder", "-c", "user.email=builder@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    library = Path(sysconfig.get_path("stdlib"))
    for file in [each for each in sorted(library.glob("*/*.py")) if "test" not in each.parts][::5][:80]:
        shutil.copy(file, Path(folder, f"{file.parent.name}_{file.name}"))
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", f"Add {file.name}"], check=True)
    return folder


def git_calls(repository):
    commits = subprocess.check_output(["git", "-C", repository, "rev-list", "-80", "HEAD"], text=True).split()
    yield from (("git_log", {"repo_path": repository, "max_count": count}) for count in (1, 10, 100))
    yield from (("git_show", {"repo_path": repository, "revision": commit}) for commit in commits)


def query_calls():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::2]
    queries = [
        *(f"SELECT {COLUMNS} FROM range({n * 40}, {n * 40 + 40}) t(i)" for n in range(60)),
        *(f"SELECT * FROM {name}() LIMIT 50 OFFSET {n * 50}" for name in CATALOGUES for n in range(12)),
        *(f"SELECT content[:20000] FROM read_text('{file}')" for file in files),
    ]
    return (("execute_query", {"sql": query}) for query in queries)


def spreadsheet_calls(folder):
    path = str(Path(folder, "book.xlsx"))
    yield "create_workbook", {"path": path, "sheets": ["Data"]}
    for n in range(30):
        rows = [
            [f"Item {i}", i * 7919 * n, i / 7, f"2026-{1 + i % 12:02}-15", f"INV-2026-{i * n:04}"]
            for i in range(30)
        ]
        header = ["Name", "Units", "Share", "Due", "Invoice"]
        yield "write_range", {"path": path, "sheet": "Data", "at": "A1", "rows": [header, *rows]}
        yield "read_range", {"path": path, "sheet": "Data"}


async def read(scanner, command, calls, counts):
    server = StdioServerParameters(
        command=str(python_bin() / command[0]),
        args=command[1:],
        env={"FASTMCP_CHECK_FOR_UPDATES": "off", **os.environ},
    )
    async with Client(server) as client:
        messages = [("description", tool) for tool in (await client.list_tools()).tools]
        messages += [("result", await client.call_tool(*call)) for call in calls]
    for kind, message in messages:
        raw = message.model_dump_json(by_alias=True, exclude_none=True).encode()
        found = scanner.scan_json(raw, kind)
        counts[command[0], "error" if getattr(message, "is_error", False) else kind] += 1
        counts[command[0], "with findings"] += bool(found)
        for each in {each.value: each for each in found}.values():
            print(
                command[0], each.rule, repr(raw[max(0, each.start - 30) : each.start]), repr(each.value[:120])
            )


async def main(repository):
    scanner, counts = Scanner(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        await read(scanner, ["mcp-server-git"], git_calls(repository or library_repository(folder)), counts)
    await read(
        scanner, ["mcp-server-motherduck", "--db-path", ":memory:", "--read-write"], query_calls(), counts
    )
    with tempfile.TemporaryDirectory() as folder:
        await read(
            scanner, ["excel-mcp-server", "stdio", "--allow-dir", folder], spreadsheet_calls(folder), counts
        )
    print(*sorted(counts.items()), sep="\n")


if __name__ == "__main__":
    asyncio.run(main(str(Path(sys.argv[1]).resolve()) if sys.argv[1:] else None))
