"""The response cache and request coalescing."""
