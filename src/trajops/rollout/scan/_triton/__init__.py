"""The GPU bodies."""
