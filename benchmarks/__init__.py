"""The gateway beside its peers, on loopback. docs/benchmarks.md has the method."""
