"""Turns waterfall logs into figures, verdicts and a better plan. It reads files, and sends nothing."""
