"""Bringing servers into the configuration, and giving clients their settings."""

ENDPOINT = "all"  # the one that gathers the servers
