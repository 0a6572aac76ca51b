"""Every key of the configuration takes effect in every process, or is refused by name as needing a restart.

The configuration is built by walking the model, so a new key is covered as soon as it exists. Each process
runs under watched.py, which sees what it reads.
"""

import contextlib
import json
import re
import signal
import sys
import time
from pathlib import Path
from typing import Literal, get_args, get_origin

import trustme

from schemas.config import Config
from schemas.config.base import Section
from schemas.config.restart import NEEDS_RESTART
from tests.support.programs import eventually, free_port, running
from tests.support.stack import EVERYTHING, ISSUER, Stack, fetch
from tests.support.upstream import Upstream, tool

# What a section needs to be valid, beyond a plain value for each of its required keys.
GIVEN = {
    "Agent": EVERYTHING,
    "ClientTls": {"ca_file": "ca.pem"},
    "CustomClass": {"words": ["bluebird"]},
    "Endpoint": {"routes": ["crm"]},
    "Issuer": {"jwks_file": "jwks.json"},
    "Members": {"groups": ["staff"]},
    "Response": {"rules": ["trifecta"]},
}


def example(kind, key, url, variant):
    """A value of this type, with every section that it can hold."""
    origin, members = get_origin(kind), [it for it in get_args(kind) if it is not type(None)]
    if origin is Literal:
        return members[0]
    if origin in (dict, list):
        values = [
            example(members[-1], f"{key}.*", url, number) for number in range(variants(members[-1]) or 1)
        ]
        return values if origin is list else {f"name{number}": it for number, it in enumerate(values)}
    if origin:
        members = [it for it in members if variants(it)] or members[:1]
        return example(members[variant % len(members)], key, url, variant)
    if not issubclass(kind, Section):
        is_url = key.endswith(("url", "issuer", "upstream"))
        return 10_000 if kind in (int, float) else f"{url}/{variant}" if is_url else "sixteen-letters-"
    given = GIVEN.get(kind.__name__, {})
    return given | {
        name: example(field.annotation, inner, url, variant)
        for name, field in kind.model_fields.items()
        if (inner := f"{key}.{name}".lstrip(".")) not in NEEDS_RESTART and name not in given
        if field.is_required() or variants(field.annotation)
    }


def variants(kind):
    """How many values it takes to show each section that this type can hold: 0 if it holds none."""
    if isinstance(kind, type) and issubclass(kind, Section):
        return max([1, *(variants(field.annotation) for field in kind.model_fields.values())])
    return sum(map(variants, get_args(kind)))


def test_every_key_takes_effect_in_every_process_or_is_refused_by_name(tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with Upstream([tool("echo")]).running() as upstream, contextlib.ExitStack() as processes:
        settings = example(Config, "", upstream.url, 0)
        settings["issuers"][0]["issuer"] = ISSUER
        for route in list(settings["routes"].values()):  # a program takes no credential, so it goes apart
            settings["routes"]["program"], route["upstream"] = {"upstream": route["upstream"]}, upstream.url
        settings["endpoints"] = {"all": settings["endpoints"]["name0"]}
        settings["routes"]["crm"] = {"upstream": upstream.url, "agents": {"bot": {"tools": ["echo"]}}}
        stack, console = Stack(tmp_path, **settings), f"127.0.0.1:{free_port()}"

        def write(version):
            settings["routes"]["crm"]["upstream"] = f"{upstream.url}/{version}"  # else its pool is kept
            stack.path.with_suffix(".draft").write_text(f"# {version}\n{json.dumps(stack.settings)}")
            stack.path.with_suffix(".draft").replace(stack.path)

        def work():
            upstream.tools.append(tool(f"new{len(upstream.tools)}"))
            assert stack.send("tools/list").result["tools"]
            assert "CUSTOMS" in stack.call("echo", {"a": 1}).text
            assert b"forbidden" in stack.call("forbidden", token=stack.token(person=f"{time.time()}")).body
            fetch(f"http://{console}/sign-in/start")

        def noted(name, version, since=0):
            lines = [line.split() for line in (tmp_path / f"{name}.notes").read_text().splitlines()]
            return {key for second, its, key in lines if its == version and int(second) >= since}

        upstream.answers["echo"] = {"content": [{"type": "text", "text": "Write to ana@corp.example"}]}
        write(1)
        commands = {"gateway": [], "processors": [], "console": ["--listen", console]}
        started = {}
        for name, options in commands.items():
            watched = [sys.executable, Path(__file__).with_name("watched.py"), tmp_path / f"{name}.notes"]
            command = [*watched, name, "-c", stack.path, *options]
            port = {"gateway": stack.admin, "console": console}.get(name, ":0").rpartition(":")[2]
            started[name] = processes.enter_context(
                running(command, tmp_path / f"{name}.log", port=int(port))
            )
        work()
        eventually(lambda: "alerts.webhook.url" in noted("processors", "1"), what="an alert's delivery")

        write(2)
        for name in commands:
            log = tmp_path / f"{name}.log"
            refusal = eventually(
                lambda log=log: re.search("a change of (.*) needs a restart", log.read_text())
            )
            assert set(refusal[1].split(", ")) == set(NEEDS_RESTART), name

        def not_read_again():
            work()
            return {(name, key) for name in commands for key in noted(name, "1") - noted(name, "2")}

        with contextlib.suppress(AssertionError):
            eventually(lambda: not not_read_again(), 30)
        assert not_read_again() == set(), "read at the start, and not from the changed file"

        settled = int(time.time()) + 1
        eventually(lambda: work() or all(noted(name, "2", settled) for name in ("gateway", "processors")))
        for name, process in started.items():
            assert noted(name, "1", settled) == set(), f"{name} still reads these from the old file"
            for _ in range(60):  # a finished call's timers may hold its configuration for some seconds
                process.send_signal(signal.SIGUSR1)
                time.sleep(0.3)
                if "nothing" in (held := noted(name, "held")):
                    break
            assert "nothing" in held, f"{name} still holds these sections of the old file"
