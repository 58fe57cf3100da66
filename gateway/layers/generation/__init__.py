"""Fits a generated answer to its allowance: a cap before it starts, and a cut if time runs out all the same."""
