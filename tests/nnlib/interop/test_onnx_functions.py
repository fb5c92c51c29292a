"""Whole models in ONNX Runtime: recurrent nodes, free sizes, names, and refusals."""

import functools
import importlib
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent_oracle import drawn

import cells
import nnlib as nn

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

FREE = "batch, time, ..."


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def flags(*shape, rate=0.6):
    return np.random.default_rng(shape).random(shape) < rate


def recurrences(model):
    return [n.op_type for n in model.graph.node if n.op_type in ("LSTM", "GRU", "RNN", "Loop")]


def axes(values):
    return {
        each.name: [size.dim_param or size.dim_value for size in each.type.tensor_type.shape.dim]
        for each in values
    }


def test_the_tagger_runs_at_other_batch_sizes_and_lengths(assert_agree, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    tagger = importlib.import_module("tagger")
    for size in "WORD_SIZE", "LETTER_SIZE", "SPELLING_SIZE", "HIDDEN_SIZE":
        monkeypatch.setattr(tagger, size, 8)
    words, letters = {"?": 0, "a": 1, "dog": 2}, {each: n for n, each in enumerate("?adogs")}

    def batch(*texts):
        ids = tagger.Vocabulary(words, letters, tags={})
        examples = [tagger.features(text.split(), ids) for text in texts]
        return next(iter(nn.buckets(examples, len(texts), key=jax.random.key(0)).once()))[1]

    scores = jax.jit(functools.partial(tagger.scores, drawn(tagger.init, 3, 6, 5, False)))
    model = nn.to_onnx(scores, batch("a dog", "dogs"))
    assert recurrences(model) == ["LSTM"] * 4
    assert len(nn.from_onnx(model)) == 4
    assert_agree(model, scores, batch("a sad dog goes gaga", "so", "a good dog"))
    assert_agree(model, scores, batch("extraordinarily so"))


def test_a_cell_may_gate_the_memory_that_it_returns(assert_agree):
    cell = nn.Cell(lambda c, z, o: (c := c + z, o * c), ("tanh", "sigmoid"))
    layer = drawn(nn.Recurrent.init, cell, 3, 4)
    assert_agree(nn.to_onnx(lambda x: layer(x), normal(2, 5, 3)), layer, normal(3, 4, 3))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True, "peephole": True}),
        (nn.GRU, {"layers": 2, "time_major": True, "dropout": 0.5, "recurrent_dropout": 0.5}),
        (nn.GRU, {"reset_after": False, "reverse": True, "remat": True}),
        (nn.RNN, {"activation": "relu", "reverse": True}),
        (nn.LSTM, {"activation": "relu", "gate_activation": "hard_sigmoid", "heads": 2}),
        (nn.GRU, {"bias": False, "learn_initial_state": True, "activation": None}),
    ],
)
def test_nodes_honour_any_mask_and_state_and_keep_nan_where_it_belongs(kind, options, assert_agree):
    layer = drawn(kind.init, 3, 4, **options)

    @jax.jit
    def function(x, mask, state):
        x, mask = (each.swapaxes(0, int(layer.time_major)) for each in (x, mask))
        return layer(x, state, mask=mask, backend="reference")

    state = jax.tree.map(lambda each: normal(*each.shape), layer.initial_state(4))
    example = normal(4, 6, 3), flags(4, 6), state
    model = nn.to_onnx(function, *example, shapes=[FREE, FREE, "batch, ..."])
    assert recurrences(model) == [kind.__name__] * len(layer.weights)

    @settings(max_examples=6)
    @given(seed=st.integers(0, 1000), rate=st.sampled_from([0.6, 0.2, 0, 1]))
    def check(seed, rate):
        rng = np.random.default_rng(seed)
        mask = rng.random((4, 6)) < rate
        x = np.where(mask[..., None], rng.normal(size=(4, 6, 3)), np.nan).astype("f")
        x[0, 3, 1] = np.nan
        assert_agree(model, function, x, mask, state)

    check()


def minimal(memory, forget, candidate):
    memory = forget * memory + (1 - forget) * candidate
    return memory, jnp.tanh(memory)


def test_what_no_node_computes_is_a_loop(assert_agree):
    lstm, gru = drawn(nn.LSTM.init, 3, 4, reverse=True), drawn(nn.GRU.init, 3, 4)
    others = [
        drawn(nn.LSTM.init, 3, 4, projection=2),
        drawn(nn.GRU.init, 3, 4, layer_norm=True),
        drawn(nn.RNN.init, 3, 4, zoneout=0.2),
        drawn(nn.Recurrent.init, nn.Cell(minimal, ("sigmoid", "tanh")), 3, 4),
    ]

    @jax.jit
    def function(x, mask):
        h = jnp.tile(x[:, 0, :2], 2)
        call = functools.partial(gru, backend="reference")
        return {
            "settings": [layer(x, mask=mask, backend="reference") for layer in others],
            "resets": lstm(x, mask=mask, reset=x[..., 0] > 0, backend="reference"),
            "mapped": jax.vmap(call)(x),
            "differentiated": jax.jvp(call, (x,), (x,)),
            "computed weights": jax.tree.map(lambda w: w * x[0, 0, 0], gru).step(x[:, 0]),
            "h is not the memory": cells.recur(cells.GRU, *gru.weights, x, (h, -h), backend="xla"),
        }

    model = nn.to_onnx(function, normal(2, 3, 3), flags(2, 3), shapes=FREE)
    assert set(recurrences(model)) == {"Loop"}
    assert_agree(model, function, normal(4, 6, 3), flags(4, 6))


def test_learned_states_parameters_batch_axes_and_inspection_are_exported(assert_agree):
    def update(memory, gate, x, *, decay):
        memory = jnp.cos(decay * gate) * memory + x
        return memory, memory

    parameters = {"decay": jax.nn.initializers.normal()}
    cell = nn.Cell(update, ("sigmoid", None), recurrent=(), parameters=parameters)
    own, linear = drawn(nn.Recurrent.init, cell, 3, 4), drawn(nn.Linear.init, 4, 2, bias=False)
    lstm = drawn(nn.LSTM.init, 3, 4, learn_initial_state=True, heads=2)

    @jax.jit
    def function(x, mask):
        return {
            "node": lstm(x, mask=mask, backend="reference"),
            "resets": lstm(x, mask=mask, reset=x[..., 0] > 0, backend="reference"),
            "no state": cells.recur(lstm.cell, *lstm.weights, x[0], backend="reference"),
            "inspected": lstm.inspect(x, mask=mask),
            "own": linear(own(x, mask=mask, backend="reference")[0]),
        }

    model = nn.to_onnx(function, normal(2, 2, 3, 3), flags(2, 2, 3), shapes="a, b, time, ...")
    assert sorted(recurrences(model)) == ["LSTM", *["Loop"] * 4]
    assert_agree(model, function, normal(3, 1, 5, 3), flags(3, 1, 5))


def test_a_scan_keeps_its_padding_and_resets(assert_agree):
    def step(x, state):
        h, count = jnp.tanh(state[0] + x), state[1] + 1
        return (h, count), (h, count)

    @jax.jit
    def function(x, lengths, reset):
        state = jnp.ones_like(x[:, 0]), jnp.zeros_like(lengths)
        return [
            nn.scan(step, state, x, lengths=lengths),
            nn.scan(step, state, x, lengths=lengths, reset=reset, reverse=True, remat=True),
        ]

    model = nn.to_onnx(function, normal(2, 3, 4), np.int32([3, 1]), flags(2, 3))
    for lengths in np.int32([[5, 0, 2], [0, 0, 0], [6, 1, 1]]):
        x = np.where(np.arange(5)[:, None] < lengths[:, None, None], normal(3, 5, 4), np.nan)
        assert_agree(model, function, x.astype("f"), lengths, flags(3, 5))


def test_an_encoder_and_decoder_have_separate_lengths_and_hide_no_bad_input(assert_agree, run):
    embed, encoder = drawn(nn.Embedding.init, 7, 3), drawn(nn.GRU.init, 3, 4)
    decoder = drawn(nn.ConditionalGRU.init, 3, 4, 4)

    @jax.jit
    def translate(source, lengths, target):
        memory, h = encoder(embed(source), lengths=lengths, backend="reference")
        attended, _ = decoder(embed(target), h[:, 0], decoder.prepare(memory, lengths))
        return attended.hidden @ jnp.pad(embed.table, [(0, 0), (0, 1)]).T

    ids = np.ones((2, 2), np.int64)
    model = nn.to_onnx(translate, ids, ids[0], ids)
    assert len({*map(str, axes(model.graph.input).values())}) == 3
    source, target = np.arange(20).reshape(4, 5) % 7, np.arange(12).reshape(4, 3) % 7
    source[1, 0], lengths = 7, np.array([3, 5, 6, 0])
    assert_agree(model, translate, source, lengths, target)
    assert list(np.isnan(run(model, source, lengths, target)[0]).all((1, 2))) == [0, 1, 1, 0]

    with pytest.raises(Exception, match="lengths needs axis 0 to be source_0"):
        run(model, source, lengths[:1], target)
    with pytest.raises(Exception, match="source_1 at least 1"):
        run(model, source[:, :0], lengths, target)


def test_a_layer_is_a_function_and_its_own_sizes_stay_fixed(assert_agree):
    # The batch size is 2, like each of the layer's sizes.
    layer = drawn(nn.LSTM.init, 2, 2, bidirectional=True, time_major=True)
    function = functools.partial(layer, backend="reference")
    model = nn.to_onnx(function, normal(3, 2, 2), nn.LSTMState(normal(2, 2, 2), normal(2, 2, 2)))
    state = ["x_1", 2, 2]
    assert axes(model.graph.input) == {"x": ["x_0", "x_1", 2], "state.h": state, "state.c": state}
    assert list(axes(model.graph.output)) == ["output.0", "output.1.h", "output.1.c"]
    assert_agree(model, function, normal(4, 1, 2), nn.LSTMState(normal(1, 2, 2), normal(1, 2, 2)))


def test_sizes_that_the_function_limits_must_be_given(assert_agree, run):
    def pairs(x):
        return x.reshape(x.shape[0], -1, 2)

    with pytest.raises(ValueError, match="any size in axis 1 of x.*shapes="):
        nn.to_onnx(pairs, np.ones((1, 4), np.int32))
    with pytest.raises(ValueError, match="any size in axis 0 of x"):
        nn.to_onnx(lambda x: x / len(x), normal(2, 3))
    model = nn.to_onnx(pairs, normal(1, 4), shapes="in, 2*n + 2")
    assert_agree(model, pairs, normal(3, 8))
    with pytest.raises(Exception, match=r"x needs axis 1 to be 2\*n \+ 2"):
        run(model, normal(3, 7))


def test_half_precision_is_widened(run):
    layer, linear = drawn(nn.GRU.init, 3, 4, dtype="bfloat16"), drawn(nn.Linear.init, 4, 2)
    function = jax.jit(lambda x: linear(layer(x, backend="reference")[0]))
    model = nn.to_onnx(function, normal(2, 5, 3).astype(jnp.bfloat16), shapes=FREE)
    assert recurrences(model) == ["GRU"]
    x = normal(3, 4, 3)
    np.testing.assert_allclose(run(model, x)[0], function(x), atol=1e-5, strict=True)


def test_float64_keeps_its_digits(assert_agree):
    with jax.enable_x64(True):
        layer = drawn(nn.LSTM.init, 3, 4, dtype="float64")
        function = jax.jit(lambda x, lengths: layer(x, lengths=lengths, backend="reference"))
        inputs = normal(2, 5, 3).astype(float), np.array([5, 2])
        model = nn.to_onnx(function, *inputs, shapes=[FREE, "batch"])
        assert_agree(model, function, *inputs, atol=1e-12)


def test_an_export_leaves_no_trace_in_this_thread_or_another():
    layer, x = drawn(nn.GRU.init, 3, 4), normal(2, 5, 3)
    before, seen = str(jax.make_jaxpr(layer)(x)), []

    def look():
        seen.append(str(jax.make_jaxpr(lambda x: cells.recur(cells.GRU, *layer.weights, x))(x)))

    def function(x):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return layer(x, backend="xla")

    assert recurrences(nn.to_onnx(function, x, shapes="...")) == ["GRU"]
    assert len(seen) == 2 and seen[0] == seen[1]
    assert str(jax.make_jaxpr(lambda x: layer(x))(x)).count("recurrent_node[") == 0
    assert str(jax.make_jaxpr(layer)(x)) == before


X = normal(2, 3)


@pytest.mark.parametrize(
    ("function", "examples", "error", "message"),
    [
        (lambda x: jax.lax.lgamma(x), [X], NotImplementedError, "'lgamma', at .*_functions.py"),
        (lambda x: abs(x * 1j), [X], NotImplementedError, "complex"),
        (lambda x: jax.random.uniform(jax.random.key(0), x.shape), [X], RuntimeError, "key=None"),
        (lambda x: x.sort(), [np.ones(2, np.uint32)], RuntimeError, "Runtime can run.*TopK"),
        (lambda x: x + (x.shape[0] == 2), [X], RuntimeError, "output is off by 1"),
        (lambda x: None, [X], ValueError, "returns arrays"),
        (lambda x, key: x, [X, jax.random.key(0)], TypeError, "key to hold"),
        (lambda x, rate: x, [X, 0.5], TypeError, "rate to be an array"),
        (lambda m, x: m(x), [nn.Linear(weight=X.T, bias=X[:, 0]), X], TypeError, "a layer in m"),
        (lambda x: x, [X, X], TypeError, "an example for each parameter"),
        (lambda x: x, [X[:0]], ValueError, "x to have entries"),
        (lambda x: x, [], TypeError, "example inputs"),
        ({}, [X], TypeError, "a function"),
    ],
)
def test_what_cannot_be_exported_is_named(function, examples, error, message):
    with pytest.raises(error, match=f"^to_onnx needs.*{message}"):
        nn.to_onnx(function, *examples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "a, b, c"}, "shapes that describe"),
        ({"shapes": "a * b, _"}, "some input's size"),
        ({"shapes": "a"}, "shapes that describe"),
        ({"lengths": True}, "among the examples"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.to_onnx(lambda x: x, X, **options)
