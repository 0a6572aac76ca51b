"""The gateway: decides on each call, relays it, and records it.

Start at `decisions.py`, where the six decisions read in order. They draw on parts that do no I/O:

    protocol/     JSON-RPC, mirrored headers, SSE framing, edits that keep every other byte
    identity/     who a token names (its keys and introspection do fetch)
    policy.py     what that agent may do
    inspection.py what a message holds, and its two masked forms: for the reader and for the record
    replies.py    everything that happens to a server's message before it is released

`server.py` takes requests from aiohttp, `relay.py` talks to the upstream, and `audit.py` writes the events.
Any step ends a call by raising a `Refusal`, which is recorded and turned into a response in one place.
"""
