"""Replica sets: discovery, health checks and ejection."""
