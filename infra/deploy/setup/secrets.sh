#!/bin/sh
# Makes each password that is missing, and gives every service only those that it needs.
# With a password's name, prints it. A service is kept from the others' by not mounting their volumes.
set -eu
umask 022
cd /secrets/all

for name in kafka-admin kafka-customs kafka-security clickhouse-writer clickhouse-analyst postgres-customs; do
    [ -s "$name" ] || python -c 'import secrets; print(secrets.token_hex(24), end="")' > "$name"
done

digest() { python -c 'import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest())' < "$1"; }

if [ $# -eq 0 ]; then
    cp kafka-admin kafka-customs kafka-security /secrets/kafka
    cp kafka-customs clickhouse-writer postgres-customs /secrets/customs
    cp postgres-customs /secrets/postgres
    # ClickHouse watches this folder, and reads no file with the draft's suffix.
    sed "s/WRITER_SHA256/$(digest clickhouse-writer)/; s/ANALYST_SHA256/$(digest clickhouse-analyst)/" \
        /setup/accounts.xml > /secrets/clickhouse/accounts.draft
    mv /secrets/clickhouse/accounts.draft /secrets/clickhouse/accounts.xml
elif [ -f "$1" ]; then
    cat "$1" && echo
else
    echo "There is no password named $1. There are:" * >&2
    exit 2
fi
