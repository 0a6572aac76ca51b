"""The steps of the pipeline. Each reads a topic in batches, and returns messages for the log."""
