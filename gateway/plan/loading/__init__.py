"""Reads and edits plan files."""
