"""JAX's primitives in ONNX Runtime, against JAX itself, on other sizes and values than exported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import nnlib as nn

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
MATRIX, KERNEL = RNG.normal(size=(4, 3)).astype("f"), RNG.normal(size=(2, 2, 6)).astype("f")


def draw(batch, time):
    """Floats `[batch, time, 4]` with ties, and integers `[batch, time]`, many out of range."""
    rng = np.random.default_rng([batch, time])
    x = rng.normal(size=(batch, time, 4)).round(1).astype("f")
    return x, rng.integers(-6, 7, (batch, time), np.int32)


def layout(x, i):
    b, t, _ = x.shape
    return {
        "reshape": x.reshape(-1, 2),
        "permuted reshape": lax.reshape(x, (4 * t, b), (2, 1, 0)),
        "slices": (x[:, 1:], x[:, ::2], x[:, -1], x[:, ::-1, 1::2], x[:, :3]),
        "pads": (lax.pad(x, 7.0, [(0, 0, 0), (2, -1, 1), (-1, 2, 2)]), jnp.pad(i > 0, 1)),
        "joined": (jnp.stack([i, -i], 1), jnp.tile(x, (1, 2, 1)), jnp.concatenate([i, i], 1)),
        "parted": (jnp.split(x, [1], 2), jnp.unstack(x, axis=2)),
        "sizes": (jnp.arange(t * t * b // 2), x.mean(1), jnp.full(2, (1 - t) // 3 + t % 3)),
        "made": (jnp.tril(jnp.ones((t, t))), jax.nn.one_hot(i, 3), x),
    }


def indexing(x, i):
    rows, at = jnp.arange(x.shape[0])[:, None], i[0, 0]
    table = jnp.asarray(MATRIX)
    window = jax.vmap(lambda row, start: lax.dynamic_slice(row, (start, 1), (1, 2)))
    return {
        "take": [jnp.take(table, i, 0, mode=mode) for mode in ("fill", "clip", "wrap")],
        "along": jnp.take_along_axis(x, i[..., None], 2),
        "two axes": (x[rows, i], x[rows, :, i], table[(i > 0).astype(jnp.uint8)]),
        "windows": (window(x, i[:, 0]), lax.dynamic_slice_in_dim(x, at, 2, 2)),
        "update": lax.dynamic_update_slice(x, x[:1, :1, :2] + 9, (at, i[-1, -1], at)),
        "set": (x.at[:, 0].set(1), x.at[:, :, at].set(i + 0.5, mode="clip")),
        "repeats": (
            table.at[i].add(x[..., :3]),
            table.at[i, 1].max(x[..., 0]),
            table.at[i].mul(-1),
        ),
        "mapped": jax.vmap(lambda row, index: row.at[index, 1:3].subtract(2))(x, i),
    }


def reductions(x, i):
    odd = jnp.select([i[..., None] > 2 * x + 4, x > 1.2, x < -1], [jnp.nan, jnp.inf, -jnp.inf], x)
    return {
        "totals": (x.sum((0, 2)), x.prod(2), i.sum(1), (i > 0).any(1), (i > -5).all(0)),
        "extremes": (odd.max(2), odd.min(1), odd.argmax(2), odd.argmin(1), (i > 0).argmax(1)),
        "running": (lax.cumsum(x, 1, True), lax.cummax(odd, 1), lax.cummin(i, 1, True)),
        "others": (lax.cumlogsumexp(x, 1), x.cumprod(2), jax.nn.log_softmax(x, 1, where=x < 1)),
        "sorts": (odd.sort(1), odd.argsort(2), lax.sort((i > 0, x[..., 0], i), num_keys=2)),
        "top": lax.top_k(x + 5, 2),
        "scatter": odd[0].at[i[0]].min(odd[-1]),
    }


def products(x, i):
    axes = "NWC", "WIO", "NWC"
    return {
        "dots": (x @ MATRIX, jnp.einsum("btd,bsd->sbt", x, x), jnp.einsum("btd,bt->d", x, i)),
        "convolution": lax.conv_general_dilated(x, KERNEL, [2], [(3, 2)], [2], [3], axes, 2),
        "max": lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2), (1, 2, 1), "SAME"),
        "sum": lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "VALID"),
    }


@jax.custom_jvp
def doubled(x):
    return 2 * x


@jax.custom_vjp
def halved(x):
    return x / 2


doubled.defjvp(lambda primals, tangents: (doubled(*primals), 2 * tangents[0]))
halved.defvjp(lambda x: (halved(x), None), lambda _, d: (d / 2,))


def control(x, i):
    def step(total, row):
        total = lax.cond(row.sum() > 0, jnp.add, jnp.subtract, total, row * x[:, 0])
        return total, (total @ MATRIX, row)

    def count_to(limit):
        return lax.while_loop(lambda n: n[0] < limit, lambda n: (n[0] + 2, n[1] * 2), (0, 1.0))

    def kernel(x):
        return jax.pure_callback(np.negative, jax.typeof(x), x)

    return {
        "scan": lax.scan(step, x[:, 0], x.swapaxes(0, 1)[1:], reverse=True),
        "counted": lax.fori_loop(0, x.shape[1], lambda t, total: total + x[:, t], x[:, 0]),
        "while": (count_to(i[0, 0]), jax.vmap(count_to)(i[:, 0])),
        "switch": [lax.switch(i[0, 0] % 3 + k, [jnp.sin, jnp.cos, abs], x) for k in (-1, 0, 1)],
        "calls": jax.checkpoint(doubled)(halved(lax.optimization_barrier(lax.stop_gradient(x)))),
        "platform": lax.platform_dependent(x, cpu=kernel, default=jnp.negative),
        "gradient": jax.grad(lambda x: jnp.tanh(doubled(x) @ MATRIX).sum())(x),
        "constants": jnp.linalg.inv(MATRIX[:3]) + jax.random.normal(jax.random.key(0), (3,)),
    }


@pytest.mark.parametrize("family", [layout, indexing, reductions, products, control])
def test_a_family_of_primitives_holds_at_other_sizes(family, assert_agree):
    function = jax.jit(family)
    model = nn.to_onnx(function, *draw(2, 3), shapes=["batch, time, _", "batch, time"])
    for sizes in (5, 6), (1, 1):
        assert_agree(model, function, *draw(*sizes), rtol=1e-5)


def test_arithmetic_keeps_its_digits_and_its_edge_cases(assert_agree):
    @jax.jit
    def function(x, i):
        unary = "sign", "log1p", "expm1", "logistic", "erfc", "rsqrt", "round", "is_finite", "tanh"
        binary = lax.max, lax.min, lax.div, lax.rem, lax.ne, lax.le
        return {
            "unary": {name: getattr(lax, name)(x) for name in unary},
            "binary": [each(v[:, None], v[None]) for each in binary for v in (x, i)],
            "powers": (x**0, x**-2, x**5, x**0.5, lax.exp2(x), jnp.round(x), i**3),
            "casts": (x.astype(int), x.astype(jnp.uint8), x.astype(bool), i.astype(jnp.int8)),
            "bits": (i & 6, ~i, (i > 0) ^ (x > 0), jnp.maximum(i > 0, x > 0), -i.astype("uint8")),
            "choices": (lax.select_n(i % 3, x, -x, 2 * x), lax.clamp(-1.0, x, 1.0)),
        }

    x = np.array([0, 1e-9, -1e-4, 0.5, -1, 1.9, 2.5, 6, -30, 3e9, np.inf, -np.inf, np.nan], "f")
    i = np.array([0, 1, -1, 2, -2, 3, 7, -7, 300, 2**24 + 1, -5, 2**31 - 1, -(2**31)], np.int32)
    model = nn.to_onnx(function, np.ones_like(x), np.ones_like(i), shapes="...")
    assert_agree(model, function, x, i, atol=1e-37, rtol=3e-5)  # XLA has no subnormals.


@settings(max_examples=6)
@given(data=st.data(), mode=st.sampled_from(["clip", "fill"]))
def test_any_gather_is_exported_with_the_scatter_that_is_its_gradient(assert_agree, data, mode):
    shape, axes = (3, 4, 5), data.draw(st.permutations(range(3)))
    mapped = tuple(axes[: data.draw(st.integers(0, 1))])
    indexed = tuple(axes[1 : data.draw(st.integers(2, 3))])
    sizes = [1 if a in mapped else data.draw(st.integers(1, shape[a])) for a in range(3)]
    collapsed = [a for a in range(3) if sizes[a] == 1 and a not in mapped]
    collapsed = tuple(a for a in collapsed if data.draw(st.booleans()))
    kept = 3 - len(mapped) - len(collapsed)
    offsets = tuple(sorted(data.draw(st.permutations(range(2 + kept)))[:kept]))
    numbers = lax.GatherDimensionNumbers(offsets, collapsed, indexed, mapped, (1,) * len(mapped))

    @jax.jit
    def function(x, indices):
        y, pull = jax.vjp(lambda x: lax.gather(x, indices, numbers, sizes, mode=mode), x)
        return y, pull(jnp.nan_to_num(y) + 1)

    rng = np.random.default_rng(sizes)
    x = rng.normal(size=shape).astype("f")
    indices = rng.integers(-1, 4, (2, shape[axes[0]], len(indexed)), np.int32)
    assert_agree(nn.to_onnx(function, x, 0 * indices, shapes="..."), function, x, indices)
