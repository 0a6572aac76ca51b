"""Reaches MCP servers: how messages travel, and the credential that goes with them."""
