"""Nothing lost, nothing twice: each fault strikes under load, and the upstream's own count is the judge."""

import collections
import contextlib
import http.client
import itertools
import json
import resource
import shutil
import signal
import sys
import threading

import pytest
from aiokafka.errors import InvalidReplicationFactorError

from infra.log import topics
from infra.log.journal import Journal, process_journals
from schemas.config.log import Kafka
from tests.support import clickhouse
from tests.support.kafka import ThreeBrokers, administer, kafka_settings, produce, shared_broker
from tests.support.programs import eventually, free_port
from tests.support.stack import EVERYTHING, Stack, fetch
from tests.support.upstream import Upstream, tool

CALLERS = 4
both_logs = pytest.mark.parametrize("trial", ["journal", "kafka"], indirect=True)
kafka_only = pytest.mark.parametrize("trial", ["kafka"], indirect=True)


class Trial:
    """A gateway, processors and callers. Each call carries its number as an argument and as its trace id."""

    def __init__(self, stack, upstream, exits):
        self.stack, self.upstream, self.exits = stack, upstream, exits
        self.kafka = stack.settings.get("kafka")
        self.statuses = {}
        self._numbers, self._stop = itertools.count(1), threading.Event()
        self._callers = [threading.Thread(target=self._keep_calling, args=[n]) for n in range(CALLERS)]

    def start_gateway(self):
        self.gateway = self.exits.enter_context(self.stack.running("gateway"))

    def start_worker(self):
        self.worker_port = free_port()
        health = ("--health-listen", f"127.0.0.1:{self.worker_port}")
        self.worker = self.exits.enter_context(
            self.stack.running("processors", *health, port=self.worker_port)
        )

    def start(self):
        self.start_gateway()
        for caller in self._callers:
            caller.start()
        self.exits.callback(self._stop_calling)
        self.start_worker()
        eventually(lambda: self.chained() > 20, what="the ledger's first batches")

    def _keep_calling(self, caller):
        tokens = [self.stack.token(person=f"person-{caller}-{n}") for n in range(3)]
        while not self._stop.wait(0.04):
            number = next(self._numbers)
            meta = {"traceparent": f"00-{number:032x}-00f067aa0ba902b7-01"}
            params = {"name": "echo", "arguments": {"number": number}, "_meta": meta}
            with contextlib.suppress(OSError, http.client.HTTPException):
                self.statuses[number] = self.stack.send("tools/call", params, token=tokens[number % 3]).status

    def _stop_calling(self):
        self._stop.set()
        for caller in self._callers:
            caller.join()

    def answers(self, status=200, more=40):
        """Waits until so many further calls have got the status."""

        def count():
            return list(self.statuses.values()).count(status)

        wanted = count() + more
        eventually(lambda: count() >= wanted, what=f"{more} more answers of {status}")

    def health(self):
        return fetch(f"http://127.0.0.1:{self.worker_port}/healthz")

    def chained(self):
        """By every worker that is alive."""
        lines = fetch(f"http://127.0.0.1:{self.worker_port}/metrics").body.decode().splitlines()
        return sum(float(line.split()[1]) for line in lines if 'entries_total{stage="ledger"}' in line)

    def alerts(self):
        printed = self.stack.customs("alerts", "--format", "jsonl").stdout
        return [json.loads(line)["rule"] for line in printed.splitlines()]

    def judge(self, alerts=()):
        self.answers()
        self._stop_calling()
        forwarded = [call.params["arguments"]["number"] for call in self.upstream.calls]
        answered = {number for number, status in self.statuses.items() if status == 200}

        def complete():
            # A call that meets the moment of recovery has a row for its refusal alone, with no trace id.
            rows = [row for row in self.stack.rows() if row["trace_id"] or row["outcome"] != "not_forwarded"]
            rows = [(int(row["trace_id"], 16), row) for row in rows]
            closed = {number for number, row in rows if row["outcome"] == "ok"}
            return rows if answered <= closed and set(forwarded) <= dict(rows).keys() else None

        rows = eventually(complete, 90, "a row for every call")
        assert len(forwarded) == len(set(forwarded)) >= len(answered) > 40
        assert set(collections.Counter(number for number, _ in rows).values()) == {1}
        self.stack.customs("audit", "verify")
        # A fault that loses nothing starts no new chain.
        assert [rule for rule in self.alerts() if rule != "audit.unavailable"] == list(alerts)
        eventually(lambda: self.health().status == 200, what="healthy processors")


@pytest.fixture(scope="module")
def store_url(tmp_path_factory):
    with clickhouse.server(tmp_path_factory.mktemp("clickhouse")) as url:
        yield url


@pytest.fixture
def trial(request, tmp_path):
    services = {}
    if request.param == "kafka":
        store = clickhouse.settings(request.getfixturevalue("store_url"))
        services = {"kafka": kafka_settings(), "clickhouse": store}
    with Upstream([tool("echo")]).running() as upstream, contextlib.ExitStack() as exits:
        routes = {"crm": {"upstream": upstream.url, "agents": {"bot": EVERYTHING}}}
        yield Trial(Stack(tmp_path, routes=routes, **services), upstream, exits)


def kill(process):
    process.kill()
    process.wait()


@kafka_only
def test_the_broker_is_killed_and_the_gateway_restarts_meanwhile(trial):
    trial.start()
    with shared_broker().killed():
        trial.answers()
        assert set(trial.statuses.values()) == {200}
        kill(trial.gateway)
        trial.start_gateway()
        trial.answers()
        eventually(lambda: b"Kafka" in trial.health().body, what="the worker to report the outage")
    trial.judge()
    assert "Traceback" not in trial.stack.log.read_text()


@kafka_only
def test_a_worker_is_frozen_while_a_second_takes_over(trial):
    trial.start()
    zombie = trial.worker
    zombie.send_signal(signal.SIGSTOP)
    try:
        trial.start_worker()
        before = trial.chained()
        eventually(lambda: trial.chained() > before + 100, what="the second worker to take over")
    finally:
        zombie.send_signal(signal.SIGCONT)
    trial.answers(more=150)
    trial.judge()
    assert zombie.poll() is None


@both_logs
def test_clickhouse_is_away(trial, tmp_path):
    port = free_port()
    with clickhouse.front(tmp_path / "store", port) as url:
        trial.stack.configure(clickhouse=clickhouse.settings(url))
        trial.start()
    eventually(lambda: b"ledger: " in trial.health().body, what="the worker to report the outage")
    # Alerts do not wait for the store, and a worker that dies now has acknowledged nothing unstored.
    trial.stack.call("echo", {"number": 0}, headers={"Origin": "https://elsewhere.example.com"})
    eventually(lambda: trial.alerts() == ["origin.foreign"])
    kill(trial.worker)
    trial.start_worker()
    with clickhouse.front(tmp_path / "store", port):
        trial.judge(alerts=["origin.foreign"])


@contextlib.contextmanager
def disk_full(*processes):
    """Every write to a file fails, as it does on a full disk."""
    for process in processes:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        for process in processes:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def fill_the_disk(trial):
    with disk_full(trial.gateway, trial.worker):
        if trial.kafka:
            trial.answers()  # Kafka can still record
        with shared_broker().frozen() if trial.kafka else contextlib.nullcontext():
            trial.answers(503)
            forwarded = len(trial.upstream.calls)
            trial.answers(503)
            assert len(trial.upstream.calls) == forwarded
            ready = fetch(f"{trial.stack.admin}/readyz")
            assert ready.status == 503 and b"journal cannot be written" in ready.body
    trial.answers()
    assert fetch(f"{trial.stack.admin}/readyz").status == 200


def write_something_unreadable(trial):
    if trial.kafka:
        produce(trial.kafka, "events", b"\xff not an event")
    else:
        path = process_journals(trial.stack.folder / ".customs/journal")[0]
        with contextlib.closing(Journal(path)) as journal:
            journal.append([b"\xff not an event"])
    eventually(trial.alerts)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@both_logs
def test_kills_then_an_unreadable_event_then_a_full_disk(trial):
    """The disk is last, so that the processes that it struck are the ones that must recover."""
    trial.start()
    kill(trial.gateway)
    trial.start_gateway()
    trial.answers()
    kill(trial.worker)
    trial.answers()
    trial.start_worker()
    write_something_unreadable(trial)
    fill_the_disk(trial)
    trial.judge(alerts=["chain.unreadable"])


@pytest.mark.parametrize("trial", ["journal"], indirect=True)
def test_the_journals_files_are_deleted_again_and_again(trial):
    trial.start()
    folder = trial.stack.folder / ".customs/journal"
    for pattern in ("events-*.db", "events-*.db-wal", "*"):
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)
        trial.answers()
    shutil.rmtree(folder, ignore_errors=True)
    trial.answers()
    assert set(trial.statuses.values()) == {200}
    alerts = trial.alerts()
    assert set(alerts) == {"journal.deleted"}
    trial.judge(alerts)


@pytest.mark.parametrize("trial", ["journal"], indirect=True)
def test_of_three_brokers_one_is_down_at_the_first_start_and_another_is_killed_later(trial, tmp_path):
    with ThreeBrokers(tmp_path) as cluster:
        kafka = {"bootstrap": cluster.bootstrap, "prefix": "three", "partitions": 3, "session_seconds": 3}
        trial.stack.configure(kafka=kafka)
        cluster.start(1)
        with pytest.raises(InvalidReplicationFactorError):
            alone = Kafka(bootstrap=cluster.bootstrap.partition(",")[0])
            administer(kafka, lambda admin: topics.create_missing(admin, alone))
        cluster.start(2)
        with trial.stack.running("gateway"):
            assert trial.stack.call("echo", {"number": 0}).result
            eventually(lambda: "set kafka.replicas" in trial.stack.log.read_text())
        assert administer(kafka, lambda admin: admin.list_topics()) == []
        trial.upstream.received.clear()
        shutil.rmtree(trial.stack.folder / ".customs")
        cluster.start(3)
        trial.start()
        assert "reachable; topics: three." in trial.stack.customs("doctor").stdout
        (events,) = administer(kafka, lambda admin: admin.describe_topics(["three.events"]))
        assert [len(partition["replicas"]) for partition in events["partitions"]] == [3, 3, 3]
        cluster.kill(2)
        trial.answers()
        trial.judge()
        assert set(trial.statuses.values()) == {200}
        trial.exits.close()
