#!/bin/bash
# Whatever is not allowed here is refused. Read implies Describe. Safe to run again.
set -eu

allow() {
    /opt/kafka/bin/kafka-acls.sh --bootstrap-server kafka:9092 --command-config /setup/admin.properties \
        --add --resource-pattern-type prefixed --allow-principal "$@"
}

allow User:customs --topic customs. --operation Create --operation Read --operation Write --operation DescribeConfigs
allow User:customs --group customs. --operation Read
allow User:security --topic customs.alerts. --group security --operation Read
