"""Joins small calls into batches."""
