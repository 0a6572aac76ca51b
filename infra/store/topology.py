"""Refuses a ClickHouse on which a read may miss the last write.

An erasure there could find nothing and report success, or leave the bodies on another replica's disk.
"""

from typing import Final

from clickhouse_connect.driver import Client

from schemas.errors import ConfigError

# Each takes a new connection. They find any balancer that takes turns, and most that pick at random.
NODE_PROBES: Final = 6

_REPLICATION: Final = """
    SELECT 'is ClickHouse Cloud' FROM system.settings WHERE name = 'cloud_mode' AND value = '1'
    UNION ALL
    SELECT concat('has the database ', name, ' on the ', engine, ' engine') FROM system.databases
    WHERE name = {database:String} AND engine IN ('Replicated', 'Shared')
    UNION ALL
    SELECT concat('has the table ', name, ' on the ', engine, ' engine') FROM system.tables
    WHERE database = {database:String} AND match(engine, '^(Replicated|Shared|Distributed)')
"""


def require_one_node(client: Client, database: str, where: str) -> None:
    """Raises a ConfigError that names what was found, before anything is written."""
    found = [row[0] for row in client.query(_REPLICATION, {"database": database}).result_rows]
    nodes = {
        str(client.command("SELECT serverUUID()", transport_settings={"Connection": "close"}))
        for _ in range(NODE_PROBES)
    }
    if len(nodes) > 1:
        found.append("is a load balancer in front of several servers")
    if found:
        raise ConfigError(
            f"clickhouse: {where} {max(found)}, where a read may miss the last write and an erasure could "
            "leave data behind. Point clickhouse.url at one server, and a database that is not replicated"
        )
