"""Fits a generated answer to its allowance: a cap before it starts, a cut if time runs out all the same."""

from gateway.layers.generation.fitting import Fitting
from gateway.layers.generation.layer import generate
from gateway.layers.generation.tap import measure_generation

__all__ = ["Fitting", "generate", "measure_generation"]
