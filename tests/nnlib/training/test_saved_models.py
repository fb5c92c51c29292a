"""Classes and settings in a checkpoint, and the limits on its tree."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from recurrent_oracle import random_like

import nnlib as nn
from nnlib.layers.layer import Layer

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 3, 2)).astype(np.float32)


def zeros(cls, *sizes, **settings):
    """A layer, without the cost of drawing its weights."""
    shapes = jax.eval_shape(lambda: cls.init(KEY, *sizes, **settings))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def rewrite(path, change):
    """Edit the file's tree, as another release might have written it."""
    with safetensors.safe_open(path, "numpy") as file:
        tree = json.loads(file.metadata()["tree"])
    text = change(tree) or json.dumps(tree)
    metadata = {"format": "nnlib", "version": "2", "tree": text}
    metadata["xxh3_128"] = xxhash.xxh3_128_hexdigest(text.encode())
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)


def test_a_model_runs_with_nothing_but_its_file(path):
    rnn = nn.RNN.init(KEY, 2, 2, activation="relu", reverse=True, zoneout=np.float32(0.25))
    nn.save(path, {"rnn": rnn})
    np.testing.assert_array_equal(nn.load(path)["rnn"](X)[0], rnn(X)[0])


@given(
    st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    st.fixed_dictionaries(
        {"layers": st.just(2)},
        optional={
            **dict.fromkeys(["bidirectional", "time_major", "layer_norm", "remat"], st.booleans()),
            **dict.fromkeys(["bias", "learn_initial_state"], st.booleans()),
            "heads": st.just(2),
            "activation": st.sampled_from(["relu", "keras2_hard_sigmoid", None]),
            **dict.fromkeys(["dropout", "recurrent_dropout", "zoneout"], st.floats(0, 1)),
        },
    ),
)
def test_any_settings_come_back(tmp_path_factory, cls, settings):
    path, layer = tmp_path_factory.mktemp("layer") / "file", zeros(cls, 2, 2, **settings)
    nn.save(path, layer := random_like(layer))
    for loaded in nn.load(path), nn.load(path, jax.eval_shape(lambda: layer)):
        assert jax.tree.structure(loaded) == jax.tree.structure(layer)
        jax.tree.map(np.testing.assert_array_equal, loaded, layer)


def test_a_linear_layer_without_a_bias_comes_back(path):
    nn.save(path, linear := nn.Linear(weight=X[0].T, bias=None))
    for loaded in nn.load(path), nn.load(path, linear):
        assert loaded.bias is None and (loaded.weight == linear.weight).all()


def test_no_two_of_nnlibs_layers_share_a_name():
    def names(cls):
        own = {(cls.__name__, cls)} if cls.__module__.startswith("nnlib.") else set()
        return own.union(*map(names, cls.__subclasses__()))

    assert len(names(Layer)) == len(dict(names(Layer))) > 8


@pytest.mark.parametrize(
    "cls, saved, like, message",
    [
        (nn.RNN, {"activation": "relu"}, {}, "/0/activation is 'relu', not 'tanh'"),
        (nn.GRU, {"reverse": True}, {}, "reverse is True, not False"),
        (nn.LSTM, {"bidirectional": True}, {"layers": 2}, "bidirectional"),
        (nn.LSTM, {}, {"time_major": True}, "time_major"),
        (nn.LSTM, {"zoneout": 0.1}, {}, "zoneout"),
        (nn.LSTM, {}, {"activation": None}, "activation is 'tanh', not None"),
        (nn.GRU, {"gate_activation": "hard_sigmoid"}, {}, "gate_activation is 'hard_sigmoid'"),
        (nn.GRU, {"heads": 2}, {}, r"recurrent is float32\[1, 6\], not float32\[2, 6\]"),
        (nn.GRU, {"bias": False}, {}, "lacks /0/weights/0/bias"),
        (nn.Linear, {}, {"bias": False}, "also has /0/bias"),
        (nn.LSTM, {"learn_initial_state": True}, {}, "also has /0/weights/0/initial"),
        (nn.Embedding, {"padding_id": 0}, {}, "padding_id is 0, not None"),
    ],
)
def test_a_setting_that_changes_the_result_must_match(cls, saved, like, message, path):
    nn.save(path, [zeros(cls, 2, 2, **saved)])
    with pytest.raises(ValueError, match=message):
        nn.load(path, [zeros(cls, 2, 2, **like)])


def test_a_setting_of_training_or_speed_comes_from_like(path):
    nn.save(path, [zeros(nn.GRU, 2, 2, layers=2, dropout=0.5), zeros(nn.Embedding, 2, 2)])
    like = [
        zeros(nn.GRU, 2, 2, layers=2, recurrent_dropout=0.1, remat=True),
        zeros(nn.Embedding, 2, 2, sparse=True),
    ]
    assert jax.tree.structure(nn.load(path, like)) == jax.tree.structure(like)


def test_a_cell_needs_a_like_with_the_same_equations(path):
    def layer(update):
        return zeros(nn.Recurrent, nn.Cell(update, ("sigmoid", "tanh")), 2, 2)

    def blend(memory, forget, new):
        return (forget * memory + (1 - forget) * new,) * 2

    nn.save(path, layer(blend))
    rewritten = layer(lambda m, f, n: (n + f * (m - n),) * 2)
    assert nn.load(path, rewritten).cell is rewritten.cell
    with pytest.raises(ValueError, match="/cell has other equations"):
        nn.load(path, layer(lambda m, f, n: blend(n, f, m)))
    with pytest.raises(ValueError, match="like= to supply /cell"):
        nn.load(path)
    nn.save(path, zeros(nn.Recurrent, nn.Cell(lambda m, x: (x, x), (None,)), 2, 2))
    with pytest.raises(ValueError, match="is Recurrent, not RNN"):
        nn.load(path, zeros(nn.RNN, 2, 2))


def test_a_cells_parameters_and_learned_state_come_back_and_their_use_is_checked(path):
    def layer(update):
        parameters = dict.fromkeys(["scale", "shift"], jax.nn.initializers.ones)
        cell = nn.Cell(update, (None,), recurrent=(), initial=(0, -np.inf), parameters=parameters)
        return zeros(nn.Recurrent, cell, 2, 2, learn_initial_state=True)

    def update(memory, x, *, scale, shift):
        return (memory[0] + x, jnp.maximum(memory[1], x)), scale * memory[0] + shift

    nn.save(path, saved := random_like(layer(update)))
    jax.tree.map(np.testing.assert_array_equal, nn.load(path, layer(update)), saved)
    assert "weights/0/parameters/scale" in nn.summary(saved)
    with pytest.raises(ValueError, match="/cell has other equations"):
        nn.load(path, layer(lambda m, x, *, scale, shift: update(m, x, scale=shift, shift=scale)))


def test_a_built_in_cell_is_told_from_its_variants(path):
    def layer(**settings):
        return zeros(nn.Recurrent, zeros(nn.GRU, 2, 2, **settings).cell, 2, 2)

    for reset_after in True, False:
        nn.save(path, saved := layer(reset_after=reset_after))
        assert nn.load(path, saved).cell is saved.cell
        with pytest.raises(ValueError, match="/cell has other equations"):
            nn.load(path, layer(reset_after=reset_after, activation="relu"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tagger:
    output: nn.Linear
    tags: tuple = dataclasses.field(metadata={"static": True})
    noise: float = dataclasses.field(default=0.0, metadata={"static": True, "must_match": False})
    pool: object = dataclasses.field(default=jnp.mean, metadata={"static": True})


def test_a_users_class_comes_back_as_a_dict_and_its_settings_are_checked(path):
    model = Tagger(zeros(nn.Linear, 2, 2), ("noun", "verb"), noise=0.5)
    nn.save(path, model)
    loaded = nn.load(path)
    assert type(loaded) is dict
    assert jax.tree.structure(Tagger(**loaded)) == jax.tree.structure(model)
    assert nn.load(path, dataclasses.replace(model, noise=0.1)).noise == 0.1
    with pytest.raises(ValueError, match=r"/tags is \['noun', 'verb'\], not \['verb', 'noun'\]"):
        nn.load(path, dataclasses.replace(model, tags=("verb", "noun")))


def test_another_librarys_classes_come_back_through_like(path):
    eqx = pytest.importorskip("equinox")

    class Encoder(eqx.Module):
        linear: nn.Linear
        width: int = eqx.field(static=True)

    class Param(eqx.Module):
        value: jax.Array

    linear = nn.Linear(weight=X[0], bias=X[0, 0])
    tree = [Encoder(linear, 3), jax.tree.map(Param, linear)]
    nn.save(path, tree)
    loaded = nn.load(path, jax.tree.map(np.zeros_like, tree))
    jax.tree.map(np.testing.assert_array_equal, loaded, tree)
    assert nn.load(path, under="0")["width"] == 3
    with pytest.raises(ValueError, match="like= to supply /1/weight"):
        nn.load(path)


def test_a_setting_that_the_file_lacks_stood_at_its_default(path):
    def forget(tree):
        del tree[""]["settings"]["reverse"], tree["/weights/0/gain"]

    layer = zeros(nn.GRU, 2, 2)
    nn.save(path, layer)
    rewrite(path, forget)
    for loaded in nn.load(path), nn.load(path, layer):
        assert jax.tree.structure(loaded) == jax.tree.structure(layer)
    with pytest.raises(ValueError, match="reverse is False, not True"):
        nn.load(path, zeros(nn.GRU, 2, 2, reverse=True))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tree: tree[""]["settings"].update(unheard_of=2), "/unheard_of.*newer"),
        (lambda tree: tree[""].update({"class": "this.s"}), "'this.s'.*newer"),
        (lambda tree: tree[""].update({"class": "Tagger"}), "'Tagger'.*newer"),
        (lambda tree: tree["/bias"].update(kind="pickle"), "'pickle'.*newer"),
        (lambda tree: tree["/bias"].update(dtype="object"), "damaged"),
        (lambda tree: tree["/bias"].update(dtype="int32"), "damaged"),
        (lambda tree: tree["/bias"].update(shape=[10**12]), "damaged"),
        (lambda tree: tree[""].update(settings=[]), "damaged"),
        (lambda tree: "[" * 100_000, "damaged"),
    ],
)
def test_what_this_release_does_not_know_is_refused_and_nothing_is_imported(change, message, path):
    layer = zeros(nn.Linear, 2, 2)
    nn.save(path, layer)
    rewrite(path, change)
    for like in None, layer:
        with pytest.raises(ValueError, match=message):
            nn.load(path, like)
    assert "this" not in sys.modules


def test_a_tree_may_be_100_deep_and_no_more(path):
    tree = 1
    for _ in range(100):
        tree = [tree]
    nn.save(path, tree)
    assert nn.load(path) == nn.load(path, tree) == tree
    (cycle := []).append(cycle)
    for deeper in [tree], cycle:
        with pytest.raises(ValueError, match="save needs a tree nested at most 100 deep"):
            nn.save(path, deeper)
    rewrite(path, lambda tree: tree.update({"/0" * 101: {"kind": "none"}}))
    with pytest.raises(ValueError, match="load needs a tree nested at most 100 deep"):
        nn.load(path)


def test_a_tree_may_have_a_million_parts_and_no_more(path):
    nn.save(path, [])
    with pytest.raises(ValueError, match="save needs .* at most 1,000,000 leaves"):
        nn.save(path, [0] * 1_000_000)
    # These entries mean nothing, so the refusal must come before any is looked at.
    rewrite(path, lambda tree: "{" + ",".join(f'"{n}":0' for n in range(1_000_001)) + "}")
    with pytest.raises(ValueError, match="load needs .* at most 1,000,000 leaves"):
        nn.load(path)


def test_keys_of_bytes_come_back_and_keys_of_another_class_need_like(tmp_path):
    path, merges = tmp_path / ("é" * 127), {b"the": 0, (b"\xff", b"a"): 1, "b'x'": 2}
    nn.save(path, merges)
    assert nn.load(path) == merges
    sets = {frozenset([1]): 3}
    nn.save(path, sets)
    assert nn.load(path, {frozenset([1]): 0}) == sets
    with pytest.raises(ValueError, match="like= to supply the type of the keys"):
        nn.load(path)


def test_a_masked_array_is_refused_since_its_mask_would_be_lost(tmp_path):
    with pytest.raises(TypeError, match="data and mask as two arrays.*/scores"):
        nn.save(tmp_path / "file", {"scores": np.ma.masked_array([1.0], [True])})
