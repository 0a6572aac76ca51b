"""One contract for the embedded runner and for Faust, with stages that only take note."""

import asyncio
import contextlib
import json
import threading

import faust
import pytest

from detectors.deep import DeepScanner
from infra.log import open_log
from processors.runners import embedded, faust_app, faust_internals, worker
from processors.runners.worker import Worker
from processors.stages.base import Stage
from processors.stages.deep import DeepStage
from schemas.alerts import Alert
from schemas.config import Config
from schemas.errors import CustomsError, TryLater
from schemas.log import Entry, Outgoing, Topic
from tests.support.clock import MovableClock
from tests.support.kafka import kafka_settings
from tests.support.stages import context
from tests.support.traffic import call_events


class Notes(Stage):
    def __init__(self, before=lambda entry: None):
        super().__init__(context(Config(), clock=MovableClock()))
        self.values, self.before = [], before

    def process(self, entries):
        for entry in entries:
            self.before(entry)
        self.values += [entry.value for entry in entries]
        return [Outgoing(Topic.CHECKPOINTS, "", entry.value) for entry in entries]


@pytest.fixture(params=["journal", "kafka"])
def config(request, tmp_path):
    kafka = kafka_settings(partitions=1) if request.param == "kafka" else None
    return Config.model_validate({"data_dir": tmp_path, "kafka": kafka})


@pytest.fixture
async def log(config):
    async with open_log(config) as log:
        yield log


@contextlib.asynccontextmanager
async def runner(config, log, **stages):
    workers = {name: Worker(name, stage, log) for name, stage in stages.items()}
    with contextlib.closing(embedded.JournalRunner(config)) as journals:
        chosen = faust_app.FaustRunner(config.kafka) if config.kafka else journals
        task = asyncio.create_task(chosen.run(workers.values()))
        try:
            yield workers
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


async def until(check):
    async with asyncio.timeout(90):
        while not check():
            await asyncio.sleep(0.05)


async def write(log, *values):
    await asyncio.gather(*(log.append(Topic.EVENTS, "", value) for value in values))


async def read(log, topic):
    return [entry.value async for entries in log.read(topic) for entry in entries]


async def test_a_stuck_stage_holds_up_no_other_reports_itself_and_loses_nothing(config, log):
    release = threading.Event()
    quick, stuck = Notes(), Notes(lambda entry: release.wait())
    await write(log, b"1", b"2")
    async with runner(config, log, ledger=quick, rules=Notes(), deep=stuck) as workers:
        await until(lambda: quick.values == [b"1", b"2"])
        await until(lambda: stuck.context.clock.advance(worker.STALL_SECONDS) or workers["deep"].problem)
        assert "no progress" in workers["deep"].problem
        await write(log, b"3")
        await until(lambda: b"3" in quick.values and not workers["ledger"].problem)
    release.set()
    quick, resumed = Notes(), Notes()
    await write(log, b"4")
    async with runner(config, log, ledger=quick, deep=resumed):
        await until(lambda: b"4" in resumed.values and b"4" in quick.values)
    assert resumed.values == [b"1", b"2", b"3", b"4"] and b"1" not in quick.values


async def test_an_outage_is_waited_out_and_an_entry_that_breaks_a_stage_is_reported(config, log):
    outages = [CustomsError("the store is away")] * 2

    def before(entry):
        if outages:
            raise outages.pop()
        if entry.value == b"poison":
            raise RuntimeError("a value from traffic")

    stage = Notes(before)
    await write(log, b"1", b"poison", b"2")
    async with runner(config, log, deep=stage) as workers:
        await until(lambda: b"2" in stage.values)
        await workers["deep"].call(stage.finish)
    assert stage.values == await read(log, Topic.CHECKPOINTS) == [b"1", b"2"]
    (alert,) = map(Alert.decode, await read(log, Topic.PIPELINE_ALERTS))
    assert alert.rule == "stage.skipped" and alert.message.endswith("at 1") and "traffic" not in alert.message


@pytest.mark.parametrize("config", ["kafka"], indirect=True)
@pytest.mark.parametrize("later_entries", [True, False])
async def test_what_faust_drops_is_still_processed(config, log, monkeypatch, later_entries):
    """A later entry shows the hole. Without one, the app is replaced for getting nothing."""
    fetch, dropped = faust_internals.FetchConsumer._getmany, []

    async def lossy(self, *arguments, **options):
        fetched = await fetch(self, *arguments, **options)
        if fetched and not dropped:
            dropped.append(fetched)
            return {}
        return fetched

    monkeypatch.setattr(faust_internals.FetchConsumer, "_getmany", lossy)
    monkeypatch.setattr(faust_app, "STARVED_SECONDS", 600 if later_entries else -2)
    stage, values = Notes(), [b"1", b"2", b"3"][: 2 + later_entries]
    await write(log, *values[:2])
    async with runner(config, log, ledger=stage):
        await until(lambda: dropped)
        await write(log, *values[2:])
        await until(lambda: values[-1] in stage.values)
    assert stage.values == values


@pytest.mark.parametrize("config", ["kafka"], indirect=True)
async def test_faust_handles_a_fetch_as_one_event_and_leaves_no_files(config, log, monkeypatch, tmp_path):
    acknowledged, ack = [], faust.Event.ack
    monkeypatch.setattr(faust.Event, "ack", lambda event: acknowledged.append(1) or ack(event))
    (folder := tmp_path / "working").mkdir()
    monkeypatch.chdir(folder)
    await write(log, *(b"%d" % number for number in range(500)))
    async with runner(config, log, ledger=(stage := Notes())):
        await until(lambda: len(stage.values) == 500 and acknowledged)
    assert len(acknowledged) < 10 and not list(folder.iterdir())


@pytest.mark.parametrize("config", ["journal"], indirect=True)
async def test_what_the_deep_scanner_failed_on_is_reported_and_not_called_classified(
    config, log, monkeypatch
):
    def scan(self, messages):
        if any(b"trouble" in raw for raw, _ in messages):
            raise TypeError
        return [[] for _ in messages]

    monkeypatch.setattr(DeepScanner, "scan_all", scan)
    values = [call_events(arguments=text)[0] for text in (b'"fine"', b'"trouble"', b'"fine"')]
    await Worker("deep", DeepStage(context(config)), log).process(
        [Entry("a", *pair) for pair in enumerate(values)]
    )
    records = [json.loads(value)["record"] for value in await read(log, Topic.EVENTS)]
    assert [(each["first"], each["last"]) for each in records if each["kind"] == "classified"] == [
        (0, 0),
        (2, 2),
    ]
    (alert,) = map(Alert.decode, await read(log, Topic.PIPELINE_ALERTS))
    assert (alert.rule, alert.message) == ("stage.skipped", "TypeError: a at 1")


@pytest.mark.parametrize("config", ["journal"], indirect=True)
async def test_a_sink_is_waited_for_as_it_asks_and_a_long_wait_raises_an_alert(config, log, monkeypatch):
    refusals, pauses = [TryLater("it answered 429", seconds) for seconds in (0, 0, 100, 0, 0, 90, 0)], []

    def refuse(entry):
        if refusals:
            raise refusals.pop(0)

    async def sleep(seconds):
        pauses.append(seconds)
        stage.context.clock.advance(seconds)

    stage = Notes(refuse)
    stage.sends_out, stage.retry_seconds = True, (1, 2, 4)
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "sleep", sleep)
        await Worker("webhook.slack", stage, log).process([Entry("a", 0, b"1")])
    assert pauses == [1, 2, 100, 4, 4, 90, 4] and stage.values == [b"1"]
    await log.append(Topic.PIPELINE_ALERTS, "", b"last")
    assert [Alert.decode(value).rule for value in (await read(log, Topic.PIPELINE_ALERTS))[:-1]] == [
        "sink.waiting"
    ]
