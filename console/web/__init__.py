"""The web console: server-rendered pages on the admin port.

`gate` admits a request only with a session, which `signin` gives out. Each page's module reads through
`backend` and answers through `render`, where every value from traffic becomes visible text.
"""
