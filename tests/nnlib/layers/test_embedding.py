import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnlib as nn

TABLE = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)


@pytest.mark.parametrize(
    "ids", [7, [[1, 2], [2, 299]], np.uint8([255, 0]), jnp.int8([127]), np.zeros((2, 0), int), []]
)
def test_ids_of_any_shape_and_integer_type_pick_rows(ids):
    embed = nn.Embedding(table=TABLE, padding_id=-1)
    np.testing.assert_array_equal(embed(ids), TABLE[np.asarray(ids, int)], strict=True)


@pytest.mark.parametrize("padding_id", [-1, 0, 300])
def test_padding_gives_zeros_and_no_gradient(padding_id):
    embed, ids = nn.Embedding(table=TABLE, padding_id=padding_id), [3, padding_id, 3]
    rows, backward = jax.vjp(lambda embed: embed(ids), embed)
    np.testing.assert_array_equal(rows, [TABLE[3], [0, 0], TABLE[3]])
    gradient = backward(np.float32([[1, 2], [np.nan, np.inf], [3, 4]]))[0].table
    np.testing.assert_array_equal(gradient, np.outer(np.arange(300) == 3, [4, 6]))


@pytest.mark.parametrize("bad", [-1, 300, 2**32 + 1])
def test_a_bad_id_raises_from_python_and_is_nan_from_jax(bad):
    embed = nn.Embedding(table=TABLE, padding_id=0)
    for ids in bad, [1, bad], np.array([1, bad]):
        with pytest.raises(IndexError, match=f"Embedding.*{bad}"):
            embed(ids)
    with jax.enable_x64(bad > 2**31):
        np.testing.assert_array_equal(embed(jnp.array([1, bad])), [TABLE[1], [np.nan, np.nan]])


@pytest.mark.parametrize("ids", [1.0, [True], jnp.ones(2)])
def test_ids_must_be_integers(ids):
    with pytest.raises(TypeError, match="Embedding.*integer"):
        nn.Embedding(table=TABLE)(ids)


def test_the_table_starts_standard_normal_with_a_zero_padding_row():
    table = np.asarray(nn.Embedding.init(jax.random.key(0), 100, 50, padding_id=4).table)
    assert abs(table.mean()) < 0.05 and abs(table.std() - 1) < 0.05
    assert list(np.flatnonzero(~table.any(axis=1))) == [4]


def test_init_takes_an_initializer_and_a_dtype():
    ones = jax.nn.initializers.ones
    embed = nn.Embedding.init(jax.random.key(0), 3, 2, padding_id=-1, init=ones, dtype=jnp.float16)
    np.testing.assert_array_equal(embed([2]), np.ones((1, 2), np.float16), strict=True)


@pytest.mark.parametrize("change", [{"rows": 0}, {"size": 1.5}, {"padding_id": 0.5}])
def test_bad_settings_are_named(change):
    with pytest.raises(ValueError, match=f"Embedding.init needs {next(iter(change))}"):
        nn.Embedding.init(jax.random.key(0), **{"rows": 3, "size": 2} | change)
