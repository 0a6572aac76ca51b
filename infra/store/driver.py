"""The store through clickhouse-connect, which drives a server and the embedded engine alike."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote, urlsplit

import clickhouse_connect
import urllib3
from clickhouse_connect import common
from clickhouse_connect.datatypes.base import ClickHouseType
from clickhouse_connect.datatypes.registry import get_from_name
from clickhouse_connect.driver import Client, httputil
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.exceptions import ClickHouseError

from infra.store.base import Columns, Parameters, QueryFailed, Store, StoreUnavailable
from infra.store.topology import require_one_node
from infra.tls import client_context
from schemas.config.store import ClickHouse
from schemas.errors import ConfigError
from schemas.migrations import migrations

DATABASE: Final = "customs"
CONNECT_SECONDS: Final = 5
REPLY_SECONDS: Final = 600
IDLE_CLIENTS: Final = 8
MIGRATION_RETRIES: Final = 10

SETTINGS: Final = {
    "async_insert": 0,
    "mutations_sync": 2,
    # A replay may span years of partitions, and must not be refused for it.
    "max_partitions_per_insert_block": 0,
    # Filters on key columns, such as `person`, run before the other columns are read.
    "optimize_move_to_prewhere_if_final": 1,
}

LIMITS: Final = {"max_execution_time": 300, "max_memory_usage": 2 * 1024**3, "readonly": 2}

# By name in ClickHouse's ErrorCodes.cpp. Each describes the server's state, and not the statement.
_PASSING: Final = frozenset(
    """ABORTED ALL_CONNECTION_TRIES_FAILED CANNOT_CREATE_DIRECTORY CANNOT_CREATE_FILE CANNOT_FSYNC
    CANNOT_OPEN_FILE CANNOT_SCHEDULE_TASK CANNOT_WRITE_TO_FILE_DESCRIPTOR KEEPER_EXCEPTION
    MEMORY_LIMIT_EXCEEDED NETWORK_ERROR NOT_ENOUGH_SPACE QUERY_WAS_CANCELLED SOCKET_TIMEOUT STD_EXCEPTION
    TABLE_IS_READ_ONLY TOO_MANY_PARTS TOO_MANY_SIMULTANEOUS_QUERIES UNFINISHED
    UNKNOWN_STATUS_OF_INSERT""".split()  # noqa: SIM905
)
_BAD_CREDENTIALS: Final = frozenset({"AUTHENTICATION_FAILED", "REQUIRED_PASSWORD", "UNKNOWN_USER"})

# Their warnings repeat the errors that are raised here, and may quote a statement's parameters.
logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)
logging.getLogger("urllib3").setLevel(logging.ERROR)
# A read-only account may not change settings, and needs none of ours.
common.set_setting("invalid_setting_action", "drop")


class Driver(Store):
    """Connects, and brings the schema up to date, on first use. Each operation has a client to itself."""

    def __init__(self, connect: Callable[[], Client], database: str, where: str, *, is_server: bool) -> None:
        self._connect, self._database, self._where, self._is_server = connect, database, where, is_server
        self._idle: list[Client] = []
        self._types: dict[str, dict[str, ClickHouseType]] = {}
        self._migrated = False

    def blocks(
        self, sql: str, parameters: Parameters | None = None, *, binary: bool = False, limited: bool = False
    ) -> Generator[Columns, None, None]:
        formats = {"String": "bytes"} if binary else None
        with (
            self._client() as client,
            client.query_column_block_stream(
                sql, dict(parameters or {}), settings=dict(LIMITS) if limited else None, query_formats=formats
            ) as stream,
        ):
            names = stream.source.column_names
            for block in stream:
                yield dict(zip(names, block, strict=True))

    def insert(self, table: str, columns: Columns) -> None:
        if not any(columns.values()):
            return
        with self._client() as client:
            if table not in self._types:
                described = client.query(f"DESCRIBE TABLE {quote_identifier(table)}").result_rows
                self._types[table] = {row[0]: get_from_name(row[1]) for row in described}
            types = [self._types[table][name] for name in columns]
            data = list(columns.values())
            client.insert(table, data, list(columns), column_types=types, column_oriented=True)

    def command(self, sql: str, parameters: Parameters | None = None) -> None:
        with self._client() as client:
            client.command(sql, dict(parameters or {}))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextlib.contextmanager
    def _client(self) -> Iterator[Client]:
        client, reusable = None, False
        try:
            try:
                client = self._idle.pop()
            except IndexError:
                client = self._connect()
                if not self._migrated:
                    if self._is_server:
                        require_one_node(client, self._database, self._where)
                    _migrate(client, self._database)
                    self._migrated = True
                client.database = self._database
            yield client
            reusable = len(self._idle) < IDLE_CLIENTS
        except (ClickHouseError, urllib3.exceptions.HTTPError, OSError) as error:
            raise self._explained(error) from None
        finally:
            if client:
                self._idle.append(client) if reusable else client.close()

    def _explained(self, error: Exception) -> Exception:
        name, text = getattr(error, "name", None), str(error).partition("\n")[0]
        if name in _BAD_CREDENTIALS:
            return ConfigError(f"clickhouse: {self._where} refused the username or password")
        if name is None or name in _PASSING:  # without a name, it was not ClickHouse that answered
            cause = name or str(error.__cause__ or text).rpartition("Caused by ")[2][:300]
            return StoreUnavailable(f"ClickHouse at {self._where} is unavailable: {cause}")
        return QueryFailed(f"ClickHouse: {text.partition('DB::Exception: ')[2] or text}")


def _migrate(client: Client, database: str) -> None:
    """With nothing to do this only reads, so an account that may not write can use a current store."""
    table, applied = f"{quote_identifier(database)}.migrations", set()
    if client.command(f"EXISTS TABLE {table}"):
        applied = {row[0] for row in client.query(f"SELECT number FROM {table}").result_rows}
    newest = migrations()[-1].number
    if max(applied, default=0) > newest:
        raise ConfigError(
            f"the store has schema {max(applied)}, and this Customs knows only {newest}; upgrade Customs"
        )
    if not applied:
        if not client.command(f"EXISTS DATABASE {quote_identifier(database)}"):
            client.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(database)}")
        client.command(
            f"CREATE TABLE IF NOT EXISTS {table} (number UInt32, name String) "
            "ENGINE = ReplacingMergeTree ORDER BY number"
        )
    client.database = database
    for migration in migrations():
        if migration.number not in applied:
            _apply(
                client,
                [each.replace("$database", quote_identifier(database)) for each in migration.statements],
            )
            client.insert("migrations", [migration[:2]], ["number", "name"])


def _apply(client: Client, statements: list[str], retries: int = MIGRATION_RETRIES) -> None:
    """Another process that is a migration behind may put an older view back, so this one is then repeated."""
    try:
        for statement in statements:
            client.command(statement)
    except ClickHouseError as error:
        if not retries or getattr(error, "name", None) != "UNKNOWN_IDENTIFIER":
            raise
        _apply(client, statements, retries - 1)


def server(settings: ClickHouse) -> Driver:
    url = urlsplit(settings.url.get_secret_value())
    if settings.tls and url.scheme != "https":
        raise ConfigError("clickhouse.tls is set, so clickhouse.url must start with https://")
    host, port = url.hostname or "", url.port or (8443 if url.scheme == "https" else 8123)
    tls: dict[str, Any] = {"ssl_context": client_context(settings.tls)} if settings.tls else {}
    pool = httputil.get_pool_manager(**tls)
    password = settings.password.get_secret_value() if settings.password else unquote(url.password or "")

    def connect() -> Client:
        return clickhouse_connect.get_client(
            interface=url.scheme,
            host=f"[{host}]" if ":" in host else host,
            port=port,
            username=settings.username or unquote(url.username or "default"),
            password=password,
            pool_mgr=pool,
            settings=dict(SETTINGS),
            connect_timeout=CONNECT_SECONDS,
            send_receive_timeout=REPLY_SECONDS,
            autogenerate_session_id=False,
            form_encode_query_params=True,  # keeps people's names out of URLs, and so out of proxies' logs
            tz_mode="aware",
        )

    database = settings.database or unquote(url.path.strip("/")) or DATABASE
    return Driver(connect, database, f"{host}:{port}", is_server=True)


def engine(folder: str) -> Driver:
    # Given no file, the engine would read a config.xml in the working directory.
    options = {"config-file": str(Path(__file__).with_name("engine.xml"))}

    def connect() -> Client:
        return clickhouse_connect.get_client(
            interface="chdb", path=folder, chdb_options=options, settings=dict(SETTINGS), tz_mode="aware"
        )

    return Driver(connect, DATABASE, folder, is_server=False)
