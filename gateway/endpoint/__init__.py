"""One URL for several routes. Each request becomes a call of one route, or one of each, decided as usual.

relay.py      finds the route that a request is for, or gathers the answers of all
parts.py      one route's part of a request, and its answer
lists.py      merges lists, and names what is in them
resources.py  finds the route that a resource's URI belongs to
"""
