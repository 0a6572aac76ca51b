"""Times the console's pages in Chromium, and the commands, on a store that tests.benchmarks.history filled.

    python -m tests.benchmarks.console FOLDER

`customs up` serves the store. Each round asks about another person, call, value and alert, and the first
round counts too. A page has loaded when its charts are drawn.
"""

import shutil
import statistics
import sys
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from console.services import lineage, queries
from console.web.sessions import Sessions
from infra.config_file import load_config
from infra.store import open_store
from tests.support.stack import Stack

ROUNDS = 7


def questions(store, page, stack, number):
    def visit(path):
        def load():
            assert page.goto(stack.admin + path).ok, path

        return load

    def follow():
        with page.expect_navigation():
            page.evaluate(
                "value => { const box = document.querySelector('[name=value]');"
                " box.value = value; box.form.submit() }",
                f"subject-{number}@example.com",
            )
        assert page.locator(".flow").count()

    def run(*arguments):
        return lambda: stack.customs(*arguments)

    newest = store.value("SELECT max(time) FROM calls")
    [call] = queries.page(store, queries.Filter(until=newest - timedelta(days=3 * number + 1)), 1)
    alert, person = store.value(f"SELECT id FROM alerts LIMIT {1000 * number}, 1"), call["person"]
    other = f"person-{number}"
    return {
        "overview, 24 hours (the default)": visit("/"),
        "overview, 7 days": visit("/?since=7d"),
        "overview, 30 days: every call": visit("/?since=30d"),
        "calls": visit("/calls"),
        "calls, 30 days, blocked, one agent": visit(f"/calls?since=30d&decision=block&agent=agent-{number}"),
        "calls, 30 days, one class": visit("/calls?since=30d&cls=secret&direction=results"),
        "calls of one person": visit(f"/calls?person={person}"),
        "calls of one trace": visit(f"/calls?trace_id={call['trace_id']}"),
        "calls, a class that none has": visit(f"/calls?since=30d&cls=none-{number}"),
        "one call": visit(f"/calls/{call['call_id']}"),
        "alerts": visit("/alerts"),
        "one alert": visit(f"/alerts/{alert}"),
        "alerts of one person": visit(f"/alerts?person={person.upper()}"),
        "access": visit("/access"),
        "people, as you type": visit(f"/people.json?part=son-{number}1"),
        "tools": visit("/tools"),
        "lineage": visit("/lineage"),
        "lineage of one person": visit(f"/lineage?person={person}"),
        "lineage of one value": follow,
        "the query for one person's lineage": lambda: list(
            lineage.timeline(store, queries.Filter(person=f"person-{100 + number}"))
        ),
        "`audit lineage --person`": run("audit", "lineage", "--person", other),
        "`audit lineage --value`": run("audit", "lineage", "--value", f"subject-{100 + number}@example.com"),
        "`audit calls`": run("audit", "calls"),
        "`audit calls --person`": run("audit", "calls", "--person", other),
    }


def main(folder):
    stack, walls, cpus = Stack(folder), defaultdict(list), defaultdict(list)
    config = load_config(stack.path)
    with stack.running() as up, open_store(config) as store, sync_playwright() as playwright:
        while not (config.data_dir / "store" / "socket").exists():
            time.sleep(0.1)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(Sessions(config).new_link())
        processes = [psutil.Process(up.pid), *psutil.Process(up.pid).children()]

        def cpu():
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        print(f"{queries.count(store, queries.Filter()):,} calls")
        for number in range(ROUNDS):
            for name, ask in questions(store, page, stack, number).items():
                began, used = time.perf_counter(), cpu()
                ask()
                walls[name].append(time.perf_counter() - began)
                cpus[name].append(cpu() - used)
    print("| | Median, s | Range | The stack's CPU, s |\n|---|---|---|---|")
    for name, times in walls.items():
        spread = f"{statistics.median(times):.2f} | {min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {spread} | {statistics.median(cpus[name]):.2f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
