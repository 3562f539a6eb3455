"""The CPU bodies. `body.py` sends an alignment to the kernel of `groups` or of `strips`."""
