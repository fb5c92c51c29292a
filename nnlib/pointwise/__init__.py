"""Expressions, rewrites, structured tensors and state programs."""

from nnlib.pointwise.programs import StateProgram, state_program
from nnlib.pointwise.sparse import OneHot, Scatter
from nnlib.pointwise.structured import Fill, dense, elementwise

__all__ = ["Fill", "OneHot", "Scatter", "StateProgram", "dense", "elementwise", "state_program"]
