"""The latency-budget gateway. Every module is internal: see docs/architecture.md."""
