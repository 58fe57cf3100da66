"""Concurrency limits, the queue and load shedding."""
