"""Every public function, and its gradient, under each of JAX's global modes.

Two runs that share no mode must agree. Each function's own tests vouch for the value.
"""

import contextlib
import inspect
import re
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import operator_oracles
import pytest
from recurrent_oracle import assert_close, drawn, make, normal

import cells
import nnlib as nn

pytestmark = pytest.mark.modes

KEY, X = jax.random.key(0), normal(2, 5, 3)


def lengths(x):
    return x.shape[1] - jnp.arange(x.shape[0], dtype=jnp.int32) % 2


def flags(x):
    return (x[..., 0] < 0.5).astype(jnp.int32)


def half(x):
    return x.astype(jnp.bfloat16)


def recurrent(layer, cast=lambda x: x, **arguments):
    """Its weights are constants, because the table varies the sizes of its arrays."""
    return lambda x: layer(cast(x), lengths=lengths(x), reset=x[..., 1] > 0, key=KEY, **arguments)


def scanned(x):
    flags = {"lengths": lengths(x), "reset": x[..., 1] > 0}
    return nn.scan(lambda x, h: (half(h), jnp.tanh(x + h)), x[:, 0], x, remat=True, **flags)


def decode(search, x, **settings):
    def step(tokens, state, table):
        return table[tokens] + state, state

    found = search(
        step,
        jax.lax.stop_gradient(x[:, 0]),
        context=jnp.eye(3, dtype=x.dtype),
        bos=1,
        eos=0,
        max_length=3,
        **settings,
    )
    return *found, x


def attend(x, **padding):
    return nn.linear_attention(x, x, half(x), log_decay=-(x[..., 0] ** 2), **padding)


def optimize(optimizer, x):
    weights = {"whole": x, "half": half(x)}
    updates, state = optimizer.update(weights, optimizer.init(weights), weights)
    return nn.apply_updates(weights, updates), state


def sparse_step(x):
    model, optimizer = nn.Embedding(table=x[0], sparse=True), nn.optim.adam(0.1)
    _, gradient = nn.value_and_grad(lambda model: model(flags(x)).sum())(model)
    gradient, _ = nn.optim.clip_by_global_norm(1.0).update(gradient, None)
    return nn.apply_updates(model, optimizer.update(gradient, optimizer.init(model))[0])


@nn.state_program
def leak(s):
    s.update = jnp.where(s.gradient > 0, s.gradient / s.rate, 0)


def decoder(x, cast=lambda x: x):
    source = DECODER.prepare(cast(x), lengths(x))
    return DECODER(cast(x), None, source, mask=flags(x)), DECODER.step(cast(x[:, 0]), None, source)


GRU, LSTM = (
    make("gru", layers=2, bidirectional=True, dropout=0.5),
    make("lstm", recurrent_dropout=0.5),
)
ELABORATE = make("lstm", peephole=True, projection=2, layer_norm=True, zoneout=0.3, remat=True)
DECODER, CRF, BIAS = drawn(nn.ConditionalGRU.init, 3, 4, 3), drawn(nn.CRF.init, 3), normal(4)
# Each takes X. A name may go on, after a space, to tell its calls apart.
# fmt: off
CALLS = {
    "GRU": recurrent(GRU),
    "GRU in half precision": recurrent(GRU, half),
    "LSTM on xla": recurrent(LSTM, half, backend="xla"),
    "LSTM with every setting": recurrent(ELABORATE, half),
    "LSTM step": lambda x: LSTM.step(x[:, 0], mask=flags(x)[:, 0], key=KEY),
    "RNN": recurrent(make("rnn", remat=True)),
    "Recurrent": lambda x: make("slstm")(x, mask=flags(x)),
    "Linear": lambda x: drawn(nn.Linear.init, 3, 4)(half(x)),
    "linear_cross_entropy": lambda x: nn.linear_cross_entropy(
        drawn(nn.Linear.init, 3, 4), half(x), flags(x), mask=flags(x), label_smoothing=0.1
    ),
    "quantize": lambda x: nn.quantize(make("gru"))(jax.lax.stop_gradient(x), mask=flags(x)),
    "Embedding": lambda x: nn.Embedding(table=x[0], padding_id=0)(flags(x)),
    "Attention": lambda x: drawn(nn.Attention.init, 3, 3)(half(x), half(x), lengths=lengths(x)),
    "Attention dot": lambda x: drawn(nn.Attention.init, 3, 3, kind="dot")(x[:, 0], x),
    "ConditionalGRU": decoder,
    "ConditionalGRU in half precision": partial(decoder, cast=half),
    "scan": scanned,
    "LayerNorm": lambda x: drawn(nn.LayerNorm.init, 3)(half(x)),
    "RGLRU": recurrent(make("rglru"), half, backend="parallel"),
    "MinGRU step": lambda x: drawn(nn.MinGRU.init, 3, 4).step(x[:, 0]),
    "SLSTM step": lambda x: drawn(nn.SLSTM.init, 3, 4, heads=2).step(x[:, 0]),
    "LRU": lambda x: drawn(nn.LRU.init, 3, 4)(half(x), lengths=lengths(x))[0],
    "MLSTM": lambda x: drawn(nn.MLSTM.init, 3, 4, heads=2)(x, mask=flags(x), reset=x[..., 1] > 0),
    "GatedDeltaNet step": lambda x: drawn(nn.GatedDeltaNet.init, 3, 4).step(half(x), mask=flags(x)),
    "linear_recurrence": lambda x: nn.linear_recurrence(x[0], half(x), reset=flags(x)),
    "linear_attention": lambda x: attend(x[:, :, None], lengths=lengths(x)),
    "recur": lambda x: cells.recur(cells.LSTM, LSTM.weights[0], x, mask=x[..., 0] > 0),
    "gru_step": lambda x: cells.gru_step(x[..., :1], half(x), x[0], BIAS[:3], flags(x)),
    "lstm_cell": lambda x: cells.lstm_cell(x[..., :1], half(BIAS), BIAS, BIAS, flags(x)),
    "lstm_output": lambda x: cells.lstm_output(half(x[..., :1]), BIAS, BIAS, BIAS),
    "sample": partial(decode, nn.sample, key=KEY, top_k=2, top_p=0.9, temperature=0.5),
    "beam_search": partial(decode, nn.beam_search, beams=2, length_penalty=0.6),
    "sample with constraints": partial(decode, nn.sample, key=KEY, min_length=1, no_repeat_ngram=2),
    "beam_search with constraints": partial(decode, nn.beam_search, beams=2, no_repeat_ngram=2),
    "CRF loss": lambda x: CRF.loss(half(x), flags(x), lengths=lengths(x)),
    "CRF": lambda x: (CRF.decode(x, mask=flags(x)), CRF.marginals(x, mask=flags(x))),
    "ctc_decode": lambda x: (nn.ctc_decode(x, mask=flags(x)), nn.ctc_decode(half(x), beams=2), x),
    "random_normal": lambda x: nn.random_normal(KEY, x.shape, x, x[0] ** 2, x.dtype),
    "random_bernoulli": lambda x: nn.random_bernoulli(KEY, x.shape, jnp.float32(0.5), x[0], "f"),
    "random_uniform": lambda x: nn.random_uniform(KEY, x.shape, x[0], 9.0, x.dtype),
    "random_gumbel": lambda x: nn.random_gumbel(KEY, x.shape, x[0], dtype=x.dtype),
    "noise": lambda x: nn.noise(KEY, half(x), x[0] ** 2),
    "dropout": lambda x: nn.dropout(KEY, half(x), 0.5),
    "dropout_dim": lambda x: nn.dropout_dim(KEY, x, 1, 0.5),
    "dropout_batch": lambda x: nn.dropout_batch(KEY, x, 0.5),
    "block_dropout": lambda x: nn.block_dropout(KEY, x, 0.1),
    "zeroes": lambda x: nn.zeroes(x.shape, x.dtype) + x,
    "pickneglogsoftmax in half precision": lambda x: nn.pickneglogsoftmax(half(x), flags(x)),
    "sgd": partial(optimize, nn.optim.sgd(0.1, momentum=0.9)),
    "adagrad": partial(optimize, nn.optim.adagrad(0.1)),
    "rmsprop": partial(optimize, nn.optim.rmsprop(0.1, 0.9, 0.1, centered=True)),
    "adam": partial(optimize, nn.optim.adam(0.1, nesterov=True)),
    "adamw": partial(optimize, nn.optim.adamw(0.1, mask={"whole": True, "half": False})),
    "clip_by_global_norm": partial(optimize, nn.optim.clip_by_global_norm(1.0)),
    "from_program": partial(optimize, nn.optim.from_program(leak, rate=3.0)),
    "value_and_grad": sparse_step,
    "apply_updates": lambda x: nn.apply_updates(half(x), x),
    "state_program": lambda x: leak(gradient=x, rate=x[0, 0] ** 2 + 1),
    "Fill": lambda x: nn.Fill(x.sum(), x.shape).dense(),
    "OneHot": lambda x: nn.OneHot(x.shape, 1, x[0, 0]).dense(),
    "Scatter": lambda x: nn.Scatter(x.shape, flags(x)[:, 0], x).merged().dense(),
    "dense": lambda x: nn.dense([nn.Scatter(x.shape, flags(x)[:, 0], x)]),
    "elementwise": lambda x: nn.elementwise(lambda a, b: a * b, nn.Fill(2.0, x.shape), x[0]),
}
# fmt: on

NUMPY_ONLY = {"from_keras", "from_onnx", "to_onnx"}
# The sizes, as the operators' own table spells them, that a constant index or shape there fixes.
FIXED_SIZES = {
    **dict.fromkeys(["sparse_input", "pickneglogsoftmax", "hinge", "hinge_dim", "pick"], "2"),
    **{"input": "23", "reshape": "2", "fold_rows": "6", "poisson_loss": "3"},
    **{"conv2d": "23", "filter1d_narrow": "2"},  # A filter's own.
    **{"circ_conv": "5", "circ_corr": "4"},  # JAX has no Fourier transform of symbolic length.
}
# For each call: its arrays, and the sizes that may be symbolic.
TABLE = {name: (call, [X], {2, 5}) for name, call in CALLS.items()}
for name in operator_oracles.CASES:
    call, arrays = operator_oracles.prepared(name)
    free = set(range(2, 10)) - set(map(int, FIXED_SIZES.get(name, "")))
    TABLE[name] = call, [x.astype("f") for x in arrays], free


def with_gradient(call):
    def run(*arrays):
        def loss(*arrays):
            results = jax.tree.leaves(call(*arrays))
            return sum(jnp.sum(x.astype("f") ** 2) for x in results), results

        return jax.grad(loss, range(len(arrays)), has_aux=True)(*arrays)

    return run


@contextlib.contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.mark.parametrize("name", TABLE)
def test_debugging_equals_a_symbolic_export_with_strict_promotion_and_x64(name):
    call, arrays, free = TABLE[name]
    run, scope = with_gradient(call), jax.export.SymbolicScope()
    with jax.disable_jit(), jax.debug_nans(True):
        debugged = run(*arrays)

    def symbolic(x):
        sizes = ",".join(f"n{size} + {size - 1}" if size in free else str(size) for size in x.shape)
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, scope=scope), x.dtype)

    with strict(), jax.enable_x64():
        exported = jax.export.export(jax.jit(run))(*map(symbolic, arrays)).call(*arrays)
        if name in CALLS:  # A symbolic shape keeps a layer from the fast back ends.
            jax.jit(run).lower(*arrays)
    assert jax.tree.map(jnp.result_type, exported) == jax.tree.map(jnp.result_type, debugged)
    assert_close(exported, debugged, 5e-2 if name in CALLS else 1e-4)  # Some are in bfloat16.


def train(folder):
    layer = nn.GRU.init(KEY, 3, 4)
    layers = [
        nn.from_torch(nn.to_torch(layer), batch_first=True) if find_spec("torch") else layer,
        nn.Linear.init(KEY, 4, 2),
        nn.Embedding.init(KEY, 5, 3),
    ]
    layers += [nn.LSTM.init(KEY, 3, 4, forget_bias=1.0), nn.ConditionalGRU.init(KEY, 3, 4, 3)]
    batches, windows = nn.buckets([[1, 2], [3]], 2, key=KEY), nn.streams([0, 1, 2], 1, 2)

    def loss(model, batch, key):
        gru, linear, embed = model
        return linear(gru(embed(batch.values), lengths=batch.lengths)[1]).sum()

    result = nn.fit(layers[:3], loss, batches, nn.optim.sgd(0.1), key=KEY, steps=2, progress=False)
    assert "GRU" in str(nn.summary(result.model))
    nn.save(folder / "model", result.model)
    return nn.load(folder / "model", result.model), layers[3:], windows(0)


def test_training_and_files_give_the_same_in_every_mode(tmp_path):
    with jax.disable_jit(), jax.debug_nans(True):
        debugged = train(tmp_path)
    with strict(), jax.enable_x64():
        assert_close(train(tmp_path), debugged)


def test_every_public_function_is_here():
    public = {
        name
        for module in (nn, nn.optim, cells)
        for name in dir(module)
        if name[0] != "_" and inspect.isfunction(inspect.unwrap(getattr(module, name)))
    }
    in_train = set(re.findall(r"nn\.(\w+)\(", inspect.getsource(train)))
    assert public - {name.split()[0] for name in TABLE} - in_train == NUMPY_ONLY
