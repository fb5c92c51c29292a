import collections
import errno
import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import nnlib as nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle [1].safetensors"


def fingerprint(tree):
    """Equal only for trees of the same structure, types and bits."""

    def bits(leaf):
        if not hasattr(leaf, "dtype"):
            return repr(leaf)
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()
        return str(leaf.dtype), leaf.shape, getattr(leaf, "weak_type", None), data

    leaves, structure = jax.tree.flatten(tree)
    return structure, [(type(leaf), bits(leaf)) for leaf in leaves]


def test_every_kind_of_leaf_comes_back_whole(path):
    layer = nn.Linear.init(jax.random.key(0), 3, 2, dtype=jnp.bfloat16)
    tree = {
        "layer": layer,
        "optimizer": optax.adam(0.1).init(layer),
        "keys": [jax.random.split(jax.random.key(1), 3), jax.random.key(2, impl="rbg")],
        "numbers": (True, False, 10**30, -0.0, 0.1, float("nan"), -float("inf"), 1 - 2j, None),
        "text": ["", 'é\0"\\', "\ud800", b"", b"\xff\0"],
        "weak": [jnp.asarray(0.5), jnp.full(2, 3)],
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 3)), np.float64(0.1), np.array(2)],
        "rare": [np.array([1j]), np.array([1, -2], jnp.int4), np.ones(2, jnp.float8_e4m3fn)],
        "names": {"a/b": 1, "a": {"b": 2}, "a~1b": 3, "": 4, "__metadata__": np.ones(1, bool)},
    }
    nn.save(path, tree)
    assert fingerprint(nn.load(path, tree)) == fingerprint(tree)
    alone = nn.load(path)
    assert alone.pop("optimizer")[0].keys() == {"count", "mu", "nu"}
    assert fingerprint(alone) == fingerprint({name: tree[name] for name in alone})


leaves = st.one_of(
    st.integers(),
    st.floats(),
    st.text(),
    st.none(),
    st.lists(st.floats(width=32), max_size=4).map(lambda values: np.array(values, np.float32)),
)


def containers(parts):
    keys = (
        st.sampled_from(["", "/", "~1", "é"]),
        st.integers(),
        st.tuples(st.text("ab"), st.just(1)),
    )
    return st.one_of(st.lists(parts), st.tuples(parts), *(st.dictionaries(k, parts) for k in keys))


@settings(max_examples=40)
@given(st.recursive(leaves, containers, max_leaves=6))
def test_any_tree_comes_back(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree") / "file"
    nn.save(path, tree)
    for loaded in nn.load(path, tree), nn.load(path):
        assert fingerprint(loaded) == fingerprint(tree)
        assert repr(loaded) == repr(tree)  # Which shows the order of each dict.


def test_a_vocabulary_keeps_the_order_of_the_file(path):
    nn.save(path, {"the": 0, "a": 1, "zoo": 2})
    assert list(nn.load(path, {"zoo": 0, "a": 0, "the": 0})) == ["the", "a", "zoo"]


def test_under_picks_a_branch_or_lists_them(path):
    nn.save(path, {"run": {"w": [1, 2]}, "runs": 3})
    assert nn.load(path, under="run") == {"w": [1, 2]} and nn.load(path, under="/run/w/1") == 2
    with pytest.raises(ValueError, match=r"\['run', 'runs'\], but got '/model'"):
        nn.load(path, under="model")


def test_like_needs_only_the_paths_shapes_and_dtypes(path):
    nn.save(path, {"run": {"w": jnp.array([1.0, 2.0]), "key": jax.random.key(3)}, "runs": 1})
    Renamed = collections.namedtuple("Renamed", ["w", "key"])
    like = jax.eval_shape(lambda: Renamed(jnp.zeros(2), jax.random.key(0)))
    w, key = nn.load(path, like, under="run")
    assert w.tolist() == [1, 2] and key == jax.random.key(3)


def test_safetensors_reads_the_file_and_finds_what_the_manual_says(path):
    nn.save(path, {"flags": np.ones(3, bool), "layers": [{"w": np.array([1.5, 2], ">f4")}]})
    with safetensors.safe_open(path, "numpy") as file:
        w, metadata = file.get_tensor("/layers/0/w"), file.metadata()
    assert w.tolist() == [1.5, 2]
    assert metadata["xxh3_128"] == xxhash.xxh3_128_hexdigest(metadata["tree"].encode())
    tree = json.loads(metadata["tree"])
    assert [entry["kind"] for entry in tree.values()] == ["dict", "numpy", "list", "dict", "numpy"]
    assert tree["/layers/0/w"]["xxh3_128"] == xxhash.xxh3_128_hexdigest(w.tobytes())


@pytest.mark.parametrize(
    "like, message",
    [
        ({"w": np.zeros(3, np.float32)}, r"/w is float32\[2\], not float32\[3\]"),
        ({"w": np.zeros(2, np.float16)}, r"/w is float32\[2\], not float16\[2\]"),
        ({"w": 0.0}, r"/w is float32\[2\], not 0.0"),
        ({"w": "text"}, r"/w is float32\[2\], not 'text'"),
        ({"v": np.zeros(2, np.float32)}, "lacks /v; it also has /w"),
        ({}, "also has /w"),
    ],
)
def test_a_mismatch_is_named(path, like, message):
    nn.save(path, {"w": np.ones(2, np.float32)})
    with pytest.raises(ValueError, match=message):
        nn.load(path, like)


def test_float64_is_not_narrowed_silently(path):
    with jax.enable_x64():
        nn.save(path, jax.device_put(np.array([0.1])))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        nn.load(path, np.zeros(1))


def test_no_damage_gives_a_wrong_tree(path):
    tree = {"n": 3, "w": np.array([1.5, 2.5], np.float32)}
    nn.save(path, tree)
    data = path.read_bytes()
    for i, byte in enumerate(data):
        for damaged in data[:i], data[:i] + bytes([byte ^ 1]) + data[i + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(ValueError):
                nn.load(path, tree)


@pytest.mark.parametrize(
    "metadata, message",
    [(None, "not one that nnlib"), ({"format": "nnlib", "version": "3"}, "newer")],
)
def test_other_files_are_told_from_damaged_ones(path, metadata, message):
    safetensors.numpy.save_file({"/w": np.ones(1)}, path, metadata)
    with pytest.raises(ValueError, match=message):
        nn.load(path, {"w": np.ones(1)})


def test_a_failed_save_leaves_the_previous_file_and_no_other(path):
    nn.save(path, 1)
    with pytest.raises(TypeError, match="save needs .* at /name"):
        nn.save(path, {"name": len})

    # The kernel refuses the write part of the way through, as on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            nn.save(path, np.zeros(2**18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert failure.value.errno == errno.EFBIG
    assert nn.load(path, 0) == 1
    assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_links_and_permissions(path):
    nn.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    nn.save(link, 2)
    assert link.is_symlink() and nn.load(path, 0) == 2
    assert path.stat().st_mode & 0o777 == 0o600


def test_writers_at_once_all_succeed_and_leave_one_whole_file(path):
    def write(number):
        for _ in range(8):
            nn.save(path, np.full(50_000, number))
            assert len(set(nn.load(path))) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert os.listdir(path.parent) == [path.name]


def test_saving_works_where_files_cannot_be_locked(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    draft = path.with_name(f".{path.name}.{'0' * 16}.partial")  # It may be a live writer's.
    draft.touch()
    monkeypatch.setattr("fcntl.flock", refuse)
    nn.save(path, 1)
    assert nn.load(path) == 1 and draft.exists()


def test_a_tensor_of_several_blocks_is_written_whole(path):
    array = np.arange(2_500_001, dtype=np.int32)
    nn.save(path, array)
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)[""], array)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    nn.save("~/model", 1)
    settings = {"key": jax.random.key(0), "steps": 1, "checkpoint": "~/run", "progress": False}
    nn.fit(1.0, lambda w, *_: w, float, optax.sgd(0.1), **settings)
    assert nn.load("~/model") == nn.load("~/run", under="step") == 1
    assert os.listdir() == ["home"] and sorted(os.listdir("home")) == ["model", "run"]


def test_swapped_arguments_are_named(path):
    with pytest.raises(TypeError, match="save needs path to be a file's path"):
        nn.save({"w": 1}, path)
