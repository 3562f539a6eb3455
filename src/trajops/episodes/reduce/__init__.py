"""One value for each segment."""
