"""The installed distribution's name and version."""

from importlib.metadata import version

NAME = "latency-budget-gateway"
VERSION = version(NAME)
