<!-- secrets.sh fills in the digests, and hands this to ClickHouse. -->
<clickhouse>
    <profiles>
        <analyst>
            <readonly>2</readonly>
            <max_execution_time>300</max_execution_time>
        </analyst>
    </profiles>
    <users>
        <default remove="remove"/>
        <writer>
            <password_sha256_hex>WRITER_SHA256</password_sha256_hex>
            <networks><ip>::/0</ip></networks>
            <profile>default</profile>
            <grants>
                <query>GRANT SELECT, INSERT, ALTER, CREATE DATABASE, CREATE TABLE, CREATE VIEW, DROP TABLE, DROP VIEW ON customs.*</query>
                <query>GRANT TABLE ENGINE ON ReplacingMergeTree</query>
                <query>GRANT TABLE ENGINE ON AggregatingMergeTree</query>
                <!-- An erasure waits until no part on disk holds the bodies. -->
                <query>GRANT SYSTEM WAIT LOADING PARTS ON customs.*</query>
                <query>GRANT SELECT ON system.parts</query>
                <query>GRANT SELECT ON system.detached_parts</query>
            </grants>
        </writer>
        <analyst>
            <password_sha256_hex>ANALYST_SHA256</password_sha256_hex>
            <networks><ip>::/0</ip></networks>
            <profile>analyst</profile>
            <default_database>customs</default_database>
            <grants>
                <query>GRANT SELECT ON customs.*</query>
                <query>REVOKE SELECT ON customs.bodies</query>
            </grants>
        </analyst>
    </users>
</clickhouse>
