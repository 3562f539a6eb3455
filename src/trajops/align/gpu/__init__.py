"""The GPU body. See `body` for the plan, and `sweeps` for the recurrence."""
