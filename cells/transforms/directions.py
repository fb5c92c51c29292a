"""Both directions of a layer as one pass, so that a GPU can run them in the same launches.

In its job, each `PAIRED` field holds one value for each direction. The last state and what is saved
are pairs too, and the outputs lie side by side. A CPU runs the directions in turn, without copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from cells.backends.job import Job, Target
from cells.transforms.passes import Pass

PAIRED = "weights", "state", "carries_state", "h_scale", "zoneout_seeds"


def can_pair(forward: Job, reverse: Job) -> bool:
    """Weights that were put together by hand may differ in their parts, sizes or dtypes."""
    types = jax.tree.map(lambda x: (x.shape, x.dtype), (forward, reverse))
    return replace(types[1], time=forward.time) == types[0]


def paired(forward: Job, reverse: Job) -> Job:
    pairs = {name: (getattr(forward, name), getattr(reverse, name)) for name in PAIRED}
    return replace(forward, **pairs)  # type: ignore[arg-type]


@dataclass(frozen=True)
class BothDirections(Pass):
    """A pass over a `paired` job."""

    def result_types(self, job: Job) -> PyTree:
        if self.kind == "backward":
            return super().result_types(job)
        one = super().result_types(_direction(job, 0))
        (outputs, state), *saved = [one] if self.kind == "infer" else one
        outputs = jax.ShapeDtypeStruct((*outputs.shape[:2], 2 * outputs.shape[2]), outputs.dtype)
        result = outputs, (state, state)
        return (result, (saved[0], saved[0])) if saved else result

    def run(self, target: Target, per_example: bool, job: Job, *rest: PyTree) -> PyTree:
        run = partial(super().run, target, per_example)
        forward, reverse = (_arguments(n, job, *rest) for n in range(2))
        if target.platform == "cpu":
            return joined(self.kind, run(*forward), run(*reverse))
        # The reverse direction is the forward one, on steps in the opposite order.
        flip = partial(jax.tree.map, partial(jnp.flip, axis=job.time.axis))
        flipped = [replace(reverse[0].map_steps(flip), time=job.time)]
        if rest:
            outputs, saved, (d_outputs, d_state) = reverse[1:]
            flipped += [flip(outputs), saved, (flip(d_outputs), d_state)]
        stacked = jax.vmap(run)(*jax.tree.map(lambda *two: jnp.stack(two), forward, flipped))
        first, second = (jax.tree.map(partial(_index, n), stacked) for n in range(2))
        if self.kind == "backward":
            second = second[0], flip(second[1]), second[2]
        elif self.kind == "forward":
            second = (flip(second[0][0]), second[0][1]), second[1]
        else:
            second = flip(second[0]), second[1]
        return joined(self.kind, first, second)

    def run_reference(self, job: Job, *rest: PyTree) -> PyTree:
        run, kind = super().run_reference, "backward" if self.kind == "backward" else "infer"
        return joined(kind, *(run(*_arguments(n, job, *rest)) for n in range(2)))


def joined(kind: str, first: PyTree, second: PyTree) -> PyTree:
    """The results of both directions' passes, as those of one."""
    if kind == "infer":
        return jnp.concatenate([first[0], second[0]], -1), (first[1], second[1])
    if kind == "forward":
        return joined("infer", first[0], second[0]), (first[1], second[1])
    d_weights = None if first[0] is None else (first[0], second[0])
    return d_weights, jax.tree.map(jnp.add, first[1], second[1]), (first[2], second[2])


def _direction(job: Job, n: int) -> Job:
    own = {name: getattr(job, name)[n] for name in PAIRED}
    return replace(job, time=job.time._replace(reverse=n == 1), **own)


def _arguments(n: int, job: Job, *rest: PyTree) -> Sequence[PyTree]:
    """The arguments of direction `n`'s own pass."""
    if not rest:
        return [_direction(job, n)]
    outputs, saved, (d_outputs, d_state) = rest
    outputs, d_outputs = jax.tree.map(lambda x: jnp.split(x, 2, -1)[n], (outputs, d_outputs))
    return [_direction(job, n), outputs, saved[n], (d_outputs, d_state[n])]


def _index(n: int, x: Array) -> Array:
    return jax.lax.index_in_dim(x, n, keepdims=False)
