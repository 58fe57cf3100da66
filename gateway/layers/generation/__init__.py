"""Fits a generated answer to its allowance: a cap before it starts, a cut if time runs out all the same."""

from gateway.layers.generation.cap import generate
from gateway.layers.generation.measure import measure_generation

__all__ = ["generate", "measure_generation"]
