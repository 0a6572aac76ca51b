"""The gateway: decides on each call, relays it, and records it.

Start at `relay.py`, which takes one call through the six decisions and does all of its waiting.

    http/        the listener: takes requests from aiohttp, and writes the answers
    exchange/    the decisions themselves, as functions from one value to the next, with no I/O
    upstream/    reaches a server: transports and credentials
    connections/ each person's own account at a server
    approvals/   holds calls for a person, and contains agents
    pages/       where people connect accounts and decide on calls
    catalogue/   tool definitions, and which of them agents get
    audit/       numbers and writes the events
    inspection/  what a message holds, and its masked forms: for the reader and for the record
    policy/      what each agent may do, and the snapshot of the whole configuration
    identity/    who a token names
    protocol/    JSON-RPC, mirrored headers, SSE framing, and edits that keep every other byte

Any step ends a call by raising a `Refusal`, which the relay records and answers in one place.
"""
