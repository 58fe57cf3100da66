"""Valkey, and the cache of answers."""
