"""Contracts, free of I/O: configuration, events, control messages, alerts, the chain and its tables."""
