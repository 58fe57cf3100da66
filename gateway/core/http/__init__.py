"""HTTP headers."""
