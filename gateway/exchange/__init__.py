"""The decisions about one call. Each step is a function from one immutable value to the next, with no I/O."""
