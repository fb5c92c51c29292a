"""`@operator` makes a function's signature its contract, and each call one cached dispatch."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import AbstractArray, Array, Bool, Float, Integer, Num

from cells.checks import P, Unmet, naming_errors, refuse_tuple
from cells.precision import numpy_promotion, wide_dtype
from nnlib.ops.checks import Rule, check_key, check_shapes

Precision = Literal["wide", "promoted", "as given"]


def operator(
    precision: Precision = "wide", **rules: Rule
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Jit a function, and check its arguments against its annotations and `rules`.

    A parameter annotated as an array is traced, so other values do not recompile; the rest are
    static. Shapes and dtypes are checked while tracing. A rule runs at each call, on the Python or
    NumPy value of the parameter that it is named after.

    `Float` and `Num` arguments reach the function in their promoted dtype, which `Float` makes
    floating. "wide" also lifts half precision to float32 and rounds the result back, once.
    """

    def decorate(function: Callable[P, Array]) -> Callable[P, Array]:
        signature = inspect.signature(function)
        declared = signature.parameters.values()
        parameters = {each.name: Parameter.of(each) for each in declared}
        defaults = {each.name: each.default for each in declared}
        positional = [each.name for each in declared if each.kind != each.KEYWORD_ONLY]
        required = {each.name for each in declared if each.default is each.empty}
        static = [name for name, parameter in parameters.items() if parameter.is_static]

        def checked(**given: Any) -> Array:
            with numpy_promotion():
                return _run(function, parameters, precision, given)

        checked.__name__ = checked.__qualname__ = function.__name__
        # Inlined, a caller's Python settings stay constants that the compiler can fold.
        jitted = jax.jit(checked, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Array:
            given = dict(zip(positional, args, strict=False), **kwargs)
            names = given.keys()
            if len(given) < len(args) + len(kwargs) or not required <= names <= defaults.keys():
                return function(*args, **kwargs)  # Python's own TypeError says what is amiss.
            for name, value in given.items():
                if name in static or not isinstance(value, jax.Array):
                    given[name] = parameters[name].prepare(value)
            for name, rule in rules.items():
                if not isinstance(given.get(name), jax.Array | None):
                    rule(name, defaults | given)
            # Without a key there is nothing to compute, and a dispatch would copy x.
            if given.get("key", ...) is None:
                return checked(**given)
            # Like a primitive, it runs whole, so `jax_debug_nans` sees no NaN that it discards.
            with jax.disable_jit(False):
                return jitted(**given)

        return naming_errors(call)

    return decorate


@dataclasses.dataclass(frozen=True)
class Parameter:
    """What an annotation says: the shape pattern for each of jaxtyping's dtype families."""

    name: str
    patterns: dict[Any, str]
    is_sequence: bool
    is_static: bool

    @classmethod
    def of(cls, declared: inspect.Parameter) -> "Parameter":
        annotation = declared.annotation
        patterns = {
            option.dtype: option.dim_str
            for option in typing.get_args(annotation) or [annotation]
            if isinstance(option, type) and issubclass(option, AbstractArray)
        }
        is_sequence = bool(patterns) and typing.get_origin(annotation) is Sequence
        return cls(
            declared.name, {} if declared.name == "key" else patterns, is_sequence, not patterns
        )

    def prepare(self, value: Any) -> Any:
        """`value` in a form that `jax.jit` takes and caches well."""
        if self.is_static:
            return self._hashable(value)
        if self.is_sequence:
            return [self._array_like(each) for each in value]
        return self._array_like(value)

    def _hashable(self, value: Any) -> Any:
        if value is None or type(value) is int:
            return value
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, jax.Array):
            raise Unmet(f"{self.name} to be a static Python value", "a JAX array", TypeError)
        return tuple(map(self._hashable, value)) if isinstance(value, list | tuple) else value

    def _array_like(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | np.ndarray | np.generic | jax.Array):
            return value
        if hasattr(value, "_fields"):  # Such as a `Padded`. A plain tuple serves as a list does.
            refuse_tuple(self.name, value)
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value)
        array = np.asarray(value)
        return array.astype(int) if Integer in self.patterns and not array.size else array

    def shapes(self, value: Any) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """The name, shape and pattern of each array in `value`, whose dtype must suit."""
        if self.is_sequence and not len(value):
            raise Unmet(f"{self.name} to hold at least one array", "none")
        for position, array in enumerate(value if self.is_sequence else [value]):
            dtype = jnp.result_type(array)
            is_mask = Bool in self.patterns and dtype == jnp.bool_
            family = Bool if is_mask else next(iter(self.patterns))
            if family is Integer and not jnp.issubdtype(dtype, jnp.integer):
                raise Unmet(f"{self.name} to be of an integer type", dtype, TypeError)
            name = f"{self.name}[{position}]" if self.is_sequence else self.name
            yield name, np.shape(array), self.patterns[family]


def _run(
    function: Callable[..., Array],
    parameters: dict[str, Parameter],
    precision: Precision,
    given: dict[str, Any],
) -> Array:
    """Check the arrays among the `given` arguments, promote them, and apply `function`."""
    arrays = {
        name: list(given[name]) if parameter.is_sequence else given[name]
        for name, parameter in parameters.items()
        if parameter.patterns and given.get(name) is not None
    }
    if (key := given.get("key")) is not None:
        check_key(key)
    check_shapes(each for name in arrays for each in parameters[name].shapes(arrays[name]))
    if precision == "as given":
        return function(**given | arrays)

    numbers = {
        name: arrays[name] for name in arrays if parameters[name].patterns.keys() & {Float, Num}
    }
    at_least = float if any(Float in parameters[name].patterns for name in numbers) else int
    dtype = working = jnp.result_type(*jax.tree.leaves(numbers), at_least)
    if precision == "wide" and jnp.issubdtype(dtype, jnp.floating):
        working = wide_dtype(dtype)
    result = function(**given | jax.tree.map(lambda x: jnp.asarray(x, working), numbers))
    return result if working == dtype else result.astype(dtype)
