"""Taking a PRNG key, typed or raw."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from cells.checks import Unmet, describe, is_key


def as_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """One typed key, from `jax.random.key` or the older `jax.random.PRNGKey`."""
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        raise Unmet("key to be one PRNG key, such as jax.random.key(0)", describe(key), TypeError)
    return key
