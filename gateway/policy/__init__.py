"""What each agent may do, and everything else that the configuration decides. No I/O."""
