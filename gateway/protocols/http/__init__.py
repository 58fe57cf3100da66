"""Plain HTTP, the base of the other protocols."""
