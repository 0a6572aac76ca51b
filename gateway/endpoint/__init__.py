"""One URL for several routes. Each request becomes a call of one route, or one of each, decided as usual.

relay.py      finds the route that a request is for, or gathers the answers of all
parts.py      asks the routes, each in a call of its own
lists.py      merges lists, and names what is in them
news.py       follows each route's stream for a subscription
uris.py       translates between a caller's URIs and each route's own
resources.py  decides whose a URI is, from what the routes list
"""
