"""Which batch each step gets. The loss is the batch's sum, so the history shows it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnlib as nn


def seen(batches, steps, path=None, every=4):
    def loss(w, batch, key):
        return 0 * w + sum(leaf.astype(float).sum() for leaf in jax.tree.leaves(batch))

    settings = {"key": jax.random.key(0), "checkpoint": path, "every": every, "progress": False}
    return nn.fit(0.0, loss, batches, optax.sgd(0.1), steps=steps, **settings).history.loss


def by_hand(loader, steps):
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return [
        sum(float(x.sum()) for x in jax.tree.leaves(b)) for b in itertools.islice(epochs, steps)
    ]


@pytest.mark.parametrize("kind", ["numpy", "jax", "torch"])
def test_a_loader_may_use_its_buffer_again(kind):
    wrap = {"numpy": np.asarray, "jax": jnp.asarray}.get(kind)
    wrap = wrap or pytest.importorskip("torch").from_numpy
    memory = np.zeros(300 * 300 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][: 300 * 300].reshape(300, 300)

    def batches(step):
        buffer[:] = step
        return wrap(buffer)

    def loss(w, x, key):  # Slow enough that the host runs ahead.
        return x[-1, -1] + 1e-9 * jnp.tanh(w @ x).mean()

    settings = {"key": jax.random.key(0), "steps": 16, "every": 16, "progress": False}
    result = nn.fit(jnp.ones((300, 300)), loss, batches, optax.sgd(0.0), **settings)
    np.testing.assert_allclose(result.history.loss, range(16), atol=1e-6)


def test_a_list_repeats_and_resumes(path):
    seen([1, 2, 3], 4, path)
    assert seen([1, 2, 3], 8, path) == [1, 2, 3, 1, 2, 3, 1, 2]


@pytest.mark.parametrize("make", [itertools.count, lambda: (n for n in range(99))])
def test_a_new_iterator_skips_what_was_seen_and_the_same_one_goes_on(make, path):
    seen(make(), 3, path)
    iterator = make()
    seen(iterator, 5, path)
    assert seen(iterator, 8, path) == list(range(8))


def test_an_iterator_that_runs_out_ends_the_run_and_loses_nothing(path):
    with pytest.warns(UserWarning, match="after 5 of 9 steps"):
        assert seen(iter(range(5)), 9, path) == list(range(5))
    assert nn.load(path, under="step") == 5
    with pytest.raises(ValueError, match="5 batches that the checkpoint has seen, but got 2"):
        seen(iter(range(2)), 9, path)


def test_a_shuffled_dataloader_resumes_in_a_later_epoch(path):
    torch = pytest.importorskip("torch")

    def loader():
        columns = 2.0 ** torch.arange(7), torch.ones(7, dtype=torch.bfloat16), torch.ones(7).long()
        data, generator = torch.utils.data.TensorDataset(*columns), torch.Generator().manual_seed(1)
        return torch.utils.data.DataLoader(data, 3, shuffle=True, generator=generator)

    expected = by_hand(loader(), 11)
    assert expected[:3] != expected[3:6]
    seen(loader(), 7, path)
    assert seen(loader(), 11, path) == expected


@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_grain_resumes_from_its_state_and_reads_little_again(kind, path):
    grain = pytest.importorskip("grain")
    read, broken = [], []

    class Source:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            if len(read) in broken:
                raise OSError("unreachable")
            read.append(index)
            return np.float32(index**2)

        def __repr__(self):
            return "Source"

    def loader():
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        if kind == "dataset":
            data = grain.MapDataset.source(Source()).shuffle(seed=1)
            return data.to_iter_dataset(options).batch(2)
        sampler = grain.samplers.IndexSampler(40, grain.sharding.NoSharding(), True, 1, seed=1)
        batch = [grain.transforms.Batch(2)]
        return grain.DataLoader(
            data_source=Source(), sampler=sampler, operations=batch, read_options=options
        )

    expected = by_hand(loader(), 45)
    read.clear()
    broken.append(2 * 26 + 1)  # Half way through a batch of the second epoch.
    with pytest.raises(OSError, match="unreachable"):
        seen(loader(), 45, path)
    assert nn.load(path, under="step") == 26
    read.clear()
    broken.clear()
    assert seen(loader(), 40, path) == expected[:40]
    assert len(read) == 2 * (40 - 24)  # From the last regular checkpoint.
    assert seen(loader(), 45, path) == expected
