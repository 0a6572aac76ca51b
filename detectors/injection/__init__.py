"""Judges sentences as injected instructions, for both tiers."""
