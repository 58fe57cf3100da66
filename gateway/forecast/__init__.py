"""Predicts how long a call will take: latency, token pace and the gateway's own lag."""
