"""`nn.scan` against a loop that runs one row at a time, and never touches a dead step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from hypothesis import given
from hypothesis import strategies as st
from recurrent_oracle import assert_close, make, normal, random_state, scratch_bytes
from sharded_gradients import mesh_for, sharded_gradient

import nnlib as nn


def step(w, x, state, np=jnp):
    """It is infinite on a zero input or state, and on any step after a dead row has gone on."""
    fuel = state["fuel"] - 1
    h = np.tanh(state["h"] @ w + np.log(x["u"]) * w[0] + (w[1] / np.sqrt(fuel)[:, None]))
    return (h / x["u"], x["id"] + 1), {"h": h, "fuel": fuel}


def by_rows(w, x, state, mask, reset, reverse):
    outputs = np.zeros(x["u"].shape, w.dtype), np.zeros(mask.shape, int)
    last = jax.tree.map(np.copy, state)
    for b, live in enumerate(map(np.flatnonzero, mask)):
        order = -1 if reverse else 1
        for piece in np.split(live, np.flatnonzero(reset[b, live]))[::order]:
            row = {name: part[b : b + 1] for name, part in state.items()}
            for t in piece[::order]:
                y, row = step(w, {name: part[b : b + 1, t] for name, part in x.items()}, row, np)
                outputs[0][b, t], outputs[1][b, t] = y[0][0], y[1][0]
                last["h"][b], last["fuel"][b] = row["h"][0], row["fuel"][0]
    return outputs, last


def problem(mask):
    """Each row has fuel for its live steps only."""
    batch, steps = mask.shape
    u = np.where(mask[..., None], 0.5 + abs(normal(batch, steps, 3)), np.float32(np.nan))
    state = {"h": normal(batch, 3, seed=3), "fuel": np.float32(mask.sum(1) + 0.9)}
    return normal(3, 3, seed=4), u, state


def total(results):
    (y, _), last = results
    return (y**2).sum() + (last["h"] ** 2).sum() + last["fuel"].sum()


def run(w, u, state, **options):
    x = {"u": u, "id": jnp.ones(u.shape[:2], jnp.int32)}
    return nn.scan(partial(step, w), state, x, **options)


def loss(w, u, state, **options):
    return total(run(w, u, state, **options))


def gradient_by_complex_step(function, arguments):
    """Exact to rounding, since the derivative is the imaginary part and nothing is subtracted."""
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda a: a.astype(complex), arguments))
    gradients = [np.zeros(leaf.shape) for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        for index in np.ndindex(leaf.shape):
            leaf[index] += 1e-30j
            gradient[index] = function(*jax.tree.unflatten(tree, leaves)).imag * 1e30
            leaf[index] -= 1e-30j
    return gradients


@given(st.integers(1, 7), st.booleans(), st.booleans(), st.sampled_from(["mask", "reset", "both"]))
def test_values_and_gradients_equal_a_loop_over_live_steps(steps, reverse, remat, flags):
    rng = np.random.default_rng([steps, reverse, remat])
    mask = (rng.random((4, steps)) < [[0], [0.5], [0.7], [1]]) | (flags == "reset")
    reset = (rng.random((4, steps)) < 0.4) & (flags != "mask")
    options = {"mask": mask, "reset": reset}
    options = options if flags == "both" else {flags: options[flags]}

    def expected(w, u, state):
        x = {"u": u, "id": np.ones(mask.shape, int)}
        return by_rows(w, x, state, mask, reset, reverse)

    def both(*arguments):
        results = run(*arguments, reverse=reverse, remat=remat, **options)
        return total(results), results

    arguments = problem(mask)
    gradients, results = jax.jit(jax.grad(both, (0, 1, 2), has_aux=True))(*arguments)
    assert_close(results, expected(*jax.tree.map(np.float64, arguments)))
    assert results[0][1].dtype == jnp.int32
    assert_close(
        gradients, gradient_by_complex_step(lambda *a: total(expected(*a)), arguments), 1e-4
    )


def test_a_batch_with_no_live_step_keeps_its_state_and_has_no_gradient():
    w, u, state = problem(np.zeros((2, 3), bool))
    assert_close(run(w, u, state, lengths=[0, 0]), [np.zeros((2, 3, 3)), np.zeros((2, 3)), state])
    assert not jax.jit(jax.grad(loss))(w, u, state, lengths=jnp.zeros(2, int)).any()


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_batch_or_sequence_keeps_its_state(shape):
    w, u, state = problem(mask := np.ones(shape, bool))
    (y, _), last = run(w, u, state, mask=mask, reset=mask, remat=True)
    assert y.shape == (*shape, 3)
    assert_close(last, state)


def test_per_example_gradients_and_forward_mode_agree_with_the_gradient():
    mask = np.arange(4) < np.array([[0], [4], [2]])
    w, u, state = problem(mask)
    whole = partial(loss, u=u, state=state, mask=mask)
    rows = jax.tree.map(lambda a: a[:, None], (u, state, mask))
    each = jax.jit(jax.vmap(lambda u, s, mask: jax.grad(loss)(w, u, s, mask=mask)))(*rows)
    expected = jax.jit(jax.grad(whole))(w)
    assert not each[0].any()
    assert_close([each.sum(0), jax.jit(jax.jacfwd(whole))(w)], [expected] * 2)


def test_vmap_over_padded_batches_does_not_copy_the_weights():
    w, x = normal(7, 7), normal(5, 2, 4, 7)

    def last(x, lengths):
        return nn.scan(lambda x, h: (None, x + h @ w), x[:, 0], x, lengths=lengths)

    assert "[5,7,7]" not in str(jax.make_jaxpr(jax.vmap(last))(x, np.ones((5, 2), int)))


def test_scanning_a_layers_step_equals_the_layer():
    layer, x = make("lstm", layers=2), normal(3, 5, 3)
    state, lengths = random_state(layer, 3), [5, 0, 2]
    assert_close(nn.scan(layer.step, state, x, lengths=lengths), layer(x, state, lengths=lengths))


def test_keys_flags_and_half_precision_keep_their_types():
    def noisy(x, state):
        value, key = x
        return value * jax.random.uniform(key[0], (), value.dtype), (key, ~state[1])

    keys = jax.random.split(jax.random.key(0), (2, 3))
    x, state = (jnp.ones((2, 3), jnp.bfloat16), keys), (keys[:, 2], jnp.zeros(2, bool))
    y, (key, flag) = nn.scan(noisy, state, x, lengths=[1, 0])
    assert y.dtype == jnp.bfloat16 and (y != 0).sum() == 1
    assert key[0] == keys[0, 0] and key[1] == keys[1, 2] and flag.tolist() == [True, False]


def test_a_length_that_cannot_be_checked_gives_nan_in_its_row():
    y, last = nn.scan(
        lambda x, h: (x, x), jnp.zeros(3), jnp.ones((3, 2)), lengths=jnp.array([3, 1, -1])
    )
    assert np.isnan(y).all(1).tolist() == np.isnan(last).tolist() == [True, False, True]


def test_remat_needs_far_less_scratch():
    w, x = normal(64, 64), normal(4, 410, 1)

    def scratch(remat):
        def loss(w):
            step = lambda x, h: (None, jnp.tanh(h @ w + x))  # noqa: E731
            return nn.scan(step, jnp.ones((4, 64)), x, lengths=[410, 3, 0, 9], remat=remat)[1].sum()

        return scratch_bytes(jax.grad(loss), w)

    assert scratch(True) < scratch(False) / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [np.ones((2, 3)), np.ones((2, 4))]}, r"one B and one T, but got \[float32\[2, 3\]"),
        ({"x": None}, r"x to be arrays of shape \[B, T, ...\]"),
        ({"state": np.ones(3)}, r"the state to be arrays of shape \[2, ...\]"),
        ({"step": lambda x, h: h}, r"step to return \(output, state\), but got float32\[2, 4\]"),
        ({"step": lambda x, h: (h, x)}, r"a state like the given float32\[2, 4\]"),
        ({"step": lambda x, h: (x.sum(), h)}, r"each step's output to be arrays of shape \[2, "),
        ({"lengths": [4, 1]}, "lengths in 0..3"),
        ({"reset": [0, 1]}, r"reset of shape \[2, 3\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = {"step": lambda x, h: (x, h), "state": np.ones((2, 4)), "x": np.ones((2, 3))}
    with pytest.raises((ValueError, TypeError), match=f"^scan needs .*{message}"):
        nn.scan(**good | {"lengths": [3, 1]} | change)


def test_an_eager_call_compiles_once_and_still_sees_what_the_step_closes_over(caplog):
    def totals(weight):
        def step(x, total):
            return total, total + weight * x

        return nn.scan(step, start, x, lengths=[2])[1]

    x, start, weights = np.ones((1, 3), "f"), np.zeros(1, "f"), jax.device_put([1.0, 5.0])
    first = totals(weights[0])
    with jax.log_compiles():
        second = totals(weights[1])
    assert (first.item(), second.item()) == (2, 10) and "Compiling" not in caplog.text
    assert jax.grad(lambda weight: totals(weight)[0])(3.0) == 2


def check_sharded_gradients():
    mask = np.arange(5) < np.array([[0], [0], [5], [2]])
    w, *batch = *problem(mask), mask

    def masked(w, u, state, mask):
        return loss(w, u, state, mask=mask, reset=u[..., 0] > 1.5)

    expected = jax.jit(jax.grad(masked, (0, 1)))(w, *batch)
    for way in "auto", "explicit", "manual", "unchecked":
        with jax.set_mesh(mesh_for(way)):  # JAX needs it for the gradient of `step`'s product.
            assert_close(sharded_gradient(way, masked, w, *batch)[0], expected)


def test_a_sharded_batch_gives_the_same_gradients():
    run_python(__file__, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


if __name__ == "__main__":
    check_sharded_gradients()
