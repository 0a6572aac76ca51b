<!-- The embedded engine's server settings. -->
<clickhouse></clickhouse>
