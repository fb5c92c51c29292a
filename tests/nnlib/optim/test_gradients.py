import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from recurrent_oracle import OPTIMISED
from training_step import training_step

import nnlib as nn

RNG = np.random.default_rng(0)
TABLE, WEIGHT = np.float32(RNG.normal(size=(7, 3))), np.float32(RNG.normal(size=(3, 3)))
IDS = np.array([[5, 1, 5], [0, 2, 1]])


def model(**settings):
    return nn.Embedding(table=TABLE, **settings), WEIGHT


def in_scan(embed, ids):
    return jax.lax.scan(lambda total, step: (total + embed(step), None), jnp.zeros((3, 3)), ids)[0]


def feeding_a_scan(embed, ids):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h + x), h), jnp.ones((3, 3)), embed(ids))[0]


USES = {
    "once": (True, lambda embed, ids: embed(ids)),
    "several": (True, lambda embed, ids: embed(ids) * embed(ids[0]) + embed(6)),
    "more ids than rows": (True, lambda embed, ids: embed(jnp.tile(ids, 3))),
    "inner jit": (True, jax.jit(lambda embed, ids: embed(ids))),
    "feeding a scan": (True, feeding_a_scan),
    "vmap": (True, lambda embed, ids: jax.vmap(embed)(ids)),
    "unused": (True, lambda embed, ids: jnp.ones(3)),
    "scan": (False, in_scan),
    "scan and outside": (False, lambda embed, ids: in_scan(embed, ids) + embed(ids)),
    "tied": (False, lambda embed, ids: (embed(ids) @ embed.table.T)[..., 2:5]),
    "remat": (False, jax.checkpoint(lambda embed, ids: embed(ids))),
    "columns": (False, lambda embed, ids: embed.table[:, ids[1]]),
    "part of a row": (False, lambda embed, ids: embed.table[ids[0], :1] * jnp.ones(3)),
}


@pytest.mark.parametrize("stays_sparse, use", USES.values(), ids=USES)
def test_gradients_equal_jaxs_however_the_table_is_used(stays_sparse, use):
    def loss(model, ids):
        outputs = jnp.sin(use(model[0], ids) @ model[1])
        return outputs.sum(), {"outputs": outputs}

    @jax.jit
    def both(model, ids):
        ours = nn.value_and_grad(loss, has_aux=True)(model, ids)
        assert isinstance(ours[1][0].table, nn.Scatter) == stays_sparse
        return nn.dense(ours), jax.value_and_grad(loss, has_aux=True)(model, ids)

    ours, theirs = both(model(sparse=True, padding_id=2), IDS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), ours, theirs)


def test_a_dense_model_gets_exactly_jaxs_program():
    def loss(model):
        return (model[0](IDS) @ model[1]).sum(), model[1]

    ours, theirs = (jax.make_jaxpr(x.value_and_grad(loss, has_aux=True)) for x in (nn, jax))
    assert str(ours(model())) == str(theirs(model()))


def test_outside_jit_the_loss_runs_once_and_may_branch_on_values():
    calls = []

    def loss(scale, ids, embed, *, shift):
        calls.append(ids)
        total = embed(ids).sum()
        return scale * total + shift if total < 100 else 0.0

    embed = model(sparse=True)[0]
    value, (table, scale) = nn.value_and_grad(loss, (2, 0))(2.0, [4, 4], embed, shift=1.0)
    assert len(calls) == 1 and isinstance(table.table, nn.Scatter)
    np.testing.assert_allclose([value, scale], [4 * TABLE[4].sum() + 1, 2 * TABLE[4].sum()], 1e-5)
    np.testing.assert_array_equal(table.table, 4 * np.outer(np.arange(7) == 4, np.ones(3)))


def test_side_effects_of_the_backward_pass_still_happen():
    seen = []
    spy = jax.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g) or g,))
    nn.value_and_grad(lambda embed: 3 * spy(embed([4, 4]).sum()))(model(sparse=True)[0])
    jax.effects_barrier()
    assert seen == [3]


@pytest.mark.parametrize("padding_id", [-1, 0])
def test_padding_and_bad_ids_touch_no_row(padding_id):
    embed, optimizer = model(sparse=True, padding_id=padding_id)[0], nn.optim.adamw(0.1)
    step = jax.jit(training_step(optimizer, lambda embed, ids: jnp.nansum(embed(ids))))
    new = step(embed, optimizer.init(embed), np.array([padding_id, 3, -2, 7]))[0]
    np.testing.assert_array_equal(np.any(new.table != TABLE, axis=1), np.arange(7) == 3)


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, ids: model[0](ids).sum(),  # Its gradient does not need the lookup.
        lambda model, ids: (jnp.tanh(model[0](ids) @ model[1]) * model[0](ids[::-1])).sum(),
    ],
    ids=["linear", "two lookups"],
)
def test_a_donated_adam_step_needs_nothing_the_size_of_the_table(loss):
    def with_metric(model, ids):
        return loss(model, ids), (model[0](ids + 1).sum() > 0, jax.random.key(0))

    optimizer = optax.chain(nn.optim.clip_by_global_norm(1.0), nn.optim.adam(0.1))
    table, weight = (jax.ShapeDtypeStruct((rows, 64), jnp.float32) for rows in (10_000_000, 64))
    shapes = nn.Embedding(table=table, sparse=True, padding_id=0), weight
    step = jax.jit(training_step(optimizer, with_metric, has_aux=True), donate_argnums=(0, 1))
    lowered = step.lower(shapes, jax.eval_shape(optimizer.init, shapes), np.arange(1000))
    compiled = lowered.compile(OPTIMISED)

    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 1000 * 64 * 4
    assert not re.search(r"\[10000000,64\]\S* (copy|broadcast)\(", compiled.as_text())


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_ids_may_be_sharded_over_a_mesh(axis_type):
    mesh = jax.make_mesh((1,), ("data",), (axis_type,))
    embed, optimizer = model(sparse=True, padding_id=2)[0], nn.optim.sgd(1.0)
    step = jax.jit(training_step(optimizer, lambda embed, ids: embed(ids).sum()))
    with jax.set_mesh(mesh):
        new = step(embed, optimizer.init(embed), jax.device_put(IDS, jax.P("data")))[0]
    np.testing.assert_array_equal(new.table, TABLE - np.float32([1, 2, 0, 0, 0, 2, 0])[:, None])


def test_what_cannot_be_differentiated_is_named():
    embed = model(sparse=True)[0]
    with pytest.raises(TypeError, match=r"real scalar result.*\[3\]"):
        nn.value_and_grad(lambda embed: embed(1))(embed)
    with pytest.raises(TypeError, match=r"floating arguments.*\['count'\]"):
        nn.value_and_grad(lambda m: m["embed"](1).sum())({"embed": embed, "count": 1})
