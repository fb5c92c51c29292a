"""Linear recurrences, losses and decoders on a sharded batch, in each of JAX's three ways."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from child_process import run_python
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from linear_oracle import assert_close, random_like
from recurrent_oracle import normal

import nnlib as nn


def loss(layers, x, lengths):
    *layers, crf, head = layers
    results = [layer(x, lengths=lengths, reset=x[..., 0] > 1)[0] for layer in layers]
    results += nn.linear_recurrence(0.5, x)
    results += nn.linear_attention(*[x[:, :1, None]] * 3)
    labels, mask = (x[..., 0] > 0).astype(int), x[..., 1] < 0.5
    results += crf.loss(x, labels, lengths=lengths), crf.marginals(x, mask=mask), crf.decode(x)[1]
    results += [nn.ctc_decode(x, lengths=lengths, beams=beams).scores for beams in (1, 2)]
    mean = nn.linear_cross_entropy(head, x, labels)
    return mean * len(x) + sum(jnp.sin(each).sum() for each in results)


def check_sharded_gradients():
    def init(key):
        return [layer.init(key, 3, 4) for layer in (nn.LRU, nn.MLSTM)] + [
            nn.CRF.init(key, 3),
            nn.Linear.init(key, 3, 4),
        ]

    layers = random_like(jax.eval_shape(init, jax.random.key(0)), 0)
    x, lengths = normal(4, 2, 3), np.arange(4) % 2 + 1
    expected = jax.jit(jax.grad(loss, (0, 1)))(layers, x, lengths)
    for kind in ["auto", "explicit", "manual"]:
        axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
        mesh, function = jax.make_mesh((2,), ("data",), (axis_type,)), loss
        if kind == "manual":
            specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P()}
            function = jax.shard_map(lambda *a: jax.lax.psum(loss(*a), "data"), mesh=mesh, **specs)
        batch = jax.device_put((x, lengths), NamedSharding(mesh, P("data")))
        compiled = jax.jit(jax.grad(function, (0, 1))).lower(layers, *batch).compile()
        assert_close(compiled(layers, *batch), expected, 1e-4)
        moves = re.findall(r" (all-gather|all-to-all|collective-permute)\(", compiled.as_text())
        assert not moves, f"{kind} sharding moves activations: {moves}"


def test_a_sharded_batch_gives_the_same_gradients_and_stays_where_it_is():
    run_python(__file__, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


if __name__ == "__main__":
    check_sharded_gradients()
