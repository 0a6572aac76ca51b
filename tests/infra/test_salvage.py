"""A journal that is damaged is set aside, and goes on with all that could be read."""

import contextlib
import json
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infra.log import open_log, salvage
from infra.log.journal import Journal, process_journals
from schemas.alerts import Alert
from schemas.config import Config
from schemas.log import Topic
from tests.support.kafka import fetch_messages, kafka_settings
from tests.support.programs import free_port

BATCHES = [[b"a", b"bb"], [b"c" * 40_000], [b"", b"e", b"ff"], [b"g"]]
WRITTEN = list(enumerate(value for batch in BATCHES for value in batch))


def journal_in(folder):
    with contextlib.closing(Journal(path := folder / "journal/events-1.db")) as journal:
        for batch in BATCHES:
            journal.append(batch)
    return path


def execute(path, statement, *values):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(statement, values)


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


def reopened(path):
    """The entries, with one more appended, and the alerts."""
    alerts = []
    with contextlib.closing(Journal(path, alerts.append)) as journal:
        journal.read(0)
        journal.append([b"later"])
        return [entry[1:3] for entry in journal.read(0)], [Alert.decode(each.value).rule for each in alerts]


@pytest.mark.parametrize(
    "damage",
    [
        *(f"count = (count | {bit}) - (count & {bit})" for bit in (1, 2, 64, 1 << 40)),
        "count = -3",
        "count = NULL",
        "next = 1000",
        100,
        salvage.PAGE_BYTES,
    ],
)
def test_nothing_is_lost_to_a_wrong_count_or_a_zeroed_header(tmp_path, damage):
    path = journal_in(tmp_path)
    if isinstance(damage, int):
        overwrite(path, 0, bytes(damage))
    else:
        execute(path, f"UPDATE batches SET {damage} WHERE next = {7 if 'next' in damage else 6}")
    assert reopened(path) == ([*WRITTEN, (7, b"later")], ["journal.damaged"])
    assert len(list((tmp_path / "damaged").glob("*.db"))) == 1


def test_what_is_past_mending_leaves_a_hole_and_no_offset_is_used_twice(tmp_path):
    path = journal_in(tmp_path)
    execute(path, "UPDATE batches SET data = x'ffffffff00' WHERE next = 3")
    assert reopened(path) == ([*WRITTEN[:2], *WRITTEN[3:], (7, b"later")], ["journal.damaged"])
    path.write_bytes(b"")
    assert reopened(path) == ([(salvage.UNKNOWN_TAIL, b"later")], ["journal.damaged"])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 3), st.integers(-80, 59), st.integers(0, 7))
def test_no_flipped_bit_stops_a_journal(tmp_path_factory, page, place, bit):
    """The bytes around a page's edges are its header, and the beginnings of its rows."""
    path = journal_in(tmp_path_factory.mktemp("flip"))
    content = path.read_bytes()
    at = (page * salvage.PAGE_BYTES + place) % len(content)
    overwrite(path, at, bytes([content[at] ^ 1 << bit]))
    assert reopened(path)[0][-1][1] == b"later"


@pytest.mark.parametrize("place", [3, 20, -1], ids=["topic", "checksum", "value"])
async def test_a_spooled_event_with_a_flipped_bit_is_set_aside_and_the_rest_drains(tmp_path, place):
    kafka = kafka_settings(partitions=1)
    async with open_log(Config(data_dir=tmp_path, kafka={"bootstrap": f"127.0.0.1:{free_port()}"})) as log:
        for value in (b"first", b"second", b"third"):
            await log.append(Topic.EVENTS, "ada", value)
    (path,) = process_journals(tmp_path / "spool")
    with contextlib.closing(Journal(path)) as journal:
        damaged = bytearray(journal.read(1)[0].value)
        journal.append([b'["events","ada"]\nfrom the first release'])
    damaged[place] ^= 1
    execute(path, "UPDATE batches SET data = ? WHERE next = 2", len(damaged).to_bytes(4, "little") + damaged)
    async with open_log(Config(data_dir=tmp_path, kafka=kafka)) as log:
        await log.append(Topic.EVENTS, "ada", b"later")
    first, note, *rest = [record.value for record in await fetch_messages(kafka, "events")]
    assert [first, *rest] == [b"first", b"third", b"from the first release", b"later"]
    assert json.loads(note)["record"]["kind"] == "damage"
    assert [Alert.decode(each.value).rule for each in await fetch_messages(kafka, "alerts.pipeline")] == [
        "spool.damaged"
    ]
    assert [kept.read_bytes() for kept in (tmp_path / "damaged").iterdir()] == [damaged]
