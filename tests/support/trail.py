"""A ledger over a real store, fed from lists in place of a log, with a clock that tests move."""

import contextlib
from collections import defaultdict

from console.services import queries
from infra.config_file import load_config
from infra.keys import Keys
from infra.store import checkpoints, open_store
from processors.evidence.bundles import verify_bundle
from processors.evidence.export import Export
from processors.evidence.stored import verify_store
from processors.stages.ledger import Ledger
from schemas import events
from schemas.chain import Checkpoint, Signer, Trust, public_keys
from schemas.control import Control
from schemas.log import Entry, Topic
from tests.support.stages import Controls, context
from tests.support.traffic import call_events


class Trail:
    def __init__(self, path, config, store):
        self.path, self.config, self.store, self.keys = path, config, store, Keys(config)
        self.logs, self.sent, self.controls = defaultdict(list), [], Controls()
        self.behind = 0  # how far in the past the clock stands, in microseconds
        self.wrong_by = 0  # how far the wall clock alone is ahead
        self.restart()

    def restart(self):
        self.ledger = Ledger(context(self.config, self.store, self.controls, self.read, clock=self))

    def read(self, topic):
        return [Entry(topic, 0, each.value, each.key) for each in self.sent if each.topic is topic]

    def time(self):
        return self.now() / 1e6

    def monotonic(self):
        return (self.now() - self.wrong_by) / 1e6

    def now(self):
        return events.now() - self.behind + self.wrong_by

    @property
    def trust(self):
        return Trust(public_keys(self.keys.ring("checkpoint")))

    @property
    def signer(self):
        return Signer(self.keys.ring("checkpoint")[0])

    def new_id(self):
        return f"{self.now() // 1000:012x}{events.new_call_id()[12:]}"

    def events(self, person="ada", **fields):
        return call_events(person, **{"call": self.new_id(), "time": self.now(), **fields})

    def append(self, *values, source="a"):
        log = self.logs[source]
        log += values
        return self.deliver(len(log) - len(values), source=source)

    def deliver(self, start, stop=None, source="a"):
        entries = [Entry(source, offset, value) for offset, value in enumerate(self.logs[source])]
        outgoing = self.ledger.process(entries[start:stop])
        self.sent += outgoing
        return outgoing

    def calls(self, count, person="ada", source="a", **fields):
        self.append(*(event for _ in range(count) for event in self.events(person, **fields)), source=source)

    def tick(self):
        for message in self.ledger.tick():
            self.sent.append(message)
            if message.topic is Topic.EVENTS:
                self.append(message.value)

    def erase(self, **subject):
        signed = self.signer.sign("erasure", time=self.now(), **subject)
        self.controls.put(Control.decision("erasure", self.new_id(), signed=signed))
        self.tick()

    def rows(self, **which):
        return list(queries.calls(self.store, queries.Filter(**which)))

    def kept(self):
        return [Checkpoint.open(signed, self.trust) for signed in checkpoints.kept_on_disk(self.config)]

    def verify(self, **options):
        return verify_store(self.store, self.trust, self.kept(), **options)

    def export(self, **options):
        return [line + b"\n" for line in Export(self.store, self.trust, **options).lines(self.signer)]

    def verify_export(self, **options):
        return verify_bundle(self.export(**options), self.trust)

    def chain(self, source="a"):
        return self.store.value(
            "SELECT chain FROM chains WHERE source = {s:String} ORDER BY closed", {"s": source}
        )


@contextlib.contextmanager
def open_trail(folder, settings="{}"):
    """Commands can be run on `trail.path` meanwhile: they reach the store as they reach a running stack's."""
    path = folder / "customs.yaml"
    path.write_text(settings)
    config = load_config(path)
    with open_store(config, serve=True) as store:
        yield Trail(path, config, store)
