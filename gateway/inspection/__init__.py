"""Finds what a message holds, masks it, and seals values to their owner. No I/O."""
