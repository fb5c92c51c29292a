"""Giving each step of a sequence a label: the conditional random field, and decoding for CTC."""

from nnlib.labelling.crf import CRF
from nnlib.labelling.ctc import ctc_decode

__all__ = ["CRF", "ctc_decode"]
