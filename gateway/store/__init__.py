"""The client of the shared store (Valkey), and the response cache."""
