"""The second decision: who is calling. And what the upstream gets instead of their token."""
