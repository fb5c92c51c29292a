"""Arithmetic on tensors that stand for dense arrays. `sparse.py` has `OneHot` and `Scatter`."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cells.checks import is_integer
from nnlib.ops.checks import as_tuple, is_size
from nnlib.pointwise.expressions import (
    Expr,
    Input,
    evaluate_entries,
    scalar_type,
    topological_order,
    trace,
)
from nnlib.pointwise.rewrites import KEEPING_VALUES, rewrite


def _operator(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: elementwise(op, *inputs)


def _reflected(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: elementwise(op, other, self)


class Structured:
    """Deliberately no pytree: `tree.map` sees one leaf, and so can never scale the indices.

    Operators go through `elementwise`, and `jax.numpy` functions take the dense array or refuse.
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if not all(map(is_size, as_tuple(self.shape))):
            raise ValueError(f"{type(self).__name__} needs sizes ≥ 0, but got {self.shape!r}.")
        self._set(shape=tuple(int(n) if is_integer(n) else n for n in as_tuple(self.shape)))

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    @property
    def entries(self) -> Any:
        """The numbers that are stored."""
        raise NotImplementedError

    def dense(self) -> Array:
        """The array that this stands for."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.entries)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def astype(self, dtype: Any) -> Any:
        """The same structure, with its values in `dtype`."""
        return elementwise(lambda x: x.astype(dtype), self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__} has no attribute {name!r}. For code that needs an array, such "
            "as some of optax, convert it with nn.dense; nn.optim takes it as it is."
        )

    def __jax_array__(self) -> Array:
        return self.dense()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.dense(), dtype)

    def __bool__(self) -> bool:
        return bool(self.dense())

    __array_priority__ = 100  # NumPy's operators defer to the reflected ones here.
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)
    __add__, __radd__ = _operator(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _operator(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _operator(operator.mod), _reflected(operator.mod)
    __rpow__ = _reflected(operator.pow)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int):  # JAX multiplies for these, which is exact for x**2.
            return elementwise(lambda x: x**exponent, self)
        return elementwise(operator.pow, self, exponent)


class Sparse(Structured):
    """Zero outside a few places, so a function that keeps zero need only be applied there."""

    def _has_places_of(self, other: object) -> bool:
        """Whether their places are known to be the same at trace time."""
        raise NotImplementedError

    def _values(self) -> Any:
        """The value at each distinct place."""
        raise NotImplementedError

    def _with_values(self, values: Array) -> "Sparse":
        """The tensor with the same places, and these `_values`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Fill(Structured):
    """The scalar `value` at every position of `shape`.

    >>> print(nn.Fill(2.0, (3,)).dense())
    [2. 2. 2.]
    """

    value: Any
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.shape(self.value) != ():
            raise ValueError(f"Fill needs a scalar, but got shape {np.shape(self.value)}.")

    @property
    def entries(self) -> Any:
        return self.value

    def dense(self) -> Array:
        """The array that it stands for."""
        return jnp.full(self.shape, self.value)


def dense(tree: Any) -> Any:
    """`tree` with each `Fill`, `OneHot` and `Scatter` replaced by the array that it stands for."""
    return jax.tree.map(lambda x: x.dense() if isinstance(x, Structured) else x, tree)


def elementwise(f: Callable[..., Any], *inputs: Any) -> Any:
    """Apply the scalar function `f` to each entry, keeping what structure is known to survive.

    `inputs` are `Fill`s, `OneHot`s, `Scatter`s, arrays and numbers, which broadcast. Fills give a
    `Fill`. Scatters or one-hots with the same indices give their own kind, if `f` maps zeros to
    zero. In doubt the result is an array.

    >>> gradient = nn.Scatter((5,), [3, 3], [1.0, 2.0])
    >>> square = nn.elementwise(lambda x: x * x, gradient)
    >>> print(type(square).__name__, square.dense())
    Scatter [0. 0. 0. 9. 0.]
    >>> print(nn.elementwise(lambda x: x + 1, gradient))
    [1. 1. 1. 4. 1.]
    """
    named = {
        str(i): x if isinstance(x, Structured) else as_entries(x) for i, x in enumerate(inputs)
    }
    shapes = [np.shape(x) for x in named.values()]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"elementwise needs shapes that broadcast, but got {shapes}.") from None
    expr = _express(f, named)
    used = {
        node.name: named[node.name] for node in topological_order(expr) if isinstance(node, Input)
    }
    fills = {name: _stored(x) for name, x in used.items() if _is_uniform(x)}
    varying = {name: x for name, x in used.items() if name not in fills}

    if not varying and (not used or shape or any(isinstance(x, Fill) for x in used.values())):
        return Fill(_evaluate_now(expr, fills), shape)
    if _share_places(list(varying.values()), shape) and _keeps_zero(expr, varying, fills):
        values = {name: x._values() for name, x in varying.items()}
        return next(iter(varying.values()))._with_values(evaluate_entries(expr, fills | values))
    return jnp.broadcast_to(evaluate_entries(expr, fills | dense(varying)), shape)


def _express(f: Callable[..., Any], inputs: Mapping[str, Any]) -> Expr:
    types = {name: scalar_type(_stored(x)) for name, x in inputs.items()}
    traced = trace(lambda scalars: f(*(scalars[name] for name in inputs)), types)
    if [result.shape for result in traced.types] != [()]:
        raise ValueError(f"elementwise needs f to return one scalar, but got {traced.types}.")
    return rewrite(traced.results, KEEPING_VALUES)[0]


def _share_places(tensors: Sequence[Any], shape: tuple[int, ...]) -> bool:
    """Whether all have `shape`, and are known at trace time to be zero outside the same places."""
    return bool(tensors) and all(
        isinstance(x, Sparse) and x.shape == shape and x._has_places_of(tensors[0]) for x in tensors
    )


def _keeps_zero(expr: Expr, sparse: Mapping[str, Any], fills: Mapping[str, Any]) -> bool:
    """Whether f(0, ..., 0) is known to be 0. With a traced factor it is not: that may be NaN."""
    with jax.ensure_compile_time_eval():
        zeros = {name: np.zeros((), x.dtype) for name, x in sparse.items()}
        value = evaluate_entries(expr, {**fills, **zeros})
        return not isinstance(value, jax.core.Tracer) and value.dtype != bool and value.item() == 0


def _evaluate_now(expr: Expr, scalars: Mapping[str, Any]) -> Array:
    """Known values stay known under `jit`, so that later rewrites can use them."""
    with jax.ensure_compile_time_eval():
        return evaluate_entries(expr, scalars)


def _is_uniform(x: Any) -> bool:
    return isinstance(x, Fill) or (not isinstance(x, Structured) and np.shape(x) == ())


def _stored(x: Any) -> Any:
    return x.entries if isinstance(x, Structured) else x


def as_entries(x: Any) -> Any:
    return jnp.asarray(x) if isinstance(x, list | tuple) else x
