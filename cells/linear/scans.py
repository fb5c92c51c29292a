"""The diagonal recurrence in plain JAX: a loop on a CPU, and parallel in time elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Inexact

from cells.masking import select, zero_unless

Tree = TypeVar("Tree")
Result = tuple[Inexact[Array, "B T H"], Inexact[Array, "B H"]]  # Every `h`, and the last.
Gradients = tuple[Array, Array, Array]  # Of `a`, `b` and `state`.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagonal:
    """All that `h = a * h + b` needs besides `b`. It starts from `state`, and has one dtype."""

    a: Inexact[Array, "B #T H"]
    state: Inexact[Array, "B H"]
    live: Bool[Array, "B T 1"] | None = None
    carries_state: Bool[Array, "B T 1"] | None = None  # False where `h` restarts from zero.
    reverse: bool = field(default=False, metadata={"static": True})


def accumulate(
    platform: str,
    apply: Callable[[Array, Tree], Array],
    compose: Callable[[Tree, Tree], Tree],
    first: Array,
    steps: Tree,
    reverse: bool = False,
) -> Array:
    """The value after each of `steps`, along axis 1, where `value = apply(value, step)`.

    `compose(earlier, later)` is the one step that does what both do.
    """
    count = jax.tree.leaves(steps)[0].shape[1]
    if platform != "cpu" and not jax.export.is_symbolic_dim(count):
        return apply(first[:, None], lax.associative_scan(compose, steps, reverse, axis=1))
    time_first = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
    _, values = lax.scan(lambda *both: (apply(*both),) * 2, first, time_first, reverse=reverse)
    return values.swapaxes(0, 1)


def before_each_step(first: Array, values: Array, reverse: bool = False) -> Array:
    """What each step starts from, given what each leaves."""
    parts = (values[:, 1:], first[:, None]) if reverse else (first[:, None], values[:, :-1])
    return jnp.concatenate(parts, axis=1)


def forward(platform: str, job: Diagonal, b: Array) -> Result:
    h = states(platform, job, b)
    return zero_unless(job.live, h), h[:, 0 if job.reverse else -1]


def backward(platform: str, job: Diagonal, h: Array, cotangents: Result) -> Gradients:
    """The gradient of `h` obeys the same recurrence, in the other direction."""
    d_h, d_last = cotangents
    a, carries = _factors(job, h), job.carries_state
    if job.live is not None:  # Bring back the states that dead steps held.
        h = states(platform, replace(job, carries_state=~job.live), h)

    def of_next_step(x: Array) -> Array:
        return before_each_step(jnp.ones_like(x[:, 0]), x, not job.reverse)

    next_a, next_carries = jax.tree.map(of_next_step, (a, carries))
    adjoint = Diagonal(next_a, d_last, None, next_carries, not job.reverse)
    d_h = states(platform, adjoint, zero_unless(job.live, d_h))
    d_a = d_h * before_each_step(job.state, h, job.reverse)
    d_a = zero_unless(job.live, zero_unless(carries, d_a))
    d_state = zero_unless(carries, a * d_h)[:, -1 if job.reverse else 0]
    d_a = d_a if job.a.shape == h.shape else d_a.sum(1, keepdims=True)
    return d_a, zero_unless(job.live, d_h), d_state


_Step = tuple[Array, Array, Array | None]  # a, b, and whether the state is carried.


def states(platform: str, job: Diagonal, b: Array) -> Array:
    """`h` after every step, dead ones too."""

    def apply(h: Array, step: _Step) -> Array:
        a, b, carries = step
        return select(carries, _times(a, zero_unless(carries, h)) + b, b)

    def compose(earlier: _Step, later: _Step) -> _Step:
        carries = jax.tree.map(jnp.logical_and, earlier[2], later[2])
        return _times(earlier[0], later[0]), apply(earlier[1], later), carries

    steps = _factors(job, b), zero_unless(job.live, b), job.carries_state
    return accumulate(platform, apply, compose, job.state, steps, job.reverse)


def _times(x: Array, y: Array) -> Array:
    """Many factors above 1 overflow when they are composed, yet leave a zero state zero."""
    product = x * y
    if jnp.iscomplexobj(product):  # Its parts overflow into NaN, which would hide the infinity.
        product = jnp.where(jnp.isnan(product) & (x == x) & (y == y), jnp.inf, product)
    return jnp.where((jnp.isinf(x) & (y == 0)) | (jnp.isinf(y) & (x == 0)), 0, product)


def _factors(job: Diagonal, like: Array) -> Array:
    return select(job.live, jnp.broadcast_to(job.a, like.shape), 1)
