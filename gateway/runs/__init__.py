"""Runs: their clocks, life cycles and ids."""
