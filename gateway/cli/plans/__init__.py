"""Commands that write and check a plan."""
