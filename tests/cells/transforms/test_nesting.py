"""JAX's transformations, nested up to three deep around a layer, against the plain scan.

Each maps a function `f(layer, x, choice)`, whose result is shaped like `x`, to another such.
To run every nesting, which takes about an hour of one core:

JAX_NUM_CPU_DEVICES=2 PYTHONPATH=tests python tests/cells/transforms/test_nesting.py 0 2000
"""

import itertools
import random
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from child_process import run_python
from jax import lax
from random_jobs import cpu_kernels
from recurrent_oracle import make, normal, random_like


def direction(tree):
    return jax.tree.map(lambda a: jnp.cos(3 * lax.stop_gradient(a)), tree)


def summary(layer):
    """One number that every weight's gradient moves."""
    return sum(jnp.vdot(leaf, random_like(leaf)) for leaf in jax.tree.leaves(layer)) / 10


def grad(f):
    def transformed(layer, x, choice):
        loss = jax.value_and_grad(lambda *a: jnp.sin(f(*a, choice)).mean(), (0, 1))
        value, (d_layer, d_x) = loss(layer, x)
        return value + summary(d_layer) + d_x

    return transformed


def jvp(f):
    def transformed(layer, x, choice):
        return sum(jax.jvp(lambda *a: f(*a, choice), (layer, x), direction((layer, x)))) / 2

    return transformed


def vmap(position, second, f):
    """Map one argument, over itself and a `second` value."""

    def transformed(*arguments):
        axes = [0 if n == position else None for n in range(3)]
        arguments = list(arguments)
        arguments[position] = jax.tree.map(lambda a: jnp.stack([a, second(a)]), arguments[position])
        ys = jax.vmap(f, axes)(*arguments)
        return ys[0] - ys[1] / 2

    return transformed


def branches(f, layer, x, choice):
    """The first two save arrays of equal sizes and other meanings, which `cond` then shares."""
    return [
        lambda: f(layer, x, choice),
        lambda: f(layer, x.swapaxes(0, 1), choice).swapaxes(0, 1),
        lambda: jnp.tanh(x),
    ]


def scan(f):
    def transformed(layer, x, choice):
        return lax.scan(lambda x, _: (f(layer, x, choice),) * 2, x, length=2)[1].mean(0)

    return transformed


def while_loop(f):
    def transformed(layer, x, choice):
        body = lambda now: (now[0] + 1, f(layer, now[1], choice))  # noqa: E731
        return lax.while_loop(lambda now: now[0] <= choice, body, (0, x))[1]

    return transformed


def shard_map(f):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    specs = jax.P(), jax.P("batch"), jax.P()
    return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P("batch"))


TRANSFORMS = {
    "jit": jax.jit,
    "grad": grad,
    "jvp": jvp,
    "vmap_weights": partial(vmap, 0, lambda w: -w / 2),
    "vmap_inputs": partial(vmap, 1, jnp.cos),
    "vmap_predicates": partial(vmap, 2, lambda choice: 1 - choice),
    "scan": scan,
    "cond": lambda f: lambda *a: lax.cond(a[2] > 0, *branches(f, *a)[:2]),
    "switch": lambda f: lambda *a: lax.switch(a[2], branches(f, *a)),
    "while_loop": while_loop,
    "checkpoint": jax.checkpoint,
    "shard_map": shard_map,
}


def is_allowed(names):
    """JAX cannot reverse a `while_loop`, nor map one mesh axis twice. Names go outermost first."""
    reverses_a_loop = "grad" in names and "while_loop" in names[names.index("grad") :]
    return not reverses_a_loop and names.count("shard_map") < 2


NESTINGS = [
    names
    for depth in (1, 2, 3)
    for names in itertools.product(TRANSFORMS, repeat=depth)
    if is_allowed(names)
]
random.Random(0).shuffle(NESTINGS)
# These have gone wrong before, so every sample starts with them.
ONCE_WRONG = [
    ("vmap_predicates", "grad", "cond"),
    ("grad", "grad", "scan"),
    ("jvp", "scan", "grad"),
    ("grad", "shard_map", "vmap_inputs"),
]
NESTINGS[:0] = ONCE_WRONG
EXTRAS = [{}, {}, {}, {"learn_initial_state": True}, {"heads": 3, "bias": False}, {"zoneout": 0.2}]


def call(backend, flags, layer, x, choice):
    positions = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2])
    given = {"mask": positions % 4 != 1, "reset": positions % 3 == 2}
    outputs, state = layer(x, backend=backend, **{name: given[name] for name in flags})
    return outputs + jax.tree.leaves(state)[0].mean()


def check(seed):
    names, rng = NESTINGS[seed % len(NESTINGS)], random.Random(seed)
    backend = "auto" if seed < len(ONCE_WRONG) else rng.choice(["auto", "auto", "native", "xla"])
    settings = {name: rng.random() < 0.25 for name in ("reverse", "time_major", "remat")}
    kind, extra = rng.choice(["lstm", "gru", "rnn", "scattered", "decaying"]), rng.choice(EXTRAS)
    extra = {} if kind == "decaying" and "heads" in extra else extra
    layer = make(kind, 3, 3, **settings, **extra)
    flags = [name for name in ("mask", "reset") if rng.random() < 0.5]
    x, choice = normal(2, 4, 3, seed=seed), np.int32(rng.randrange(2))
    print(seed, names, backend, layer, flags, flush=True)

    def lowered(backend, layer):
        f = partial(call, backend, flags)
        for name in reversed(names):
            f = TRANSFORMS[name](f)
        return jax.jit(f).lower(layer, x, choice)

    plain, program = replace(layer, remat=False), lowered(backend, layer)
    expected = lowered("reference", plain).compile()(plain, x, choice)
    got = program.compile()(layer, x, choice)
    # Third derivatives through two scans gather a few hundred roundings.
    np.testing.assert_allclose(got, expected, atol=2e-4 * np.abs(expected).max(), equal_nan=False)
    required, allowed = expected_kernels(names, backend)
    assert required <= cpu_kernels(program) <= allowed


def expected_kernels(names, backend):
    """The backward kernel makes a first gradient, but "auto" may leave a mapped one to xla."""
    if backend == "xla":
        return set(), set()
    derivatives = [n for n, name in enumerate(names) if name in ("grad", "jvp")]
    if not derivatives or names[derivatives[-1]] == "jvp":
        return {"forward"}, {"forward"}
    is_per_example = {"vmap_inputs", "vmap_predicates"} & set(names[: derivatives[-1]])
    both = {"forward", "backward"}
    return {"forward"} if is_per_example and backend == "auto" else both, both


@pytest.mark.cpu_kernel
@pytest.mark.parametrize(
    ("start", "stop"),
    [(0, len(ONCE_WRONG)), pytest.param(len(ONCE_WRONG), 24, marks=pytest.mark.slow)],
)
def test_a_sample_of_nestings_equals_the_plain_scan(start, stop):
    printed = run_python(__file__, start, stop, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert len(printed.splitlines()) == stop - start


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
        if seed % 50 == 49:
            jax.clear_caches()
