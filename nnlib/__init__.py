"""Fast recurrent networks for JAX that are right on padded batches."""

import typing as _typing

from nnlib import _shadowing as _shadowing  # First, because all that follows imports `cells`.
from nnlib import optim as optim
from nnlib.decoding import *
from nnlib.interop import *
from nnlib.labelling import *
from nnlib.layers import *
from nnlib.ops import *
from nnlib.optim import apply_updates as apply_updates
from nnlib.optim import value_and_grad as value_and_grad
from nnlib.pointwise import *
from nnlib.training import *

if not _typing.TYPE_CHECKING:  # A type checker would take any name for valid.

    def __getattr__(name: str) -> None:
        from cells.hints import about_name

        raise AttributeError(about_name(name))
