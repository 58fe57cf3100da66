"""Builds each stage's stack of layers from a plan."""
