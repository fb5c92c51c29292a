"""The keywords that the `init` of every layer of a `Cell` takes."""

import inspect
from collections.abc import Callable
from typing import TypedDict, TypeVar

from jax.typing import DTypeLike

from nnlib.layers.layer import Initializer

Init = TypeVar("Init", bound=Callable[..., object])


class Options(TypedDict, total=False):
    """
    Keyword Args:
        layers: The depth; 1 by default.
        bidirectional: Run both directions, and put their outputs side by side.
        reverse: Run from the last live step to the first.
        time_major: Sequences are `[T, B, D]`.
        dropout: Its rate between layers, in a call that has a `key`.
        recurrent_dropout: Its rate on the `h` that enters the gates, with one mask a sequence.
        zoneout: The probability that a unit keeps its old state at a step.
        layer_norm: Normalise each gate's products over the units, before the bias.
        heads: How many blocks lie on the recurrent matrix's diagonal; 1 by default.
        bias: False leaves the bias out.
        learn_initial_state: Learn the state that sequences start from, and that resets return to.
        remat: Scratch memory for a gradient grows as √T, for one more forward pass.
        init: The matrices' initializer, such as one of `jax.nn.initializers`.
        recurrent_init: In its place for the recurrent matrix. It draws each gate and head alone.
        bias_init: The bias's initializer.
        dtype: The parameters' dtype; float32 by default.
    """

    layers: int
    bidirectional: bool
    reverse: bool
    time_major: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float
    layer_norm: bool
    heads: int
    bias: bool
    learn_initial_state: bool
    remat: bool
    init: Initializer | None
    recurrent_init: Initializer | None
    bias_init: Initializer | None
    dtype: DTypeLike


def documenting_options(init: Init) -> Init:
    """End the docstring of `init` with that of `Options`, for `help` and the reference."""
    init.__doc__ = f"{inspect.getdoc(init)}\n\n{inspect.getdoc(Options)}"
    return init
