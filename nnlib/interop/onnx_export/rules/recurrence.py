"""A call of `cells.recur` as one of ONNX's LSTM, GRU and RNN nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float, Int

from nnlib.interop import gates
from nnlib.interop.onnx_export.converter import Converter, Value
from nnlib.interop.onnx_export.recurrent_node import store_weights
from nnlib.interop.onnx_export.rules.node import node, nodes, shaped, where
from nnlib.interop.onnx_export.rules.reductions import has_nan
from nnlib.interop.onnx_export.tracing import Recurrence, recurrence_p


def _recurrence(converter: Converter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    call: Recurrence = equation.params["call"]
    weights, x, state, mask = jax.tree.unflatten(call.structure, operands)
    kind = call.onnx_cell.kind
    if all(each.constant for each in jax.tree.leaves(weights)):
        weights = jax.tree.map(lambda each: np.asarray(each.constant()), weights)
    is_stored = all(_is_finite_array(each) for each in jax.tree.leaves(weights))
    # Only an LSTM's node has a memory apart from `h`.
    if not is_stored or (state and kind != "LSTM" and state[0].name != state[1].name):
        return converter.call(call.as_loop, *operands)

    part = gates.export_weights(kind, gates.ONNX, weights, call.onnx_cell.reset_after)
    w, r, b, peephole = store_weights(converter.graph, [part], np.float32)
    hidden = len(part.recurrent)
    attributes = call.onnx_cell.attributes(hidden, 1, call.reverse)
    attributes = {key: tuple(a) if isinstance(a, list) else a for key, a in attributes.items()}
    given, structure = jax.tree.flatten((x, state, mask))

    def run(*arrays: Array) -> list[Array]:
        x, state, live = jax.tree.unflatten(structure, arrays)
        if not call.time_major:
            x, live = jax.tree.map(lambda each: each.swapaxes(0, 1), (x, live))
        steps, batch, _ = x.shape
        state = state or [jnp.zeros((batch, hidden), x.dtype)] * 2
        state = state if kind == "LSTM" else state[:1]

        def apply(x: Array, lengths: Array | str) -> list[Array]:
            first = [each[None] for each in state]
            inputs = x, w, r, b, lengths, *first
            like = [shaped(x, (steps, 1, batch, hidden)), *first]
            y, *last = nodes(kind, *inputs, *[peephole] * bool(peephole), like=like, **attributes)
            return [y.squeeze(1), *(each.squeeze(0) for each in last)]

        # ONNX Runtime's gates turn NaN into a number, which would hide a bad id or length.
        bad = has_nan(x, 2) if live is None else has_nan(x, 2) & live
        bad = jax.lax.cumsum(bad.astype(jnp.int32), reverse=call.reverse) > 0
        bad |= has_nan(jnp.concatenate(state, 1), 1)
        if live is None:
            y, *last = apply(x, "")
        else:
            # A node takes only lengths, so the live steps move to the front, and afterwards back.
            lengths = live.sum(0, jnp.int32)
            y, *last = apply(_at_steps(x, jnp.argsort(~live, 0)), jnp.maximum(lengths, 1))
            y = _at_steps(y, jnp.maximum(live.cumsum(0, jnp.int32) - 1, 0))
        y = where(bad[..., None], jnp.nan, y)
        last = [where(bad.any(0)[:, None], jnp.nan, each) for each in last]
        if live is not None:
            y = where(live[..., None], y, 0)
            # ONNX does not say what an empty sequence gives.
            last = [where(lengths[:, None] > 0, *pair) for pair in zip(last, state, strict=True)]
        return [y if call.time_major else y.swapaxes(0, 1), last[0], last[-1]]

    return converter.call(run, *given)


def _is_finite_array(weight: Value | np.ndarray) -> bool:
    return isinstance(weight, np.ndarray) and bool(np.isfinite(weight).all())


def _at_steps(x: Float[Array, "T B D"], steps: Int[Array, "T B"]) -> Float[Array, "T B D"]:
    """`x[steps[t, b], b]`."""
    rows = steps * x.shape[1] + jnp.arange(x.shape[1])
    return node("Gather", x.reshape(steps.size, x.shape[2]), rows, like=x)


RULES = {recurrence_p.name: _recurrence}
