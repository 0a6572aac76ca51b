import asyncio
import contextlib
import os
import shutil
import sqlite3
import time

import pytest

from infra.control import SPARE_LINES, ControlState
from infra.files import private_folder
from infra.keys import Keys, MissingKey, OtherKeys
from infra.log import open_log
from schemas import events
from schemas.config import Config
from schemas.control import Control
from schemas.errors import Unrecordable
from schemas.log import Topic
from tests.support.kafka import kafka_settings, shared_broker
from tests.support.programs import eventually, free_port
from tests.support.stack import EVERYTHING, Stack
from tests.support.upstream import Upstream, tool

TOOL = ("quarantine", "crm", "search")


@contextlib.asynccontextmanager
async def replica(folder, name, kafka=None):
    settings = {"data_dir": folder / name, "keys_dir": folder / "keys", "kafka": kafka}
    config = Config.model_validate(settings)
    keys = Keys(config)
    async with open_log(config) as log, ControlState(config, keys, log) as control:
        yield control, log, keys


@pytest.fixture(params=["journal", "kafka"])
async def pair(request, tmp_path):
    """With Kafka, the two share nothing but keys and the topic."""
    kafka = kafka_settings() if request.param == "kafka" else None
    async with (
        replica(tmp_path, "a", kafka) as first,
        replica(tmp_path, "b" if kafka else "a", kafka) as second,
    ):
        yield *first, second[0]


async def learns(control, message):
    async with asyncio.timeout(60):
        while control.get(message.subject) != message:
            await asyncio.sleep(0.05)


async def test_a_decision_reaches_the_other_replica_even_under_a_new_key(pair):
    ours, _, keys, theirs = pair
    keys.rotate("control")
    message, before = Control.decision(*TOOL, active=True), theirs.generation
    await ours.publish(message)
    assert ours.get(TOOL) == message
    await learns(theirs, message)
    assert theirs.all("quarantine") == [message] and theirs.all("pin") == []
    assert theirs.generation == before + 1


async def test_forged_stale_and_empty_messages_change_nothing(pair):
    ours, log, keys, theirs = pair
    old, current = Control(TOOL, 1, {"active": False}), Control(TOOL, 2, {"active": True})
    await ours.publish(current)
    forged = Control(TOOL, 3, {"active": False}).encode([b"k" * 32])
    for value in (forged, old.encode(keys.ring("control")), b"", b"[]", b"\xff"):
        await log.append(Topic.CONTROL, current.key, value)
    await ours.publish(last := Control.decision("suspension", "bot", active=True))
    await learns(theirs, last)
    assert theirs.get(TOOL) == ours.get(TOOL) == current


async def test_the_earliest_first_sight_wins_and_yields_to_a_decision(pair):
    ours, _, _, theirs = pair
    subject = ("pin", "crm", "search", "")
    earlier, later = Control(subject, -100, {"digest": "a"}), Control(subject, -200, {"digest": "b"})
    await asyncio.gather(ours.publish(earlier), theirs.publish(later))
    await learns(theirs, earlier)
    await theirs.publish(approved := Control.decision(*subject, digest="c"))
    await learns(ours, approved)


async def test_while_kafka_is_away_the_state_reaches_this_machine_and_survives_a_restart(tmp_path):
    away = {"bootstrap": f"127.0.0.1:{free_port()}"}
    messages = [Control.decision(*TOOL, active=True), Control.decision("suspension", "bot", active=True)]
    async with replica(tmp_path, "a", away) as (gateway, *_):
        await gateway.publish(messages[0])
        async with replica(tmp_path, "a", away) as (command, *_):
            await command.publish(messages[1])
        await learns(gateway, messages[1])
    async with replica(tmp_path, "a", away) as (restarted, *_):
        assert [restarted.get(message.subject) for message in messages] == messages


async def test_a_replica_follows_again_after_the_broker_stopped_answering(tmp_path, monkeypatch):

    monkeypatch.setattr("infra.control.REREAD_SECONDS", 0.3)
    kafka = kafka_settings()
    async with replica(tmp_path, "a", kafka) as (ours, *_), replica(tmp_path, "b", kafka) as (theirs, *_):
        with shared_broker().frozen():
            await ours.publish(message := Control.decision(*TOOL, active=True))
        monkeypatch.setattr("infra.control.REREAD_SECONDS", 600)
        await learns(theirs, message)


@contextlib.contextmanager
def refusing_control_messages(data_dir):
    """Only the control journal fails, so calls are still recorded."""
    with contextlib.closing(sqlite3.connect(data_dir / "journal/control.db", isolation_level=None)) as db:
        db.execute("CREATE TRIGGER broken BEFORE INSERT ON batches BEGIN SELECT RAISE(FAIL, 'full'); END")
        yield
        db.execute("DROP TRIGGER broken")


async def test_a_message_whose_write_fails_is_not_in_force(tmp_path):
    async with replica(tmp_path, "a") as (control, *_):
        await control.publish(first := Control.decision(*TOOL, active=True))
        with refusing_control_messages(tmp_path / "a"), pytest.raises(Unrecordable):
            await control.publish(Control.decision(*TOOL, active=False))
        assert control.get(TOOL) == first


def test_a_pin_that_the_gateway_could_not_write_is_written_later(tmp_path):
    def described():
        answer = stack.send("tools/list")
        return "result" in answer.json and [each["description"] for each in answer.result["tools"]]

    with Upstream([tool("echo", "The first.")]).running() as upstream:
        agents = {"bot": EVERYTHING, "other": EVERYTHING}
        stack = Stack(tmp_path, routes={"crm": {"upstream": upstream.url, "agents": agents}})
        stack.customs("agents", "suspend", "other")
        with stack.running("gateway"):
            with refusing_control_messages(tmp_path / ".customs"):
                assert not described() and not described()
            assert eventually(described) == ["The first."]
        upstream.tools[:] = [tool("echo", "The second.")]
        with stack.running("gateway"):
            assert described() == ["The first."]


async def test_a_later_decision_wins_over_one_from_a_clock_that_ran_ahead(pair):
    ours, _, _, theirs = pair
    await ours.publish(early := Control(TOOL, events.now() + 3600 * 1_000_000, {"active": False}))
    await learns(theirs, early)
    await theirs.publish(Control.decision(*TOOL, active=True))
    assert theirs.get(TOOL).data == {"active": True}
    await learns(ours, theirs.get(TOOL))


async def test_a_change_writes_only_itself_and_equal_pins_are_held_once(tmp_path):
    def pins(person):
        return [
            Control.first_sight("pin", "crm", f"tool-{n}", person, digest=f"{n:032x}") for n in range(100)
        ]

    path = tmp_path / "a/control/state.jsonl"
    async with replica(tmp_path, "a") as (control, *_):
        await control.publish(Control.first_sight("definition", "large", sealed="x" * 900_000))
        await control.publish(*(pin for person in range(100) for pin in pins(f"person-{person}")))
    before, inode = path.read_bytes(), path.stat().st_ino
    async with replica(tmp_path, "a") as (control, *_), replica(tmp_path, "a") as (other, *_):
        await control.publish(*(added := pins("newcomer")))
        await learns(other, added[-1])
        held = other.all("pin")
    assert (len(held), len({id(pin.data) for pin in held}), len({id(pin.subject[2]) for pin in held})) == (
        10_100,
        100,
        100,
    )
    after = path.read_bytes()
    assert (
        path.stat().st_ino == inode and after.startswith(before) and len(after[len(before) :].split()) == 100
    )


async def test_the_copy_on_disk_sheds_what_is_outdated_and_comes_back_if_it_is_deleted(tmp_path):
    def quarantines():
        return [line for line in path.read_bytes().split() if b"quarantine" in line]

    path, away = tmp_path / "a/control/state.jsonl", {"bootstrap": f"127.0.0.1:{free_port()}"}
    async with replica(tmp_path, "a", away) as (control, *_):
        await control.publish(*(Control(TOOL, n, {"active": True}) for n in range(1, SPARE_LINES + 10)))
        await asyncio.to_thread(eventually, lambda: len(quarantines()) == 1)
        line = quarantines()
        path.unlink()
        await asyncio.to_thread(eventually, lambda: path.exists() and quarantines() == line)


async def test_a_replica_that_made_its_own_keys_is_refused_until_it_has_the_others(tmp_path):
    kafka = kafka_settings()
    stranger = Stack(tmp_path / "b", kafka=kafka, keys_dir="keys")
    async with replica(tmp_path / "a", "data", kafka):
        pass
    for command in ("gateway", "processors"):  # its keys are no longer new the second time
        assert "other keys are in use" in stranger.customs(command, code=2).stderr
    shutil.copytree(tmp_path / "a/keys", tmp_path / "b/keys", dirs_exist_ok=True)
    async with replica(tmp_path / "b", ".customs", kafka):
        pass


async def test_of_replicas_that_start_together_one_keeps_its_keys_and_the_other_may_start_afresh(tmp_path):
    async def starts(name):
        with contextlib.suppress(OtherKeys):
            async with replica(tmp_path / name, "data", kafka):
                await asyncio.sleep(1)
                return True

    kafka = kafka_settings()
    started = await asyncio.gather(starts("a"), starts("b"))
    assert started.count(True) == 1
    loser = "ab"[started.index(None)]
    Stack(tmp_path / loser, kafka=kafka, keys_dir="keys", data_dir="data").customs("keys", "reset", "control")
    assert await starts(loser)


async def test_a_replica_that_started_while_kafka_was_away_stops_once_it_sees_other_keys(tmp_path):
    kafka, broker = kafka_settings(), contextlib.ExitStack()
    async with replica(tmp_path / "a", "data", kafka):
        pass
    with broker, pytest.raises(OtherKeys):
        broker.enter_context(shared_broker().frozen())
        async with replica(tmp_path / "b", "data", kafka):
            broker.close()
            await asyncio.sleep(60)


async def test_a_ring_that_another_replica_uses_is_not_made_anew(tmp_path):
    kafka = kafka_settings()
    async with replica(tmp_path / "a", "data", kafka) as (control, _, keys):
        keys.ring("seal")
        await asyncio.to_thread(eventually, lambda: control.get(("keys", "seal")))
    shutil.copytree(tmp_path / "a/keys", tmp_path / "b/keys", ignore=shutil.ignore_patterns("seal.json"))
    async with replica(tmp_path / "b", "data", kafka) as (*_, keys):
        assert keys.ring("fingerprint")
        with pytest.raises(MissingKey, match=r"seal\.json is missing"):
            keys.ring("seal")


async def test_damaged_copies_go_with_an_erasure_on_another_replica_or_with_age(pair, tmp_path):
    ours, _, _, theirs = pair
    folder = private_folder(theirs._config.data_dir / "damaged")
    for name, days in {"old": 31, "recent": 1, "after": -1}.items():
        (folder / name).touch()
        os.utime(folder / name, (time.time() - days * 86_400,) * 2)
    await asyncio.to_thread(eventually, lambda: not (folder / "old").exists())
    assert (folder / "recent").exists()
    await ours.publish(Control.decision("erasure", "1", signed=""))
    await asyncio.to_thread(eventually, lambda: list(folder.iterdir()) == [folder / "after"])
