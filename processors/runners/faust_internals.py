"""The only use of Faust's private names. Each override says which promise the public way would lose."""

import asyncio
import dataclasses
import logging
from contextlib import suppress
from typing import Any, Final

import faust
from faust.app import BootStrategy as FaustBootStrategy
from faust.transport.drivers import aiokafka as driver
from mode.threads import QueueServiceThread, WorkerThread

from infra.log import kafka, kafka_internals

# Faust's own lines, and those of its subclasses here, quote the events that it holds.
for _logger in ("faust", "mode", __name__):
    logging.getLogger(_logger).setLevel(logging.CRITICAL + 1)

FETCH_PAUSE_SECONDS: Final = 0.1
FULL_FETCH_BYTES: Final = 400 * 1024  # from one partition, which may then hold more


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    """With its broker away, Faust's thread would hold up the exit for ever, and print tracebacks."""

    class Worker(WorkerThread):
        def start(self) -> None:
            self.daemon = True
            super().start()

        def run(self) -> None:
            with suppress(Exception, asyncio.CancelledError):
                super().run()

    def on_crash(self, *_: Any, **__: Any) -> None:
        """The runner notices the crash, and logs it."""

    async def on_thread_stop(self) -> None:
        await QueueServiceThread.on_thread_stop(self)
        if self._consumer:
            await kafka_internals.stop(self._consumer)


class FetchConsumer(driver.Consumer):
    """Makes one Faust event of all that a fetch brings from a partition, in the header `entries`.

    Faust spends about 100 microseconds on an event, which is more than all the stages together need.
    """

    _behind = True

    def _new_consumer_thread(self) -> Any:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        if not self._behind:
            await asyncio.sleep(FETCH_PAUSE_SECONDS)
        fetched: Any = await super()._getmany(active_partitions, timeout)
        events, size = {}, 0
        for partition, records in fetched.items():
            entries = kafka.entries_of(partition, records)
            size = max(size, sum(len(entry.value) for entry in entries))
            carrier = dataclasses.replace(records[-1], key=None, value=b"", headers=[("entries", entries)])
            events[partition] = [carrier]
            # Faust would drop, or never commit, what follows a log that was cut back.
            self._read_offset[partition] = self._committed_offset[partition] = None
        self._behind = size >= FULL_FETCH_BYTES
        return events

    def _new_offset(self, tp: Any) -> int | None:
        """An event stands for many offsets. The agent acknowledges in order, so the last one counts."""
        acked = self._acked.pop(tp, None)
        self._acked_index.pop(tp, None)
        return acked[-1] + 1 if acked else None


class ConsumerApp(faust.App):
    class BootStrategy(FaustBootStrategy):
        enable_kafka_producer = False  # what stages return goes through the log, which can spool
        enable_web = False

    def _new_transport(self) -> Any:
        transport = driver.Transport(self.conf.broker_consumer, self)
        transport.Consumer = FetchConsumer  # type: ignore[misc]
        return transport

    def _create_directories(self) -> None:
        """There are no tables, and the working directory may be read-only."""
