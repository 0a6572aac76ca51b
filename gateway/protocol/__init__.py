"""MCP over Streamable HTTP, without I/O."""
