apiVersion: v2
name: customs
description: The inspection layer between AI agents and their MCP servers
type: application
version: 0.2.0
kubeVersion: ">=1.30.0-0"  # for the sleep before a gateway stops
