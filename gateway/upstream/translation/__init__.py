"""Lets a caller of either era reach a server of either era, over any pipe.

transports.py  chooses: the caller's own revision where the server takes it, and a conversation where not
sessions.py    a legacy caller's session with the gateway itself
to_modern.py   a legacy caller, and a server of 2026-07-28
to_legacy.py   a caller of 2026-07-28, and a legacy server
"""
