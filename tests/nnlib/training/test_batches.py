import collections
import itertools
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnlib as nn

KEY = jax.random.key(0)


def epoch(batches, number=0):
    count = batches.steps_per_epoch
    return [batches(step) for step in range(number * count, (number + 1) * count)]


def unpad(padded):
    assert not padded.values[~padded.mask].any()
    return [tuple(row[:n].tolist()) for row, n in zip(*padded, strict=True)]


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 60))
def test_each_stream_is_contiguous_text_and_resets_once_an_epoch(batch_size, length, spare):
    size = batch_size * (length + 1) + spare
    batches = nn.streams(list(range(size)), batch_size, length)
    inputs, targets, reset = (np.hstack(part) for part in zip(*epoch(batches, 3), strict=True))

    each, read = size // batch_size, inputs.shape[1]
    np.testing.assert_array_equal(inputs, each * np.arange(batch_size)[:, None] + np.arange(read))
    np.testing.assert_array_equal(targets, inputs + 1)
    np.testing.assert_array_equal(reset, inputs % each == 0)
    assert 0 <= each - 1 - read < length


def test_changing_a_batch_changes_no_other():
    batches = nn.streams(np.arange(9), 1, 4)
    first = batches(0)
    first.inputs[:] = -1
    assert first.targets.tolist() == [[1, 2, 3, 4]]
    assert batches(0).inputs.tolist() == [[0, 1, 2, 3]]


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), min_size=1, max_size=50),
    st.integers(1, 7),
    st.integers(1, 4),
)
def test_an_epoch_holds_every_example_whole(lengths, batch_size, shapes):
    examples = [([i + 1] * a, list(range(1, b + 1)), i) for i, (a, b) in enumerate(lengths)]
    batches = nn.buckets(examples, batch_size, key=KEY, shapes=shapes)

    def positions(batch):
        found = list(zip(unpad(batch[0]), unpad(batch[1]), batch[2].tolist(), strict=True))
        assert found == [(tuple(examples[i][0]), tuple(examples[i][1]), i) for i in batch[2]]
        return batch[2].tolist()

    seen = collections.Counter(i for batch in epoch(batches, 2) for i in positions(batch))
    assert seen.keys() == set(range(len(examples)))
    assert seen.total() - len(examples) == -len(examples) % batch_size
    every = [batch for number in range(3) for batch in epoch(batches, number)]
    assert len({(a.values.shape, b.values.shape) for a, b, _ in every}) <= shapes
    assert all(rows.tolist() == positions(batch) for rows, batch in batches.once())
    assert sorted(i for rows, _ in batches.once() for i in rows) == list(range(len(examples)))


@given(st.lists(st.integers(1, 25), min_size=1, max_size=12), st.integers(1, 4))
def test_no_choice_of_widths_pads_less(lengths, shapes):
    batches = nn.buckets([[1] * n for n in lengths], 1, key=KEY, shapes=shapes)
    best = min(
        sum(min(width for width in (*widths, max(lengths)) if width >= n) for n in lengths)
        for widths in itertools.combinations_with_replacement(set(lengths), shapes - 1)
    )
    assert sum(batch.values.size for batch in epoch(batches)) == best


def test_batches_depend_only_on_the_key_and_the_step():
    examples = [[i] * (1 + i % 5) for i in range(40)]
    first, second = (nn.buckets(examples, 4, key=key) for key in (KEY, jax.random.PRNGKey(0)))
    forwards = [unpad(first(step)) for step in range(30)]
    assert forwards[::-1] == [unpad(second(step)) for step in reversed(range(30))]
    assert forwards[:10] != forwards[10:20]
    other = nn.buckets(examples, 4, key=jax.random.key(1))
    assert forwards[:10] != list(map(unpad, epoch(other)))


def test_sequences_of_vectors_keep_their_dtype():
    frames = [np.full((n, 2), n, np.float16) for n in (1, 3)]
    [(_, batch)] = nn.buckets([{"x": x} for x in [*frames, []]], 3, key=KEY).once()
    assert batch["x"].values.dtype == np.float16
    assert batch["x"].values[..., 1].tolist() == [[3, 3, 3], [1, 0, 0], [0, 0, 0]]


def unnest(padded, depth):
    """The lists that `padded` stands for, read by the lengths of each level alone."""
    levels = list(itertools.accumulate(range(depth - 1), lambda p, _: p.inner, initial=padded))
    assert not padded.values[~levels[-1].mask].any()

    def read(index):
        if len(index) > depth:
            return padded.values[index].item()
        return [read((*index, i)) for i in range(levels[len(index) - 1].lengths[index])]

    return [read((row,)) for row in range(len(padded.lengths))]


@pytest.mark.parametrize("depth", [2, 3])
@given(data=st.data(), batch_size=st.integers(1, 4), shapes=st.integers(1, 3))
def test_nested_sequences_come_back_whole(depth, data, batch_size, shapes):
    nested = st.integers(1, 99)
    for _ in range(depth):
        nested = st.lists(nested, max_size=4)
    # One number at least, to say how deep the lists go.
    sentences = [*data.draw(st.lists(nested, max_size=12)), np.ones([1] * depth, int).tolist()]
    batches = nn.buckets(
        [(s, i) for i, s in enumerate(sentences)], batch_size, key=KEY, shapes=shapes
    )

    every = [*epoch(batches), *epoch(batches, 1)]
    for letters, rows in every + [batch for _, batch in batches.once()]:
        assert unnest(letters, depth) == [sentences[row] for row in rows]
    assert len({letters.values.shape for letters, _ in every}) <= shapes


@pytest.mark.parametrize("second, lengths", [([3], [2, 1]), ([3, 4], [2, 2])])
def test_one_program_serves_nested_and_rectangular_examples(second, lengths):
    @jax.jit
    def read(letters):
        values, words = letters
        return words, letters._replace(values=-values).inner.lengths

    [(_, letters)] = nn.buckets([[np.array([1, 2]), second], []], 2, key=KEY).once()
    words, found = read(pickle.loads(pickle.dumps(letters)))
    assert isinstance(letters, nn.Padded)
    assert words.tolist() == [2, 0] and found.tolist() == [lengths, [0, 0]]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nn.streams(np.arange(5), 2, 2), ValueError, r"6 tokens.*\[5\]"),
        (lambda: nn.streams("some text", 1, 2), TypeError, "token ids"),
        (lambda: nn.streams(np.arange(9), 2, 0), ValueError, "length.*got 0"),
        (lambda: nn.buckets([], 2, key=KEY), ValueError, "at least one example"),
        (lambda: nn.buckets([["a"]], 2, key=KEY), TypeError, r"examples\[0\]"),
        (lambda: nn.buckets([[1]], 2, key=0), TypeError, "jax.random.key"),
        (lambda: nn.buckets([[[1]], [[2, 3], 4]], 2, key=KEY), ValueError, r"examples\[1\]\[1\]"),
        (lambda: nn.buckets([[[1], ["a", "b"]]], 2, key=KEY), TypeError, r"examples\[0\]\[1\]"),
        (lambda: nn.buckets([np.ones((1, 2)), np.ones((1, 3))], 2, key=KEY), ValueError, "axis 0"),
        (lambda: nn.buckets([(1, 2), (1, 2, 3)], 2, key=KEY), ValueError, "lists or arrays"),
        (lambda: nn.buckets([[1], 2], 2, key=KEY), ValueError, r"examples\[1\]"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
