"""Bringing servers into the configuration, and giving clients their settings."""
