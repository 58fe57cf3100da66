"""The plan's keys and their types."""
