"""Lets a caller of either era reach a server of either era, over any pipe.

negotiation.py  over HTTP: the caller's own revision where the server takes it, and a conversation where not
stdio.py        with a child: always a conversation
translator.py   what those two share
sessions.py     a legacy caller's session with the gateway itself
to_modern.py    a legacy caller, and a server of 2026-07-28
to_legacy.py    a caller of 2026-07-28, and a legacy server
"""
