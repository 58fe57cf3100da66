"""Turns finished calls and runs into metrics and log lines."""
