"""Drawing a recurrent layer's first weights."""

from collections.abc import Collection, Mapping, Sequence

import jax
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from cells import RecurrentWeights
from nnlib.layers.layer import Initializer, draw, uniform


def initializers(
    hidden_size: int, init: Initializer | None, bias_init: Initializer | None, used: Collection[str]
) -> dict[str, Initializer]:
    """One for each field of `RecurrentWeights` that is required or `used`."""
    default = uniform(hidden_size)
    matrix = init or default
    required = {"input": matrix, "recurrent": matrix, "bias": bias_init or default}
    optional = {"peephole": default, "projection": matrix, "gain": jax.nn.initializers.ones}
    return required | {field: optional[field] for field in used}


def draw_weights(
    key: PRNGKeyArray,
    shapes: Sequence[Mapping[str, tuple[int, ...]]],
    rules: Mapping[str, Initializer],
    dtype: DTypeLike,
) -> tuple[RecurrentWeights, ...]:
    """A field's key does not depend on which others are used, nor on the stack's depth."""

    def draw_one(index: int, shapes: Mapping[str, tuple[int, ...]]) -> RecurrentWeights:
        split = jax.random.split(jax.random.fold_in(key, index), len(shapes))
        keys = dict(zip(shapes, split, strict=True))
        drawn = {name: draw(rule, keys[name], shapes[name], dtype) for name, rule in rules.items()}
        return RecurrentWeights(**drawn)

    return tuple(draw_one(index, each) for index, each in enumerate(shapes))
