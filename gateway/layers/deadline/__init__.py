"""Sets a call's deadline, passes it on and enforces it."""
