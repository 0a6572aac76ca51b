"""One contract for the embedded runner and for Faust, with stages that only take note."""

import asyncio
import contextlib
import threading

import pytest

from infra.log import open_log
from infra.tasks import run_together
from processors.runners import embedded, faust_app, worker
from processors.runners.worker import Plan, Worker
from schemas.alerts import Alert
from schemas.config import Config
from schemas.errors import CustomsError
from schemas.log import Outgoing, Topic
from tests.support.kafka import kafka_settings


class Notes:
    def __init__(self, before=lambda entry: None):
        self.values, self.before = [], before

    def process(self, entries):
        for entry in entries:
            self.before(entry)
        self.values += [entry.value for entry in entries]
        return [Outgoing(Topic.CHECKPOINTS, "", entry.value) for entry in entries]

    def tick(self):
        return []


@pytest.fixture(params=["journal", "kafka"])
def config(request, tmp_path):
    kafka = kafka_settings(partitions=1) if request.param == "kafka" else None
    return Config.model_validate({"data_dir": tmp_path, "kafka": kafka})


@pytest.fixture
async def log(config):
    async with open_log(config) as log:
        yield log


@contextlib.asynccontextmanager
async def shell(config, log, **stages):
    workers = {name: Worker(Plan(name, (Topic.EVENTS,), lambda s=s: s), log) for name, s in stages.items()}
    with contextlib.closing(embedded.Runner(embedded.folder_of(config), workers)) as runner:
        jobs = (
            [faust_app.consume(config.kafka, w) for w in workers.values()] if config.kafka else [runner.run()]
        )
        task = asyncio.create_task(run_together(*jobs))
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


async def test_a_stuck_stage_holds_up_no_other_reports_itself_and_loses_nothing(config, log, monkeypatch):
    monkeypatch.setattr(worker, "STALL_SECONDS", 0.5)
    release = threading.Event()
    quick, stuck = Notes(), Notes(lambda entry: release.wait())
    await write(log, b"1", b"2")
    async with shell(config, log, ledger=quick, rules=Notes(), deep=stuck) as workers:
        await until(lambda: quick.values == [b"1", b"2"] and workers["deep"].problem)
        assert "no progress" in workers["deep"].problem
        await write(log, b"3")
        await until(lambda: b"3" in quick.values and not workers["ledger"].problem)
    release.set()
    quick, resumed = Notes(), Notes()
    await write(log, b"4")
    async with shell(config, log, ledger=quick, deep=resumed):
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
    async with shell(config, log, deep=stage) as workers:
        await until(lambda: b"2" in stage.values)
        await workers["deep"].finish()
    assert stage.values == await read(log, Topic.CHECKPOINTS) == [b"1", b"2"]
    (alert,) = map(Alert.decode, await read(log, Topic.PIPELINE_ALERTS))
    assert alert.rule == "stage.skipped" and alert.message.endswith("at 1") and "traffic" not in alert.message


@pytest.mark.parametrize("config", ["kafka"], indirect=True)
@pytest.mark.parametrize("later_entries", [True, False])
async def test_what_faust_drops_is_still_processed(config, log, monkeypatch, later_entries):
    """A later entry shows the hole. Without one, the app is replaced for getting nothing."""
    fetch, dropped = faust_app._FetchConsumer._getmany, []

    async def lossy(self, *arguments, **options):
        fetched = await fetch(self, *arguments, **options)
        if fetched and not dropped:
            dropped.append(fetched)
            return {}
        return fetched

    monkeypatch.setattr(faust_app._FetchConsumer, "_getmany", lossy)
    monkeypatch.setattr(faust_app, "STARVED_SECONDS", 600 if later_entries else -2)
    stage, values = Notes(), [b"1", b"2", b"3"][: 2 + later_entries]
    await write(log, *values[:2])
    async with shell(config, log, ledger=stage):
        await until(lambda: dropped)
        await write(log, *values[2:])
        await until(lambda: values[-1] in stage.values)
    assert stage.values == values
