"""The outside world: files, keys, the event log and ClickHouse."""
