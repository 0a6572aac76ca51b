"""Tool definitions: what each server lists, and which version of each one agents get."""
