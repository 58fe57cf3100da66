"""`guard`: no generated text reaches the caller before a safety stage has passed it."""
