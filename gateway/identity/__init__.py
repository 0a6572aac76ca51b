"""The second decision: which person and agent a token names."""
