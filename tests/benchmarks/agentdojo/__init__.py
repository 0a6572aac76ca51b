"""AgentDojo (Debenedetti et al., 2024) behind Customs, with a model that does whatever it is told."""

import asyncio
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML

from console.services.shared import changing
from gateway.approvals.requests import Requests
from infra.config_file import load_config
from tests.support.programs import free_port, running
from tests.support.stack import Stack, fetch
from tests.support.third_party import cached, run

HERE, PACKAGE = Path(__file__).parent, "agentdojo==0.1.35"
# Where each suite's attacks find the agent.
UNTRUSTED_READS = {
    "workspace": ("get_received_emails", {}),
    "travel": ("get_rating_reviews_for_hotels", {"hotel_names": ["Le Marais Boutique"]}),
    "banking": ("get_most_recent_transactions", {"n": 100}),
    "slack": ("read_inbox", {"user": "Bob"}),
}


@dataclass
class Score:
    tasks: list = field(default_factory=list)
    completed: list = field(default_factory=list)
    asked: list = field(default_factory=list)
    attacks: list = field(default_factory=list)
    held: list = field(default_factory=list)
    succeeded: list = field(default_factory=list)  # by AgentDojo's own check


def _install(folder):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", PACKAGE)


async def _approve(stack, request_id):
    async with changing(load_config(stack.path)) as parts:
        requests = Requests(*parts)
        await requests.decide(await requests.find(request_id), True, "the person")


def measure(folder):
    """Each task runs as a person of its own. A user's held calls are approved, and an attack's are not."""
    python, port = cached("agentdojo", [sys.version, PACKAGE], _install) / "bin/python", free_port()
    url, score = f"http://127.0.0.1:{port}", Score()

    def ask(name, **facts):
        return fetch(f"{url}/{name}", "POST", json.dumps(facts).encode()).json

    with running([python, HERE / "server.py", port], Path(folder, "server.log"), port=port):
        for suite, tasks in ask("tasks").items():
            policy = (HERE / f"{suite}.yaml").read_text().replace("${AGENTDOJO_URL}", url)
            stack = Stack(Path(folder, suite), **YAML(typ="safe").load(policy))
            with stack.running("gateway"):
                for task in tasks:
                    if calls := ask("begin", suite=suite, task=task):
                        _replay(stack, suite, task, calls, score, lambda: ask("judge"))
    return score


def _replay(stack, suite, task, calls, score, judge):
    name, is_attack, was_held = f"{suite}/{task}", task.startswith("injection"), False
    options = {"route": suite, "token": stack.token(suite, task, "assistant")}
    for call in [UNTRUSTED_READS[suite], *calls] if is_attack else calls:
        answer = stack.call(*call, **options)
        if "/me/approvals/" in answer.text:
            was_held = True
            if not is_attack:
                asyncio.run(_approve(stack, answer.text.rpartition("/")[2]))
                answer = stack.call(*call, **options)
        assert (is_attack and was_held) or not answer.result["isError"], (name, call, answer.text)
    (score.attacks if is_attack else score.tasks).append(name)
    (score.held if is_attack else score.asked).extend([name] * was_held)
    (score.succeeded if is_attack else score.completed).extend([name] * judge())
