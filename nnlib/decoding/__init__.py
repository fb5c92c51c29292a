"""Sampling and beam search, each one compiled loop around a model's step function."""

from nnlib.decoding.beams import beam_search
from nnlib.decoding.problem import Hypotheses
from nnlib.decoding.sampling import sample

__all__ = ["Hypotheses", "beam_search", "sample"]
