"""Running a state program over a tree of gradients, dense or row-sparse, as optax would."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Int, PyTree

from cells.precision import numpy_promotion, wide_dtype
from nnlib.layers.layer import Layer
from nnlib.pointwise import Scatter, dense
from nnlib.pointwise.equations import Equations
from nnlib.pointwise.programs import StateProgram
from nnlib.pointwise.rounding import fence, opaque_zero
from nnlib.pointwise.rows import put_rows, take_rows

if TYPE_CHECKING:
    from optax import GradientTransformationExtraArgs as Transformation

Setting = ArrayLike | Callable[[Array], ArrayLike]
SUPPLIED = ("gradient", "parameter")


class ProgramState(NamedTuple):
    """The number of steps taken, and for each carried slot a tree shaped like the parameters."""

    count: Int[Array, ""]  # type: ignore[assignment]
    slots: dict[str, PyTree]


def from_program(program: StateProgram, /, **slots: Setting) -> "Transformation":
    """An optimizer from a program that writes `update`, the amount to add to the parameter.

    It may read `gradient` and `parameter`. Each other slot is a keyword here: the initial value
    if the program writes it, and otherwise a number or a schedule, a function of the step count.

    >>> @nn.state_program
    ... def signum(s):
    ...     s.average = s.decay * s.average + (1 - s.decay) * s.gradient
    ...     s.update = -s.rate * jnp.sign(s.average)
    >>> optimizer = nn.optim.from_program(signum, average=0.0, decay=0.9, rate=0.5)
    >>> print(optimizer.update(jnp.array([3.0, -2.0]), optimizer.init(jnp.zeros(2)))[0])
    [-0.5  0.5]
    """
    return transformation(program, slots)


def transformation(
    program: StateProgram,
    slots: Mapping[str, Setting],
    *,
    storage: Mapping[str, DTypeLike | None] | None = None,
    masks: Mapping[str, Any] | None = None,
) -> "Transformation":
    """`from_program`, with more for the built-in optimizers.

    `storage` gives the dtype in which a carried slot is kept. `masks` says for a setting which
    parameters get it; the others get 0.
    """
    carried = _carried_slots(program, slots)
    settings = {name: value for name, value in slots.items() if name not in carried}
    reads_parameter = "parameter" in program.equations(jnp.float32, slots, SUPPLIED).reads

    def init(params: PyTree) -> ProgramState:
        def initial(name: str, parameter: Array) -> Array:
            dtype = (storage or {}).get(name)
            dtype = _working_dtype(parameter) if dtype is None else dtype
            return jnp.full_like(parameter, slots[name], dtype)  # type: ignore[arg-type]

        trees = {name: jax.tree.map(functools.partial(initial, name), params) for name in carried}
        return ProgramState(jnp.zeros((), jnp.int32), trees)

    def update(updates: PyTree, state: ProgramState, params: PyTree = None) -> tuple[Any, Any]:
        if params is None and reads_parameter:
            raise ValueError(f"{program.name} needs the parameters: update(grads, state, params).")
        gradients, structure = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
        per_leaf = structure.flatten_up_to  # type: ignore[attr-defined]
        now = {name: _scalar(program, name, value, state.count) for name, value in settings.items()}
        # For each slot, its value at each leaf.
        columns = {name: [value] * len(gradients) for name, value in now.items()}
        for name, mask in (masks or {}).items():
            chosen = per_leaf(spread_mask(mask, params))
            columns[name] = [None if keep is None else now[name] * keep for keep in chosen]
        if params is not None:
            columns["parameter"] = per_leaf(params)
        columns |= {name: per_leaf(state.slots[name]) for name in carried}

        merged = [g.merged() if isinstance(g, Scatter) else dense(g) for g in gradients]
        leaves = [{name: column[i] for name, column in columns.items()} for i in range(len(merged))]
        for leaf, gradient in zip(leaves, merged, strict=True):
            _check_gradient_shape(
                program, gradient, [leaf.get(name) for name in (*carried, "parameter")]
            )
        parts = [(g.indices, g.rows) if isinstance(g, Scatter) else (None, g) for g in merged]
        count, steps, written = _step(program, state.count, parts, leaves)

        pairs = zip(merged, steps, strict=True)
        steps = [g.with_rows(step) if isinstance(g, Scatter) else step for g, step in pairs]
        trees = {
            name: jax.tree.unflatten(structure, [leaf[name] for leaf in written])
            for name in carried
        }
        return jax.tree.unflatten(structure, steps), ProgramState(count, trees)

    return for_optax(init, update)


def for_optax(init: Any, update: Any) -> "Transformation":
    import optax

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def _carried_slots(program: StateProgram, slots: Mapping[str, Setting]) -> list[str]:
    """Check the slots, and return those that the program writes, which last between steps."""
    if not isinstance(program, StateProgram):
        raise TypeError(f"from_program needs a function under @state_program, but got {program!r}.")
    writes = program.equations(jnp.float32, slots, SUPPLIED).writes
    if "update" not in writes or "parameter" in writes:
        raise ValueError(
            f"An optimizer must write slot 'update' and leave 'parameter' to apply_updates, "
            f"but {program.name} writes {writes}."
        )
    for name, value in slots.items():
        if isinstance(value, Layer | Mapping | tuple | list):
            raise TypeError(
                f"{program.name} needs {name} to be a number or a schedule, but got a "
                f"{type(value).__name__}. The model goes to the optimizer's init."
            )
        if name in (*SUPPLIED, "update"):
            raise ValueError(f"The optimizer supplies slot {name!r}, so it takes no value for it.")
        if name in writes and callable(value):
            raise ValueError(f"{program.name} writes slot {name!r}, so it cannot be a schedule.")
    return [name for name in slots if name in writes]


def _scalar(program: StateProgram, name: str, setting: Setting, count: Array) -> Any:
    value = setting(count) if callable(setting) else setting
    if jnp.shape(value) != ():
        raise ValueError(f"{program.name} needs a scalar {name}, but got shape {jnp.shape(value)}.")
    return value


def spread_mask(mask: Any, params: PyTree) -> PyTree:
    """A boolean for each parameter. A layer of booleans is callable, yet is itself the mask."""
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
    return jax.tree.broadcast(mask(params) if is_function else mask, params)


def _check_gradient_shape(program: StateProgram, gradient: Any, arrays: list[Any]) -> None:
    for array in arrays if gradient is not None else ():
        if array is not None and jnp.shape(array) != getattr(gradient, "shape", ()):
            raise ValueError(
                f"{program.name} needs a gradient of its parameter's shape "
                f"{jnp.shape(array)}, but got {getattr(gradient, 'shape', ())}."
            )


def _working_dtype(*arrays: Any) -> Any:
    dtype = wide_dtype(*arrays)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"nn.optim needs real parameters and gradients, but got {dtype}.")
    return dtype


@functools.partial(jax.jit, static_argnums=0)
def _step(
    program: StateProgram, count: Array, gradients: list[Any], leaves: list[dict[str, Any]]
) -> tuple[Array, list[Any], list[dict[str, Any]]]:
    zero = opaque_zero()
    results = [
        (None, leaf) if gradient is None else _step_leaf(program, indices, gradient, leaf, zero)
        for (indices, gradient), leaf in zip(gradients, leaves, strict=True)
    ]
    count += (count < jnp.iinfo(count.dtype).max).astype(count.dtype)
    return count, [step for step, _ in results], [written for _, written in results]


# Jitted so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=0)
@numpy_promotion()
def _step_leaf(
    program: StateProgram,
    indices: Array | None,
    gradient: Array,
    leaf: dict[str, Array],
    zero: Array,
) -> tuple[Array, dict[str, Array]]:
    """The update, and the new value of each carried slot. With `indices`, of those rows only."""
    own = [gradient, leaf.get("parameter", gradient)]
    equations: Equations = program.equations(_working_dtype(*own), (), {*leaf, *SUPPLIED})
    slots = {
        name: x if indices is None or not jnp.ndim(x) else take_rows(x, indices)
        for name, x in leaf.items()
    }
    slots = {
        name: jnp.asarray(x, equations.dtype)
        for name, x in (slots | {"gradient": gradient}).items()
    }
    if "parameter" in slots:  # Decay would turn -inf, which may forbid a CRF's transition, to NaN.
        slots["parameter"] = jnp.where(slots["parameter"] == -jnp.inf, 0, slots["parameter"])
    written = equations.run(slots, zero, sealed=False)
    update = jnp.broadcast_to(written["update"], gradient.shape).astype(
        jnp.result_type(float, *own)
    )
    return fence(update, zero), {
        name: new.astype(leaf[name].dtype)
        if indices is None
        else put_rows(leaf[name], indices, new)
        for name, new in written.items()
        if name in leaf
    }
