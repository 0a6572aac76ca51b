"""One contract for both logs, then what is particular to each."""

import asyncio
import contextlib
import resource
import sqlite3
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infra.log import commit, open_log
from infra.log.journal import Journal, process_journals
from schemas.config import Config
from schemas.errors import CustomsError, Unrecordable
from schemas.log import Topic
from tests.support.kafka import fetch_messages, kafka_settings, shared_broker
from tests.support.programs import free_port


def configured(folder, kafka=None):
    return Config.model_validate({"data_dir": folder, "kafka": kafka})


@pytest.fixture(params=["journal", "kafka"])
def config(request, tmp_path):
    return configured(tmp_path, kafka_settings() if request.param == "kafka" else None)


async def entries(log, topic=Topic.EVENTS):
    return [entry async for batch in log.read(topic) for entry in batch]


async def until(check):
    async with asyncio.timeout(90):
        while not await check():
            await asyncio.sleep(0.1)


async def holds(log, count, topic=Topic.EVENTS):
    """The topic's values, once there are so many different ones. A spool may still be draining."""
    values = []

    async def enough():
        with contextlib.suppress(CustomsError):
            values[:] = dict.fromkeys(entry.value for entry in await entries(log, topic))
        return len(values) >= count

    await until(enough)
    return values


async def test_topics_are_apart_and_outlast_the_process(config):
    async with open_log(config) as log:
        assert log.problem is None
        assert await entries(log, Topic.CHECKPOINTS) == []
        for topic in Topic:
            await log.append(topic, "key", topic.encode())
    async with open_log(config) as log:
        for topic in Topic:
            assert await holds(log, 1, topic) == [topic.encode()]


async def test_equal_keys_stay_in_order_and_offsets_have_no_holes(config):
    async def caller(log, key):
        for number in range(50):
            await log.append(Topic.EVENTS, key, f"{key} {number}".encode())

    keys = ["ada", "", "zoë\ud800", "line\nfeed"]
    async with open_log(config) as log:
        await asyncio.gather(*(caller(log, ascii(key) if "\ud800" in key else key) for key in keys))
        await log.append(Topic.EVENTS, keys[2], b"last 0")
        values, found = await holds(log, 201), await entries(log)
    for key in ("ada", "", "line\nfeed"):
        numbers = [int(value.split()[-1]) for value in values if value.startswith(f"{key} ".encode())]
        assert numbers == list(range(50))
    for source in {entry.source for entry in found}:
        offsets = [entry.offset for entry in found if entry.source == source]
        assert offsets == list(range(len(offsets)))


async def test_a_write_goes_ahead_whether_or_not_anyone_waits(config):
    async with open_log(config) as log:
        log.append(Topic.EVENTS, "k", b"ignored")
        asyncio.ensure_future(log.append(Topic.EVENTS, "k", b"cancelled")).cancel()
        await log.append(Topic.EVENTS, "k", b"awaited")
        log.append(Topic.EVENTS, "k", b"at the door")
    with pytest.raises(Unrecordable, match="closed"):
        await log.append(Topic.EVENTS, "k", b"too late")
    async with open_log(config) as log:
        assert await holds(log, 4) == [b"ignored", b"cancelled", b"awaited", b"at the door"]


async def test_the_largest_values_fit_and_a_larger_one_harms_no_other(config):
    large = [bytes([number]) * (commit.MAX_VALUE_BYTES - 1) for number in range(3)]
    async with open_log(config) as log:
        writes = [log.append(Topic.EVENTS, "k", value) for value in (b"x" * 1_000_001, *large, b"small")]
        refused, *rest = await asyncio.gather(*writes, return_exceptions=True)
        assert isinstance(refused, Unrecordable) and rest == [None] * 4
        assert await holds(log, 4) == [*large, b"small"]


async def test_a_follower_sees_what_another_process_appends(config):
    async with open_log(config) as first, open_log(config) as second:
        await first.append(Topic.CONTROL, "k", b"before")
        async with contextlib.aclosing(second.read(Topic.CONTROL, follow=True)) as batches:
            assert [entry.value for entry in await anext(batches)] == [b"before"]
            await first.append(Topic.CONTROL, "k", b"after")
            assert (await anext(batches))[-1].value == b"after"


async def test_the_queue_is_bounded(config, monkeypatch):
    monkeypatch.setattr(commit, "MAX_QUEUED_BYTES", 10_000)
    async with open_log(config) as log:
        writes = [log.append(Topic.EVENTS, "k", b"x" * 1000) for _ in range(30)]
        assert "waiting to be written" in log.problem
        results = await asyncio.gather(*writes, return_exceptions=True)
        assert results[:10] == [None] * 10 and all(isinstance(each, Unrecordable) for each in results[10:])
        assert log.problem is None


async def test_each_process_has_a_journal_and_a_free_one_is_used_again(tmp_path):
    config = configured(tmp_path)
    for _ in range(3):
        async with open_log(config) as first, open_log(config) as second:
            await asyncio.gather(first.append(Topic.EVENTS, "", b"a"), second.append(Topic.EVENTS, "", b"b"))
    assert len(process_journals(tmp_path / "journal")) == 2
    async with open_log(config) as log:
        assert sorted(entry.offset for entry in await entries(log)) == [0, 0, 1, 1, 2, 2]


@contextlib.contextmanager
def files_cannot_grow():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("kafka_is_down", [False, True])
async def test_the_log_says_when_the_disk_fails_and_recovers_by_itself(tmp_path, kafka_is_down):
    config = configured(tmp_path, {"bootstrap": f"127.0.0.1:{free_port()}"} if kafka_is_down else None)
    async with open_log(config) as log:
        with files_cannot_grow():
            with pytest.raises(Unrecordable, match="cannot be written"):
                await log.append(Topic.EVENTS, "k", b"x" * 250_000)
            await asyncio.sleep(2 * commit.PROBE_SECONDS)
            assert "cannot be written" in log.problem

        async def recovered():
            return log.problem is None

        await until(recovered)
        await log.append(Topic.EVENTS, "k", b"after")
    (path,) = tmp_path.glob("*/events-*.db")
    with contextlib.closing(Journal(path)) as journal:
        assert journal.span() == range(1)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.binary(max_size=40), min_size=1, max_size=4), max_size=6), st.integers(0, 25))
def test_trimming_keeps_everything_from_the_offset_and_offsets_go_on(tmp_path_factory, batches, offset):
    with contextlib.closing(Journal(tmp_path_factory.mktemp("journal") / "one.db")) as journal:
        for batch in batches:
            journal.append(batch)
        while journal.trim(offset):
            pass
        journal.append([b"next"])
        written = list(enumerate([*(value for batch in batches for value in batch), b"next"]))
        kept = [(entry.offset, entry.value) for entry in journal.read(0)]
        assert kept == written[journal.span().start :]
        assert offset - 4 < journal.span().start <= offset or len(kept) == 1
        assert [(entry.offset, entry.value) for entry in journal.read(offset)] == written[offset:]


def test_what_is_trimmed_leaves_the_disk(tmp_path):
    with contextlib.closing(Journal(tmp_path / "one.db")) as journal:
        journal.append([b"erase-me " * 20_000])
        journal.append([b"erase-me"])
        assert journal.trim(2) and journal.scrub()
        assert not any(b"erase-me" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_newer_journal_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "one.db")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(CustomsError, match="format 2"):
        Journal(tmp_path / "one.db")


def test_the_journal_does_not_load_kafka(tmp_path):
    script = f"""
import asyncio, sys
import infra.control, infra.metrics
from infra.log import open_log
from schemas.config import Config
async def main():
    async with open_log(Config(data_dir={str(tmp_path)!r})) as log:
        await log.append("events", "", b"x")
asyncio.run(main())
assert "aiokafka" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


async def test_a_frozen_broker_holds_up_no_write_and_order_is_kept(tmp_path):
    async with open_log(configured(tmp_path, kafka_settings())) as log:
        await log.append(Topic.EVENTS, "k", b"0")
        await holds(log, 1)
        with shared_broker().frozen():
            for number in range(1, 700):
                await log.append(Topic.EVENTS, "k", b"%d" % number)
            assert log.problem is None
        for number in range(700, 1000):
            await log.append(Topic.EVENTS, "k", b"%d" % number)
        assert await holds(log, 1000) == [b"%d" % number for number in range(1000)]


async def test_what_was_spooled_before_kafka_was_up_is_drained_by_another_process(tmp_path):
    kafka = kafka_settings()
    away = configured(tmp_path, kafka | {"bootstrap": f"127.0.0.1:{free_port()}"})
    async with open_log(away) as first, open_log(away) as second:
        await first.append(Topic.EVENTS, "ada", b"from-the-first")
        await second.append(Topic.CONTROL, "pin", b"from-the-second")
        with pytest.raises(CustomsError, match=r"Kafka at 127\.0\.0\.1"):
            await entries(first)
    async with open_log(configured(tmp_path, kafka)) as log:
        await holds(log, 1), await holds(log, 1, Topic.CONTROL)
    for topic, expected in (
        ("events", (b"ada", b"from-the-first")),
        ("control", (b"pin", b"from-the-second")),
    ):
        assert [(record.key, record.value) for record in await fetch_messages(kafka, topic)] == [expected]
    assert not any(b"from-the" in path.read_bytes() for path in (tmp_path / "spool").iterdir())


async def test_a_write_that_hangs_refuses_its_callers_and_the_next_until_it_ends(monkeypatch):
    monkeypatch.setattr(commit, "STUCK_SECONDS", 0.05)
    batches = []
    group = commit.GroupCommit(batches.append)
    for _ in range(2):
        with pytest.raises(Unrecordable, match="has not finished"):
            await group.submit("event", 5)
    group.finish(None)
    assert batches == [["event"]] and group.problem is None
