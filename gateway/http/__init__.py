"""The MCP port: takes requests from aiohttp, and writes the answers."""
