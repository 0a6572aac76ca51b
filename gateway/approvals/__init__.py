"""Calls that wait for a person: because their grant says so, or because their agent is contained.

Start at `guard.py`, which the relay calls, and which asks `containment.py` about a contained agent.
`holds.py` and `destinations.py` decide, with no I/O. `requests.py` and `memory.py` keep what replicas share.
"""
