"""Endpoints where a verified caller adds to the record: model decisions, and launches of stdio servers."""
