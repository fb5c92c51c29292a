"""The recurrent layers under JAX's transformations."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import (
    assert_close,
    drawn,
    make,
    normal,
    random_like,
    random_state,
    scratch_bytes,
)

import nnlib as nn


def loss(layer, x, backend="auto", **arguments):
    result = layer(x, backend=backend, **arguments)
    return sum(jnp.sin(part).sum() for part in jax.tree.leaves(result))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize("time_major", [False, True])
def test_vmap_over_sequences_is_a_batch(time_major):
    layer, x = make("lstm", bidirectional=True, time_major=time_major), normal(3, 5, 3)
    lengths, state = jnp.array([5, 0, 2]), random_state(layer)

    def mapped(layer, x, state):
        return jax.vmap(lambda x, n: loss(layer, x, state=state, lengths=n))(x, lengths).sum()

    def batched(layer, x, state):
        states = jax.tree.map(lambda part: jnp.stack([part] * 3), state)
        x = x.swapaxes(0, 1) if time_major else x
        return loss(layer, x, "reference", state=states, lengths=lengths)

    got, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2))) for f in (mapped, batched))
    assert_close(got(layer, x, state), expected(layer, x, state))


def test_vmap_over_inputs_builds_no_weight_gradient_for_each_example():
    layer, x = make("lstm", 64, 64), normal(128, 2, 64)
    gradient = jax.grad(lambda layer, x: jax.vmap(partial(loss, layer))(x).sum())
    assert scratch_bytes(gradient, layer, x) < 128 * layer.weights[0].input.nbytes / 4


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("mapped", ["inputs", "weights"])
def test_vmap_of_gradients_equals_a_loop(mapped, backend):
    layers, xs = [random_like(make("gru"), seed, 0.5) for seed in range(3)], normal(3, 5, 3)
    each = partial(loss, backend=backend)
    gradient = jax.jit(jax.value_and_grad(each))
    if mapped == "inputs":
        got = jax.vmap(gradient, (None, 0))(layers[0], xs)
        assert_close(got, stack([gradient(layers[0], x) for x in xs]))
    else:
        expected = stack([gradient(layer, xs[0]) for layer in layers])
        assert_close(jax.vmap(gradient, (0, None))(stack(layers), xs[0]), expected)
        total = jax.grad(lambda layers: jax.vmap(each, (0, None))(layers, xs[0]).sum())
        assert_close(jax.jit(total)(stack(layers)), expected[1])


@pytest.mark.parametrize(
    ("kind", "batch", "remat", "backend"),
    [("lstm", 1, False, "auto"), ("gru", 2, True, "auto"), ("rnn", 2, False, "xla")],
)
def test_second_derivatives_equal_the_plain_scans(kind, batch, remat, backend):
    layer, x = make(kind, 2, 2, remat=remat), normal(batch, 3, 2)
    plain = type(layer)(weights=layer.weights)

    def both(layer, backend):
        f = partial(loss, backend=backend, lengths=[2, 3][:batch])
        penalty = jax.grad(lambda layer: jnp.sum(jax.grad(f, 1)(layer, x) ** 2))
        return jax.jit(lambda layer: (jax.hessian(f, 1)(layer, x), penalty(layer)))(layer)

    assert_close(both(layer, backend), both(plain, "reference"))


@pytest.mark.parametrize(
    "options", [{}, {"remat": True}, {"remat": True, "layer_norm": True, "zoneout": 0.3}], ids=str
)
def test_forward_mode_gives_the_slopes_of_reverse_mode(options):
    layer, x = make("lstm", bidirectional=True, **options), normal(2, 5, 3)
    x[1, 3:] = np.nan
    f, direction = partial(loss, lengths=[5, 3], key=jax.random.key(0)), random_like((layer, x), 5)

    @jax.jit
    def slopes(layer, x):
        pairs = zip(*map(jax.tree.leaves, (jax.grad(f, (0, 1))(layer, x), direction)), strict=True)
        by_jacobian = jnp.vdot(jax.jacfwd(f, 1)(layer, x) - jax.grad(f, 1)(layer, x), direction[1])
        forward = jax.jvp(f, (layer, x), direction)[1], jax.linearize(f, layer, x)[1](*direction)
        return sum(jnp.vdot(*pair) for pair in pairs), forward, by_jacobian

    expected, forward, difference = slopes(layer, x)
    assert_close((forward, difference), (expected, expected, 0), 2e-4)


def test_a_linearized_layer_transposes_to_its_gradient_also_when_mapped():
    layer, x, ds = make("gru"), normal(2, 3, 3), normal(5, 2, 3, 4)

    def pull(backend):
        push = jax.vmap(jax.linearize(lambda x: layer(x, backend=backend)[0], x)[1])
        return jax.linear_transpose(push, np.stack([x] * 5))(ds)

    assert_close(pull("auto"), pull("reference"))


def test_a_layer_is_differentiated_inside_scan_and_checkpoint():
    layer, chunks = make("gru"), normal(3, 2, 4, 3)

    def chunked(layer):
        body = jax.checkpoint(lambda state, x: layer(x, state)[::-1])
        return jax.lax.scan(body, layer.initial_state(2), chunks)[0].sum()

    def whole(layer):
        return layer(np.concatenate(chunks, axis=1))[1].sum()

    assert_close(*(jax.jit(jax.grad(f))(layer) for f in (chunked, whole)))


def test_remat_scratch_grows_as_the_square_root_of_the_length():
    def scratch(steps, remat):
        layer = make("lstm", 32, 32, remat=remat, reverse=True)
        x = jax.ShapeDtypeStruct((4, steps, 32), jnp.float32)
        return scratch_bytes(lambda f, x, d: jax.vjp(lambda f, x: f(x)[0], f, x)[1](d), layer, x, x)

    short, long = scratch(4_000, True), scratch(64_000, True)
    assert long < 5 * short and long < scratch(64_000, False) / 20


def test_a_precision_set_around_the_call_reaches_the_backward_pass():
    def strict(layer, x):
        with jax.default_matmul_precision("highest"):
            return loss(layer, x, "xla")

    with jax.default_matmul_precision("default"):
        text = jax.jit(jax.grad(strict)).lower(make("lstm"), normal(2, 3, 3)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 5 and all("HIGHEST" in line for line in products)


DECODER = drawn(nn.ConditionalGRU.init, 3, 4, 3)


@pytest.mark.parametrize(
    "call",
    [
        *(make(kind, bidirectional=True) for kind in ("lstm", "gru", "slstm")),
        make("lstm", remat=True),
        make("lstm", layer_norm=True),
        lambda x: make("gru").step(x[:, 0]),
        nn.Linear(weight=normal(3, 2), bias=normal(2)),
        lambda x: DECODER(x, None, DECODER.prepare(x[:, :2]))[1],
    ],
    ids=["lstm", "gru", "slstm", "remat", "layer_norm", "step", "linear", "decoder"],
)
def test_products_are_in_half_precision_on_a_tpu_and_not_on_a_cpu(call):
    gradient = jax.grad(lambda x: jax.tree.leaves(call(x))[0].astype("f").sum())
    traced = jax.jit(gradient).trace(normal(2, 20, 3, dtype=jnp.bfloat16))

    def half_products(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return len(re.findall(r"dot_general.*xbf16>\) -> tensor<\w+xf32>", text))

    assert half_products("tpu") > 0 == half_products("cpu")


def test_an_eager_call_compiles_once(caplog):
    layer = make("gru", hidden_size=7)
    layer(normal(2, 3, 3), lengths=[1, 2])
    with jax.log_compiles():
        random_like(layer, 3)(normal(2, 3, 3, seed=4), lengths=[3, 0])
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(("wrap", "remat"), [(partial, False), (jax.jit, False), (jax.jit, True)])
def test_a_cell_may_close_over_a_learned_number(wrap, remat):
    weights, x = make("rnn").weights, normal(2, 5, 3)

    def leaky(rate):
        cell = nn.Cell(lambda memory, new: (memory + rate * (new - memory),) * 2, ("tanh",))
        return loss(nn.Recurrent(weights=weights, cell=cell, remat=remat), x)

    value, slope = wrap(jax.value_and_grad(leaky))(0.5)
    assert_close(value, leaky(0.5))
    assert_close(slope, (leaky(0.51) - leaky(0.49)) / 0.02, 2e-3)
