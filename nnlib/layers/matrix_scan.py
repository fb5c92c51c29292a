"""A scan whose matrices get their gradients from one product each, after the loop.

Ordinary autodiff reads and rewrites a matrix's whole gradient at every step, to add a thin product.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from cells.precision import product
from cells.transforms.forward_mode import with_forward_mode

Matrices = dict[str, Array]
Times = Callable[[Array, str], Array]
Step = Callable[[Times, PyTree, Array, PyTree], tuple[Array, PyTree]]


def multiply(x: Float[Array, "*batch i"], matrix: Float[Array, "*#batch i o"]) -> Array:
    """`x @ matrix`, where all rows share the matrix or each has its own."""
    subscripts = "...i,io->...o" if matrix.ndim == 2 else "...i,...io->...o"
    return product(subscripts, x, matrix, matrix.dtype)


def plain_scan(
    step: Step, matrices: Matrices, constants: PyTree, state: Array, xs: PyTree
) -> PyTree:
    """Scan `step(times, constants, state, x)`, where `times(x, name)` is `x @ matrices[name]`.

    `step` must use each matrix once, on rows shaped like those of `state`.
    """
    return _tapped_scan(step, matrices, dict.fromkeys(matrices), constants, state, xs)[0]


def _tapped_scan(
    step: Step,
    matrices: Matrices,
    taps: dict[str, PyTree],
    constants: PyTree,
    state: Array,
    xs: PyTree,
) -> tuple[PyTree, Matrices]:
    """The scan's results and each product's left side. `taps` collect the products' cotangents."""

    def body(state: Array, inputs: PyTree) -> tuple[PyTree, PyTree]:
        x, taps = inputs
        lefts = {}

        def times(left: Array, name: str) -> Array:
            lefts[name] = left
            result = multiply(left, matrices[name])
            return result if taps[name] is None else _tap(result, taps[name])

        state, y = step(times, constants, state, x)
        return state, (y, lefts)

    state, (ys, lefts) = jax.lax.scan(body, state, (xs, taps))
    return (state, ys), lefts


@jax.custom_jvp
def _tap(x: Array, zeros: Array) -> Array:
    """`x + zeros`, without the zeros ever being stored or read."""
    return x


_tap.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _forward(step: Step, matrices: Matrices, constants: PyTree, state: Array, xs: PyTree) -> PyTree:
    steps = jax.tree.leaves(xs)[0].shape[0]
    # Made from the state, so that they are sharded like it.
    row = jnp.zeros_like(state[..., :1])
    taps = {
        name: jnp.broadcast_to(row, (steps, *state.shape[:-1], matrix.shape[-1]))
        for name, matrix in matrices.items()
    }
    results, pullback, lefts = jax.vjp(
        partial(_tapped_scan, step, matrices), taps, constants, state, xs, has_aux=True
    )
    return results, (pullback, matrices, lefts)


def _backward(step: Step, residuals: PyTree, cotangents: PyTree) -> tuple[PyTree, ...]:
    pullback, matrices, lefts = residuals
    d_products, *d_rest = pullback(cotangents)

    def all_products(matrices: Matrices) -> Matrices:
        return jax.tree.map(jax.vmap(multiply, (0, None)), lefts, matrices)

    return *jax.vjp(all_products, matrices)[1](d_products), *d_rest


_with_gradient = jax.custom_vjp(plain_scan, nondiff_argnums=(0,))
_with_gradient.defvjp(_forward, _backward)


def matrix_scan(
    step: Step, matrices: Matrices, constants: PyTree, state: Array, xs: PyTree
) -> PyTree:
    """`plain_scan`, with the faster gradient."""
    scan = with_forward_mode(partial(_with_gradient, step), partial(plain_scan, step))
    return scan(matrices, constants, state, xs)
