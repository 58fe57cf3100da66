"""Decisions as plain synchronous classes. They are handed the time and do no I/O."""
