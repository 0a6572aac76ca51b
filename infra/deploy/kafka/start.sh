#!/bin/bash
set -eu
# The id need only differ from those of clusters that this node could meet.
/opt/kafka/bin/kafka-storage.sh format --ignore-formatted --cluster-id Y3VzdG9tcy1jb21wb3NlIQ \
    --config /setup/server.properties
exec /opt/kafka/bin/kafka-server-start.sh /setup/server.properties
