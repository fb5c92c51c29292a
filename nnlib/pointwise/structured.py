"""Tensors that stand for dense arrays without storing them, and `elementwise` over them."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cells.checks import is_integer, naming_errors
from nnlib.ops.checks import as_tuple, is_size
from nnlib.ops.indexing import bounded
from nnlib.pointwise.expressions import Expr, Input, evaluate_entries, in_order, scalar_type, trace
from nnlib.pointwise.rewrites import KEEPING_VALUES, rewrite
from nnlib.pointwise.rows import as_indices, group, keep_rows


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
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int):  # JAX multiplies for these, which is exact for x**2.
            return elementwise(lambda x: x**exponent, self)
        return elementwise(operator.pow, self, exponent)


@dataclass(frozen=True, eq=False)
class Fill(Structured):
    """The scalar `value` at every position of `shape`."""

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


@dataclass(frozen=True, eq=False)
class OneHot(Structured):
    """Zeros with `.at[index].set(value)`. `index` is an integer, or a tuple of them."""

    shape: tuple[int, ...]
    index: Any
    value: Any

    @naming_errors
    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.path) > self.ndim or any(np.shape(index) != () for index in self.path):
            raise ValueError(
                f"OneHot needs at most one scalar index for each axis of {self.shape}, "
                f"but got {self.index}."
            )
        for index, size in zip(self.path, self.shape, strict=False):
            as_indices("index", index, size)
        self._set(value=_as_entries(self.value))
        given, room = np.shape(self.value), self.shape[len(self.path) :]
        pairs = zip(reversed(given), reversed(room), strict=False)
        if len(given) > len(room) or any(size not in (1, needed) for size, needed in pairs):
            raise ValueError(f"OneHot needs a value that broadcasts to {room}, but got {given}.")

    @property
    def path(self) -> tuple[Any, ...]:
        return as_tuple(self.index)

    @property
    def entries(self) -> Any:
        return self.value

    def dense(self) -> Array:
        """The array that it stands for."""
        if not self.size:
            return jnp.zeros_like(self.value, shape=self.shape)
        found = [
            bounded(index, size) < size for index, size in zip(self.path, self.shape, strict=False)
        ]
        value = keep_rows(jnp.all(jnp.array(found)), jnp.asarray(self.value), else_nan=True)
        zeros = jnp.zeros_like(self.value, shape=self.shape)
        return zeros.at[self.path].set(value, mode="clip", wrap_negative_indices=False)


@dataclass(frozen=True, eq=False)
class Scatter(Structured):
    """Zeros of `shape`, with `rows[i]` added to row `indices[i]`. Repeated indices add up.

    `distinct` marks the form that `merged` gives: a vector of increasing indices, whose unused
    places at the end point past the last row and hold zeros.

    >>> print(nn.Scatter((4,), [3, 0, 3], [1.0, 5.0, 2.0]).dense())
    [5. 0. 0. 3.]
    """

    shape: tuple[int, ...]
    indices: Any
    rows: Any
    distinct: bool = field(default=False, kw_only=True)

    @naming_errors
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shape:
            raise ValueError("Scatter needs a shape with at least one axis, but got ().")
        if not self.distinct:
            self._set(indices=as_indices("indices", self.indices, self.shape[0]))
        self._set(rows=jnp.asarray(self.rows))
        needed = (*self.indices.shape, *self.shape[1:])
        if self.rows.shape != needed:
            raise ValueError(
                f"Scatter of shape {self.shape} with indices of shape {self.indices.shape} "
                f"needs rows of shape {needed}, but got {self.rows.shape}."
            )

    @property
    def entries(self) -> Array:
        return self.rows

    def dense(self) -> Array:
        """The array that it stands for."""
        indices, rows = (self.indices, self.rows) if self.distinct else self._flattened()
        return jnp.zeros_like(rows, shape=self.shape).at[indices].add(rows, mode="drop")

    def merged(self) -> "Scatter":
        """The same tensor with each index once, and its rows summed."""
        return self if self.distinct else merge_rows(self.shape, *self._flattened())

    def with_rows(self, rows: Array) -> "Scatter":
        """The tensor at the same indices whose merged form has these rows."""
        if self.distinct:
            return replace(self, rows=keep_rows(self.indices < self.shape[0], rows))
        groups = group(self._flattened()[0], self.shape[0])
        spread = keep_rows(groups.is_first, rows[groups.places])
        return replace(self, rows=spread.reshape(self.rows.shape))

    def _flattened(self) -> tuple[Array, Array]:
        """A vector of indices in range, and their rows. A bad index makes the nearest row NaN."""
        indices = jnp.ravel(self.indices).astype(int)
        rows = self.rows.reshape(indices.size, *self.shape[1:])
        rows = keep_rows(bounded(indices, self.shape[0]) < self.shape[0], rows, else_nan=True)
        return jnp.clip(indices, 0, self.shape[0] - 1), rows


def merge_rows(shape: tuple[int, ...], indices: Int[Array, " k"], rows: Array) -> Scatter:
    """A distinct `Scatter` of the rows, less those whose index is out of range."""
    groups = group(indices, shape[0])
    totals = jnp.zeros_like(rows, shape=(groups.indices.shape[0], *shape[1:]))
    totals = totals.at[groups.places].add(rows, mode="drop")
    return Scatter(shape, groups.indices, totals, distinct=True)


def dense(tree: Any) -> Any:
    """`tree` with each `Fill`, `OneHot` and `Scatter` replaced by the array that it stands for."""
    return jax.tree.map(lambda x: x.dense() if isinstance(x, Structured) else x, tree)


def elementwise(f: Callable[..., Any], *inputs: Any) -> Any:
    """Apply the scalar function `f` to each entry, keeping what structure is known to survive.

    >>> gradient = nn.Scatter((5,), [3, 3], [1.0, 2.0])
    >>> square = nn.elementwise(lambda x: x * x, gradient)
    >>> print(type(square).__name__, square.dense())
    Scatter [0. 0. 0. 9. 0.]
    >>> print(nn.elementwise(lambda x: x + 1, gradient))
    [1. 1. 1. 4. 1.]
    """
    named = {
        str(i): x if isinstance(x, Structured) else _as_entries(x) for i, x in enumerate(inputs)
    }
    shapes = [np.shape(x) for x in named.values()]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"elementwise needs shapes that broadcast, but got {shapes}.") from None
    expr = _express(f, named)
    used = {node.name: named[node.name] for node in in_order(expr) if isinstance(node, Input)}
    fills = {name: _stored(x) for name, x in used.items() if _is_uniform(x)}
    varying = {name: x for name, x in used.items() if name not in fills}

    if not varying and (not used or shape or any(isinstance(x, Fill) for x in used.values())):
        return Fill(_evaluate_now(expr, fills), shape)
    if _line_up(list(varying.values()), shape) and _keeps_zero(expr, varying, fills):
        match next(iter(varying.values())):
            case OneHot() as first:
                values = {name: x.value for name, x in varying.items()}
                return replace(first, value=evaluate_entries(expr, fills | values))
            case Scatter() as first:
                totals = {name: x.merged().rows for name, x in varying.items()}
                return first.with_rows(evaluate_entries(expr, fills | totals))
    return jnp.broadcast_to(evaluate_entries(expr, fills | dense(varying)), shape)


def _express(f: Callable[..., Any], inputs: Mapping[str, Any]) -> Expr:
    types = {name: scalar_type(_stored(x)) for name, x in inputs.items()}
    traced = trace(lambda scalars: f(*(scalars[name] for name in inputs)), types)
    if [result.shape for result in traced.types] != [()]:
        raise ValueError(f"elementwise needs f to return one scalar, but got {traced.types}.")
    return rewrite(traced.results, KEEPING_VALUES)[0]


def _line_up(tensors: Sequence[Any], shape: tuple[int, ...]) -> bool:
    """Whether all have `shape`, and are known at trace time to be zero outside the same places."""
    if not tensors or any(type(x) is not type(tensors[0]) or x.shape != shape for x in tensors):
        return False
    match first := tensors[0]:
        case Scatter():
            return all(_same(x.indices, first.indices) for x in tensors)
        case OneHot():
            paths = [x.path for x in tensors]
            return all(len(p) == len(first.path) and all(map(_same, p, first.path)) for p in paths)
    return False


def _same(a: Any, b: Any) -> bool:
    on_host = not isinstance(a, jax.Array) and not isinstance(b, jax.Array)
    return a is b or (on_host and np.array_equal(a, b))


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


def _as_entries(x: Any) -> Any:
    return jnp.asarray(x) if isinstance(x, list | tuple) else x
