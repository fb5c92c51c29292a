import operator
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrent_oracle import OPTIMISED

import nnlib as nn
from nnlib.pointwise import rounding

DTYPES = [np.float32, np.float64, jnp.bfloat16, np.float16]
WRITTEN, READ = ["a", "b", "c"], ["x", "rate"]
POSITIONS = {slot: position for position, slot in enumerate(WRITTEN + READ)}
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]


@nn.state_program
def momentum(s):
    s.accumulator = s.decay * s.accumulator + s.gradient
    s.parameter = s.parameter - s.rate * s.accumulator


MOMENTUM = {"parameter": 0, "accumulator": 1, "gradient": 2, "decay": 3, "rate": 4}
NUMBERS = {"parameter": 1.0, "accumulator": 2.0, "gradient": 3.0, "decay": 0.5, "rate": 0.25}


def random_term(rng, depth):
    """A function of the slots, of a maker of constants and of a square root."""
    if depth == 0:
        slot = rng.choice(WRITTEN + READ)
        return lambda s, k, sqrt: getattr(s, slot)
    left, right = random_term(rng, depth - 1), random_term(rng, rng.integers(depth))
    op, constant = rng.choice(BINARY), float(rng.uniform(0.1, 2))
    return [
        lambda *args: op(left(*args), right(*args)),
        lambda *args: op(right(*args), left(*args)),
        lambda *args: -op(left(*args), right(*args)),
        lambda s, k, sqrt: op(left(s, k, sqrt), k(constant)),
        lambda s, k, sqrt: sqrt(left(s, k, sqrt) * left(s, k, sqrt) + k(constant)),
    ][rng.integers(5)]


def random_equations(seed):
    rng = np.random.default_rng(seed)
    terms = [(slot, random_term(rng, 2)) for slot in ["a", "b", "a", "c"]]

    def equations(s, k, sqrt):
        for slot, term in terms:
            setattr(s, slot, term(s, k, sqrt))
        s.b = s.b * s.x + s.c / s.rate

    return equations


def known_traps(s, k, sqrt):
    s.a = s.a * k(0.3) * k(0.7) + s.x * s.b + k(0.3) + k(0.7)
    s.b = s.rate / sqrt(s.b * s.b + k(1.0)) + s.a / s.rate + s.c / k(0.77)
    s.c = -(s.x - s.x) * s.rate


def assert_same_bits(actual, expected):
    actual, word = np.asarray(actual), f"uint{8 * expected.dtype.itemsize}"
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(actual.view(word)[numbers], expected.view(word)[numbers])


def check_against_numpy(all_equations, dtype):
    """Two steps of each program inside scan, inside jit with XLA's optimisations on."""
    rng = np.random.default_rng(0)
    start, xs = rng.uniform(0.5, 2, (3, 67)).astype(dtype), rng.normal(size=(2, 67)).astype(dtype)
    rate = dtype(0.77)

    def scan(equations, start, xs, rate):
        program = nn.state_program(lambda s: equations(s, float, jnp.sqrt))
        program = program.compile(dtype, **POSITIONS)
        return jax.lax.scan(lambda state, x: (program((*state, x, rate))[:3], None), start, xs)[0]

    run = jax.jit(lambda *args: [scan(e, *args) for e in all_equations], compiler_options=OPTIMISED)
    with jax.enable_x64(dtype == np.float64):
        results = run(tuple(start), xs, rate)

    for equations, result in zip(all_equations, results, strict=True):
        s = SimpleNamespace(**dict(zip(WRITTEN, start, strict=True)), rate=rate)
        with np.errstate(all="ignore"):
            for s.x in xs:
                equations(s, dtype, np.sqrt)
        for slot, actual in zip(WRITTEN, result, strict=True):
            assert_same_bits(actual, np.broadcast_to(getattr(s, slot), actual.shape))


@pytest.mark.parametrize("seed, dtype", list(enumerate(DTYPES)))
def test_random_programs_equal_numpy_bit_for_bit(seed, dtype):
    check_against_numpy([known_traps, *(random_equations([seed, i]) for i in range(2))], dtype)


def test_division_through_float64_equals_numpy_too(monkeypatch):
    monkeypatch.setattr(rounding, "_rounded_on_gpus_too", rounding._through_float64)
    check_against_numpy([known_traps], np.float32)

    root = nn.state_program(lambda s: setattr(s, "y", 1 / jnp.sqrt(s.x)))
    slopes = jax.vmap(jax.grad(lambda x: root(x=x)["y"]))(np.float32([1, 4]))
    np.testing.assert_array_equal(slopes, [-0.5, -0.0625])


def test_a_result_does_not_fuse_with_the_callers_arithmetic():
    a, b, c = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    product = nn.state_program(lambda s: setattr(s, "y", s.a * s.b))
    ours = jax.jit(lambda a, b, c: product(a=a, b=b)["y"] + c, compiler_options=OPTIMISED)
    assert_same_bits(ours(a, b, c), a * b + c)


def test_a_donated_state_is_updated_in_place():
    array = jax.ShapeDtypeStruct((100_000,), jnp.float32)
    step = jax.jit(momentum.compile(jnp.float32, **MOMENTUM), donate_argnums=0)
    compiled = step.lower((array, array, array, 0.9, 0.1)).compile(OPTIMISED)
    assert compiled.memory_analysis().temp_size_in_bytes < 1000


def test_numbers_are_evaluated_at_once_and_in_order():
    assert momentum(**NUMBERS) == {"accumulator": 4.0, "parameter": 0.0}


def test_only_the_written_positions_are_replaced():
    program = momentum.compile(jnp.float16, parameter=4, accumulator=0, gradient=2, decay=3, rate=3)
    state = program([2.0, "unrelated", 3.0, 0.5, np.float16(1)])
    assert state == (4.0, "unrelated", 3.0, 0.5, -1.0)
    assert state[0].dtype == state[4].dtype == jnp.float16


def test_numpy_constants_and_jax_functions_work_in_the_programs_dtype():
    @nn.state_program
    def program(s):
        s.y = jnp.where(s.x > 0, np.float32(0.3) * s.x * s.x, jax.nn.relu(-s.x))
        s.z = jnp.maximum(np.float32(0.3) * s.x, s.x)
        s.x = 0

    x, k = np.linspace(-2, 2, 33, dtype=np.float16), np.float16(0.3)
    written = program(x=x)
    assert_same_bits(written["y"], np.where(x > 0, k * x * x, abs(x)))
    assert_same_bits(written["z"], np.maximum(k * x, x))
    assert_same_bits(written["x"], np.zeros_like(x))


def test_a_program_prints_as_typed_assignments():
    assert str(momentum.compile(jnp.bfloat16, **MOMENTUM)).splitlines() == [
        "momentum(parameter=0, accumulator=1, gradient=2, decay=3, rate=4):",
        "    accumulator: bfloat16 = decay * accumulator + gradient",
        "    parameter: bfloat16 = parameter - rate * accumulator",
    ]


def swap_and_share(s):
    s.a, s.b = s.b, s.a
    shared = s.a - (s.b - s.c)
    s.c = shared * shared / (s.rate * s.x)
    s.a = s.c
    s.c = -(s.a + shared)


@pytest.mark.parametrize("seed", [None, *range(6)])
def test_the_printed_program_computes_what_the_equations_do(seed):
    equations = random_equations(seed) if seed is not None else lambda s, *_: swap_and_share(s)
    with jax.enable_x64(True):
        program = nn.state_program(lambda s: equations(s, float, jnp.sqrt))
        lines = str(program.compile(np.float64, **POSITIONS)).splitlines()[1:]
    slots = dict(zip(POSITIONS, np.random.default_rng(0).uniform(1, 2, 5), strict=True))
    expected = SimpleNamespace(**slots)

    with np.errstate(all="ignore"):
        equations(expected, float, np.sqrt)
        exec("\n".join(map(str.strip, lines)), {"sqrt": np.sqrt, "float64": np.float64}, slots)

    np.testing.assert_equal([slots[s] for s in WRITTEN], [getattr(expected, s) for s in WRITTEN])


def test_a_long_chain_of_shared_values_costs_only_its_length():
    @nn.state_program
    def doubling(s):
        x = s.x
        for _ in range(1100):
            x = x + x
        s.x = x

    assert len(str(doubling.compile(jnp.float32, x=0)).splitlines()) == 1101


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"rate": None}, ValueError, "reads slot 'rate', which is missing"),
        ({"speed": 5}, ValueError, "has no slot 'speed'"),
        ({"rate": -1}, ValueError, "position for slot 'rate', but got -1"),
        ({"rate": 1.5}, ValueError, "position for slot 'rate', but got 1.5"),
        ({"accumulator": 0}, ValueError, "'parameter' and 'accumulator' share position 0"),
        ({"rate": 1}, ValueError, "'accumulator' and 'rate' share position 1"),
        ({"rate": 5}, ValueError, "slot 'rate' at position 5, but the state has length 5"),
    ],
)
def test_bad_positions_are_named(change, error, message):
    positions = {slot: at for slot, at in (MOMENTUM | change).items() if at is not None}
    with pytest.raises(error, match=message):
        momentum.compile(jnp.float32, **positions)(tuple(NUMBERS.values()))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"gradient": np.ones(3, np.float16)}, TypeError, "'gradient'.*float32, but got float16"),
        ({"gradient": np.ones(3, np.int32)}, TypeError, "'gradient'.*but got int32"),
        ({"gradient": None}, TypeError, "'gradient'.*but got NoneType"),
        ({"gradient": np.ones((2, 3), np.float32)}, ValueError, r"'accumulator' of shape \(3,\)"),
        ({"rate": np.ones(4, np.float32)}, ValueError, r"'parameter'.*'rate': \(4,\)"),
    ],
)
def test_bad_values_are_named(change, error, message):
    ones = np.ones(3, np.float32)
    slots = NUMBERS | {"parameter": ones, "accumulator": ones} | change
    with pytest.raises(error, match=message):
        momentum(**slots)
    with pytest.raises(error, match=message):
        momentum.compile(jnp.float32, **MOMENTUM)(tuple(slots.values()))


def test_a_python_branch_names_its_slot():
    @nn.state_program
    def branching(s):
        x = s.x
        s.x = x if s.rate > 0 else -x

    with pytest.raises(TypeError, match="branches on slot 'rate' in Python"):
        branching(x=1.0, rate=1.0)


def test_what_a_program_cannot_do_is_refused():
    copy = nn.state_program(lambda s: setattr(s, "y", s.x))
    with pytest.raises(ValueError, match="writes slot 'y', which is missing"):
        copy.compile(jnp.float32, x=0)
    with pytest.raises(TypeError, match="floating dtype, but got int32"):
        copy.compile(jnp.int32, x=0, y=1)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        copy.compile(jnp.float64, x=0, y=1)
    with pytest.raises(ValueError, match="each entry of slot 'x'"):
        nn.state_program(lambda s: setattr(s, "x", s.x * np.ones(2)))(x=1.0)
