"""Expressions, rewrites, structured tensors and state programs."""

from nnlib.pointwise.programs import StateProgram, state_program
from nnlib.pointwise.structured import Fill, OneHot, Scatter, dense, elementwise

__all__ = ["Fill", "OneHot", "Scatter", "StateProgram", "dense", "elementwise", "state_program"]
