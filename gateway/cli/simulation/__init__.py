"""Commands that run simulated servers and traffic."""
