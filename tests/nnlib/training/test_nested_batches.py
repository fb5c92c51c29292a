"""A batch's structure follows from the examples' types, and not from their lengths."""

import jax
import numpy as np
import pytest

import nnlib as nn


def batch_of(*examples):
    [(_, batch)] = nn.buckets(examples, len(examples), key=jax.random.key(0)).once()
    return batch


@pytest.mark.parametrize(
    "equal, unequal",
    [
        ([[1, 2], [3, 4]], [[1, 2], [3]]),
        ([np.arange(2), np.arange(2)], [np.arange(2), np.arange(1)]),
        ([[[1, 2]], [[3, 4]]], [[[1, 2]], [[3]]]),
        ([[[1, 2]], [[3, 4]]], [[[1, 2]], [[3, 4], [5, 6]]]),
        ([np.ones((2, 3), int)], [np.ones((2, 3), int), np.ones((1, 3), int)]),
    ],
    ids=["lists", "arrays", "innermost-of-three", "middle-of-three", "matrices"],
)
def test_lists_of_ids_have_one_structure_whatever_their_lengths(equal, unequal):
    assert jax.tree.structure(batch_of([], equal)) == jax.tree.structure(batch_of([], unequal))


@pytest.mark.parametrize(
    "example",
    [[[0.5, 1.0]], np.array([[1, 2]]), [(1, 2)]],
    ids=["floats", "one-array", "tuples"],
)
def test_a_sequence_of_vectors_is_two_arrays(example):
    assert [leaf.shape for leaf in jax.tree.leaves(batch_of(example))] == [(1, 1, 2), (1,)]


def test_a_model_exported_from_one_word_reads_the_lengths_of_others():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")

    def total(letters):
        return ((letters.values + 1) * letters.inner.mask).sum()

    session = onnxruntime.InferenceSession(
        nn.to_onnx(total, batch_of([[5, 6]])).SerializeToString()
    )
    names = [each.name for each in session.get_inputs()]
    feed = dict(zip(names, jax.tree.leaves(batch_of([[1, 2, 3], [4]])), strict=True))
    assert session.run(None, feed) == [2 + 3 + 4 + 5]


def test_a_mask_takes_symbolic_sizes_and_needs_no_rank_promotion():
    shape = jax.export.symbolic_shape("batch, time")
    words = nn.Padded(*(jax.ShapeDtypeStruct(each, np.int32) for each in (shape, shape[:1])))
    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(lambda words: words.mask, words).shape == shape
