"""Alerts."""

RETENTION_DAYS = 30
