"""The latency-budget gateway. Every module but `gateway.client` is internal: see docs/architecture.md."""
