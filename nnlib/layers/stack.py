"""What the recurrent layers share: their settings, their state, and the checks of a call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from cells import Backend, Cell, RecurrentWeights
from cells.backends.choice import check_backend
from cells.backends.reference import Activations
from cells.checks import Unmet, check_rate, describe, naming_errors, outline, refuse_tuple
from cells.precision import wide_dtype
from cells.quantized import is_quantized
from cells.recur import backend_for
from cells.weights import Sizes, State, initial_state
from nnlib.layers.initial_weights import Recipe
from nnlib.layers.layer import (
    Initializer,
    Layer,
    as_input,
    check_init,
    check_single,
    setting,
)
from nnlib.layers.padding import ArrayOrList, as_array, as_mask
from nnlib.layers.sequences import as_batch, as_padding, merge_batch
from nnlib.layers.stack_calls import (
    INSPECT,
    run_sequences,
    run_step,
    unwrapped,
    warn_of_idle_dropout,
)


class Stack(Layer):
    """Layers of one cell. `weights` has an entry for each layer and direction, forward first."""

    weights: tuple[RecurrentWeights, ...]
    bidirectional: bool = setting(default=False)
    time_major: bool = setting(default=False)
    reverse: bool = setting(default=False)
    dropout: float = setting(default=0.0)
    recurrent_dropout: float = setting(default=0.0)
    zoneout: float = setting(default=0.0)
    remat: bool = setting(default=False)

    if TYPE_CHECKING:

        @property
        def cell(self) -> Cell: ...

    @naming_errors
    def __post_init__(self) -> None:
        self._check_settings()

    def _check_settings(self) -> None:
        for rate in "dropout", "recurrent_dropout", "zoneout":
            check_rate(rate, getattr(self, rate))
        if self.reverse and self.bidirectional:
            raise Unmet("reverse or bidirectional", "both")
        if isinstance(self.weights, tuple) and len(self.weights) % self.directions:
            raise Unmet("weights for both directions of each layer", f"{len(self.weights)} in all")

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def layers(self) -> int:
        return len(self.weights) // self.directions

    @property
    def input_size(self) -> int:
        return self.weights[0].input.shape[-2]

    @property
    def hidden_size(self) -> int:
        return Sizes.of(self.cell, self.weights[0]).width

    @property
    def heads(self) -> int:
        return Sizes.of(self.cell, self.weights[0]).heads

    @property
    def output_size(self) -> int:
        """The width of the outputs, which is that of `h` times the directions."""
        return self.directions * Sizes.of(self.cell, self.weights[0]).h

    @naming_errors
    def __call__(
        self,
        x: Float[ArrayLike, "*B T D"],
        state: Any = None,
        *,
        lengths: ArrayOrList = None,
        mask: ArrayOrList = None,
        reset: ArrayOrList = None,
        key: PRNGKeyArray | None = None,
        backend: str = "auto",
    ) -> tuple[Float[Array, "*B T output"], Any]:
        """Run over `[B, T, D]`, where B is any number of axes; return outputs and the last state.

        Args:
            state: Where to start, as `initial_state` or an earlier call returns it. Without B,
                all sequences share it.
            lengths: `[B]`, in 0..T. Later steps are dead: they keep the state and output zero, and
                what `x` holds there reaches no value and no gradient.
            mask: `[B, T]`, nonzero at live steps, in place of `lengths`. It may have holes.
            reset: `[B, T]`, nonzero at the first step of each separate sequence in a row.
            key: Turns on dropout and zoneout's noise.
            backend: "auto", or a back end's name, such as "xla" or "native"; see `backend_for`.
        """
        x = self._as_sequences(x)
        check_backend(backend)
        padding = as_padding(x.shape[:-1], lengths, mask, reset, self._time_axis)
        return run_sequences(self, x, state, padding, key, backend)

    @naming_errors
    def inspect(
        self,
        x: Float[ArrayLike, "*B T D"],
        state: Any = None,
        *,
        lengths: ArrayOrList = None,
        mask: ArrayOrList = None,
        reset: ArrayOrList = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Activations, ...]:
        """Every step's `h`, `memory` and activated `gates`, for each entry of `weights`.

        It takes a call's arguments, runs as a plain scan, and is differentiable.
        """
        x = self._as_sequences(x)
        padding = as_padding(x.shape[:-1], lengths, mask, reset, self._time_axis)
        found, _ = run_sequences(self, x, state, padding, key, INSPECT)
        return tuple(each._replace(gates=self._shown_gates(each.gates)) for each in found)

    @naming_errors
    def step(
        self,
        x: Float[ArrayLike, "*B D"],
        state: Any = None,
        *,
        mask: ArrayOrList = None,
        reset: ArrayOrList = None,
        key: PRNGKeyArray | None = None,
        backend: str = "auto",
    ) -> tuple[Float[Array, "*B output"], Any]:
        """One step of `[B, D]`, where B is any number of axes; return the output and the new state.

        The arguments are a call's, with `mask` and `reset` of shape `[B]`. The layer must run
        forwards only.
        """
        refuse_tuple("x", x)
        check_backend(backend)
        return run_step(self, as_array(x), state, as_mask(mask), as_array(reset), key, backend)

    def initial_state(self, batch_size: int | Sequence[int] | None = None) -> Any:
        """The state `[B, layers * directions, H]` that sequences start from; None drops B."""
        batch, dtype = as_batch(batch_size), wide_dtype(self.weights[0].input.dtype)
        if all(each.initial is None for each in self.weights):
            leading = *batch, len(self.weights)
            return self._to_state(initial_state(self.cell, self.weights[0], leading, dtype))
        states = [initial_state(self.cell, unwrapped(w), (*batch, 1), dtype) for w in self.weights]
        return self._to_state(jax.tree.map(lambda *parts: jnp.concatenate(parts, -2), *states))

    @naming_errors
    def backend_for(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> Backend:
        """The back end that `"auto"` takes for this call, and why."""
        x = self._as_sequences(x)
        x = jnp.moveaxis(x, 0, -2) if self.time_major else x
        rows = merge_batch(x, x.shape[:-2])
        rates = {"recurrent_dropout": self.recurrent_dropout, "zoneout": self.zoneout}
        cell, weights = self._cell_and_weights(0, x.dtype)
        return backend_for(cell, weights, rows, key=key, **rates)

    def _cell_and_weights(self, index: int, dtype: DTypeLike) -> tuple[Cell, RecurrentWeights]:
        """What runs for `weights[index]`, on input of `dtype`."""
        return self.cell, unwrapped(self.weights[index])

    def _to_state(self, parts: State) -> Any:
        """The state that users see, from the cell's `(h, memory)`."""
        return parts

    def _from_state(self, state: Any) -> State:
        """The inverse of `_to_state`."""
        return state

    def _to_learned(self, initial: State) -> Any:
        """`weights.initial`, from the cell's `(h, memory)`."""
        return initial

    def _shown_gates(self, gates: tuple[Array, ...]) -> tuple[Array, ...]:
        """The gates that `inspect` returns, from the cell's."""
        return gates

    @property
    def _time_axis(self) -> int:
        return 0 if self.time_major else -1

    def _as_sequences(self, x: Any) -> Array:
        check_single(self.weights[0].input, 2)
        x = as_input("x", x, self.input_size)
        if x.ndim < 2:
            batched = "[T, B, D]" if self.time_major else "[B, T, D]"
            raise Unmet(f"x of shape {batched} or [T, D]", describe(x))
        return x

    def _summary(self) -> list[str]:
        first, (_, *settings) = self.weights[0], super()._summary()
        matrices = first.input, first.recurrent, first.projection
        if first.input is None or any(getattr(m, "ndim", 0) < 2 for m in matrices if m is not None):
            return settings  # A tree of the layer's structure, such as one of shardings.
        optional = list(first._asdict().items())[3:]
        extras = [f"{name}={outline(tree)}" for name, tree in optional if tree is not None]
        extras += [f"heads={self.heads}"] * (self.heads > 1) + ["bias=False"] * (first.bias is None)
        sizes = [f"{self.input_size} → {self.hidden_size}", f"layers={self.layers}"]
        dtype = "int8" if is_quantized(first.input) else str(first.input.dtype)
        return [*sizes, *settings, *extras, dtype]

    @classmethod
    def _init(
        cls,
        key: PRNGKeyArray,
        input_size: int,
        hidden_size: int,
        own: dict[str, Any],
        peephole: bool = False,
        projection: int | None = None,
        /,
        *,
        layers: int = 1,
        heads: int = 1,
        layer_norm: bool = False,
        bias: bool = True,
        learn_initial_state: bool = False,
        init: Initializer | None = None,
        recurrent_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
        **settings: Any,
    ) -> Self:
        """Draw the weights. `own` holds the subclass's settings, and `settings` the user's."""
        name, h_size = cls.__name__, hidden_size if projection is None else projection
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "projection": h_size}
        check_init(dtype, layers=layers, heads=heads, **sizes)
        if hidden_size % heads or h_size % heads:
            raise Unmet(f"heads to divide hidden_size ({hidden_size}) and any projection", heads)
        empty = cls(weights=(), **own, **settings)
        if not empty.cell.recurrent and (heads > 1 or empty.recurrent_dropout):
            raise Unmet(
                "a recurrent matrix for heads or recurrent_dropout to act on", "a cell with none"
            )
        if empty.dropout and layers == 1:
            warn_of_idle_dropout(name)

        arrays = {"input": True, "recurrent": empty.cell.recurrent, "bias": bias}
        arrays |= {"gain": layer_norm, "peephole": peephole, "projection": projection}
        used = [field for field, is_used in arrays.items() if is_used]
        recipe, weights = Recipe(empty.cell, used, dtype, init, recurrent_init, bias_init), []
        for index in range(layers * empty.directions):
            size = input_size if index < empty.directions else empty.directions * h_size
            each = Sizes(size, hidden_size, h_size, heads)
            initial = empty._to_learned(recipe.initial(each)) if learn_initial_state else None
            weights.append(
                recipe.draw(jax.random.fold_in(key, index), each)._replace(initial=initial)
            )
        return cls(weights=tuple(weights), **own, **settings)
