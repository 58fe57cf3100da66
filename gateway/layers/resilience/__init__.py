"""Retries, hedges, circuit breakers and fallbacks."""
