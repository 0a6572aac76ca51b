"""Reaching the store: a server over HTTP, and the embedded engine shared between processes."""

import contextlib
import json
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import trustme
from clickhouse_connect.driver.httpclient import HttpClient

from infra.config_file import load_config
from infra.store import QueryFailed, StoreUnavailable, open_store, readonly
from schemas.errors import ConfigError
from schemas.migrations import migrations
from tests.support import clickhouse
from tests.support.programs import customs, eventually, free_port
from tests.support.traffic import finding
from tests.support.trail import open_trail


def configured(folder, **settings):
    (folder / "customs.yaml").write_text(json.dumps(settings))
    return load_config(folder / "customs.yaml")


def test_everything_works_through_the_http_client_with_two_workers_migrating_at_once(tmp_path):
    with clickhouse.server(tmp_path / "server") as url:
        settings = {"clickhouse": clickhouse.settings(url)}
        config = configured(tmp_path, **settings)

        def start(_):
            with open_store(config) as store:
                return store.value("SELECT uniqExact(number) FROM migrations")

        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(start, range(2))) == [len(migrations())] * 2
        with open_trail(tmp_path, json.dumps(settings)) as trail:
            person = "o'brien\\\t\né"
            trail.calls(2, person, findings=[finding("jane@example.com")], time=1_798_761_600_000_001)
            trail.calls(1, "bob")
            trail.erase(person=person)
            rows = trail.rows(person=person)
            assert [row["time"] for row in rows] == [datetime(2027, 1, 1, 0, 0, 0, 1, UTC)] * 2
            for report in (trail.verify(), trail.verify_export()):
                assert (report.damage, report.records, report.erased) == ([], 6, 4)
            assert list(readonly.run(trail.store, "SELECT count() AS n FROM lineage")) == [{"n": 3}]
            from_elsewhere = f"SELECT count() FROM {settings['clickhouse']['database']}.lineage"
            with open_store(configured(tmp_path, clickhouse=clickhouse.settings(url))) as other:
                assert other.value(from_elsewhere) == 3
            with pytest.raises(QueryFailed, match="nonsense"):
                trail.store.query("SELECT nonsense")


def test_tls_credentials_and_an_outage(tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    options = ("--certificate", tmp_path / "server.pem", "--credentials", "customs:p@ss/word")
    tls, url = {"ca_file": "ca.pem"}, f"https://127.0.0.1:{port}"

    def ask(**settings):
        with open_store(configured(tmp_path, clickhouse=settings)) as store:
            return store.value("SELECT currentDatabase()")

    in_url = f"https://customs:p%40ss%2Fword@127.0.0.1:{port}/evidence"
    with open_store(configured(tmp_path, clickhouse={"url": in_url, "tls": tls})) as store:
        with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{port}") as away:
            store.query("SELECT 1")
        with clickhouse.front(tmp_path / "server", port, *options):
            assert store.value("SELECT currentDatabase()") == "evidence"
            assert (
                ask(url=url, tls=tls, username="customs", password="p@ss/word", database="evidence")
                == "evidence"
            )
            with pytest.raises(ConfigError, match="refused the username or password"):
                ask(url=url, tls=tls, username="customs", password="wrong")
            with pytest.raises(StoreUnavailable, match="certificate"):
                ask(url=in_url)
        with pytest.raises(StoreUnavailable) as gone:
            store.insert("erasures", {"signed": ["x"]})
    assert "word" not in f"{away.value} {gone.value}"


def test_migrations_can_run_twice_and_a_newer_store_is_refused(tmp_path):
    with open_trail(tmp_path) as trail:
        trail.calls(1)
        trail.store.command("TRUNCATE TABLE migrations")
    with open_trail(tmp_path) as trail:
        assert len(trail.rows()) == 1
        unsynced = trail.store.query(
            """SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'
            AND name != 'migrations' AND NOT (engine_full LIKE '%fsync_after_insert = 1%'
                AND engine_full LIKE '%fsync_part_directory = 1%'
                AND engine_full LIKE '%min_rows_to_fsync_after_merge = 1%')"""
        )
        assert unsynced == []
        trail.store.insert("migrations", {"number": [9999], "name": ["future"]})
    with pytest.raises(ConfigError, match="upgrade Customs"), open_trail(tmp_path):
        pass


def test_a_config_xml_in_the_working_directory_is_not_the_engines(tmp_path):
    configured(tmp_path)
    (tmp_path / "config.xml").write_text("<belongs to something else")
    assert customs("sql", "SELECT 7 AS n", "--format", "csv", cwd=tmp_path).stdout == "n\n7\n"


OWNER = """
import pathlib, sys
from infra.config_file import load_config
from infra.store import open_store
with open_store(load_config(pathlib.Path(sys.argv[1])), serve=True):
    print("serving", flush=True)
    sys.stdin.read()
"""


def test_a_busy_reader_gives_way_to_the_processors_and_outlives_them(tmp_path):
    config = configured(tmp_path, data_dir="données d'une équipe " * 6)  # too long for a socket's address
    socket, stop, answers = config.data_dir / "store" / "socket", threading.Event(), []

    def keep_reading(store):
        while not stop.is_set():
            with contextlib.suppress(StoreUnavailable):  # an operation that the owner's death cuts off
                answers.append(store.value("SELECT count() FROM erasures WHERE NOT sleep(0.02)"))

    with open_store(config) as store, ThreadPoolExecutor(2) as pool:
        store.insert("erasures", {"signed": ["before"]})
        readers = [pool.submit(keep_reading, store) for _ in range(2)]
        command = [sys.executable, "-c", OWNER, tmp_path / "customs.yaml"]
        try:
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
                assert owner.stdout.readline() == b"serving\n"
                assert stat.S_IMODE(socket.stat().st_mode) == 0o600
                store.insert("erasures", {"signed": ["through the socket"]})
                eventually(lambda: answers[-1:] == [2])
                with pytest.raises(QueryFailed):
                    store.query("SELECT nonsense")
                next(store.blocks("SELECT number FROM system.numbers"))  # abandoned part way
                owner.kill()
            store.insert("erasures", {"signed": ["after"]})
            eventually(lambda: answers[-1] == 3)
        finally:
            stop.set()
        for reader in readers:
            reader.result()


def test_a_migration_is_repeated_when_a_slower_worker_puts_an_older_view_back(tmp_path, monkeypatch):
    command, undone = HttpClient.command, []
    (older,) = (each for each in migrations()[2].statements if "VIEW actions" in each)

    def racing(client, statement, *arguments, **options):
        if "VIEW triaged_alerts" in statement and "seen_action" in statement and not undone:
            undone.append(command(client, older.replace("$database", client.database)))
        return command(client, statement, *arguments, **options)

    monkeypatch.setattr(HttpClient, "command", racing)
    with (
        clickhouse.server(tmp_path / "server") as url,
        open_store(configured(tmp_path, clickhouse=clickhouse.settings(url))) as store,
    ):
        assert store.value("SELECT count() FROM triaged_alerts") == 0 and undone
