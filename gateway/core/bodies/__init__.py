"""Request and response bodies: buffering, compression and JSON."""
