"""Which steps of a replay ring to read."""
