"""Errors and warnings that need more than one key to see."""
