"""Launching a Mosaic GPU kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import PyTree

from cells.backends.timeline import Index

Ref = Any  # Pallas has several classes of reference, and exports no common one.


def span(index: Index, size: int) -> pl.Slice | slice:
    """Of consecutive spans of one size, the one with this index."""
    return pl.ds(index * size, size)


def launch(
    body: Callable[..., None],
    outputs: PyTree,
    scratch: PyTree,
    *,
    approximate: bool,
    auto_barriers: bool = True,
    **grid: Any,
) -> Callable[..., PyTree]:
    """A function of the input arrays. `body` gets references to them, `outputs` and `scratch`.

    `approximate` takes the hardware's own tanh, exp, log and sin. Under `vmap`, each member gets
    its own blocks of the one launch.
    """
    settings = plgpu.CompilerParams(
        approx_math=approximate,
        unsafe_no_auto_barriers=not auto_barriers,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    kernel = plgpu.kernel(
        body, out_type=outputs, scratch_types=scratch, compiler_params=settings, **grid
    )
    return jax.enable_x64(False)(kernel)  # A kernel's indices are 32 bits wide.
