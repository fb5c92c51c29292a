"""`jax.default_matmul_precision` holds for code that is traced after the caller has left it."""

import jax
import jax.numpy as jnp
import pytest
from recurrent_oracle import normal

import nnlib as nn

KEY = jax.random.key(0)
X, LABELS = normal(2, 5, 4), jnp.zeros((2, 5), int)
CALLS = {
    "GRU": (nn.GRU.init(KEY, 4, 4), lambda gru: gru(X, backend="xla")[0]),
    "linear_attention": (X[..., None, :], lambda q: nn.linear_attention(q, q, q)[0]),
    "linear_cross_entropy": (
        nn.Linear.init(KEY, 4, 7),
        lambda linear: nn.linear_cross_entropy(linear, X, LABELS),
    ),
    "ConditionalGRU": (
        nn.ConditionalGRU.init(KEY, 4, 4, 4),
        lambda decoder: decoder(X, None, decoder.prepare(X))[1],
    ),
}
DERIVATIVES = {
    "grad": jax.grad,
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "jvp of jit": lambda f: lambda weights: jax.jvp(jax.jit(f), [weights], [weights]),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", CALLS)
def test_every_product_has_the_precision_that_the_call_was_made_under(name, derivative):
    weights, call = CALLS[name]

    def loss(weights):
        with jax.default_matmul_precision("highest"):
            return call(weights).sum()

    with jax.default_matmul_precision(None):
        traced = jax.jit(DERIVATIVES[derivative](loss)).trace(weights)
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and not [line for line in products if "HIGHEST" not in line]
