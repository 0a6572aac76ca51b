"""The sixth decision: writes the events that must be durable before anything crosses."""
