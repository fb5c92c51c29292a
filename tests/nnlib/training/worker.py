"""A small run for test_processes.py to start, kill and spread over devices and processes."""

import functools
import json
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxlib import _jax

import nnlib as nn

STEPS = 12


def loss(model, batch, key, state):
    def advance(h, x):
        h = jnp.tanh(x @ model["input"] + h @ model["recurrent"] + model["bias"])
        return h, h

    x = batch["x"] * jax.random.bernoulli(key, 0.8, batch["x"].shape)
    h, outputs = jax.lax.scan(advance, state["h"], x.swapaxes(0, 1))
    value = jnp.mean((outputs - batch["target"]) ** 2, where=batch["mask"].T[..., None])
    return value, {"h": h, "calls": state["calls"] + 1}


def batches(step):
    random = np.random.default_rng(step)
    # Devices get unequal numbers of live steps, so a mean of their means would be wrong.
    mask = np.arange(5) < random.integers(1, 6, (8, 1))
    return {"x": random.normal(size=(8, 5, 2)).astype(np.float32), "mask": mask, "target": 0.5}


def fit(**changes):
    random = np.random.default_rng(0)
    shapes = {"input": (2, 3), "recurrent": (3, 3), "bias": (3,)}
    arguments = {
        "model": {name: random.normal(size=n).astype(np.float32) for name, n in shapes.items()},
        "loss": loss,
        "batches": batches,
        "optimizer": optax.adam(0.05),
        "key": jax.random.key(0),
        "steps": STEPS,
        "state": {"h": np.zeros((8, 3), np.float32), "calls": 0},
        "every": 4,
        "progress": False,
    }
    return nn.fit(**arguments | changes)


def stop_early(mesh, path):
    """Resume a run with a best model, a frozen leaf and metrics, until its patience ends."""

    def with_metrics(*arguments):
        value, state = loss(*arguments)
        return value, state, {"twice": 2 * value}

    settings = {"loss": with_metrics, "has_aux": True, "frozen": "input", "patience": 1}
    settings |= {"mesh": mesh, "checkpoint": path, "validate": lambda model: 1.0}
    first, result = fit(steps=4, **settings), fit(**settings)
    same = jax.tree.all(jax.tree.map(np.array_equal, result.best, first.model))
    return [result.step, result.best_step, same]


def die_at(function, call, path):
    """SIGKILL this process at a system call of a save, or half way through its write."""
    original, calls = getattr(os, function), []

    def fatal(*arguments):
        calls.append(arguments)
        if len(calls) == int(call):
            if function == "fsync":
                os.ftruncate(arguments[0], os.fstat(arguments[0]).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    setattr(os, function, fatal)
    fit(checkpoint=path)


def four_devices(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("hosts", "data"))
    fit(mesh=mesh, checkpoint=f"{folder}/run", steps=5)
    with jax.set_mesh(mesh):
        result = fit(mesh=mesh, checkpoint=f"{folder}/run", validate=lambda m: m["bias"].sum())
    state = nn.load(f"{folder}/run", result.state, under="state")
    report = {"rows": [s["h"].addressable_shards[0].data.shape[0] for s in (result.state, state)]}
    with jax.set_mesh(mesh):
        report["kept"] = stop_early(mesh, f"{folder}/early")
    try:
        fit(mesh=mesh, batches=lambda step: {"x": np.zeros(6)})
    except ValueError as error:
        report["error"] = str(error)
    print(json.dumps(report))


def one_of_two(process, port, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen at the host name's address, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh, writes = jax.make_mesh((4,), ("data",)), []
    sys.addaudithook(lambda event, details: event == "os.rename" and writes.append(details[1]))
    path = Path(folder).resolve() / "run"
    # Only one process runs out of time, and both must stop.
    paused = fit(mesh=mesh, checkpoint=path, seconds=1e-9 if process == "1" else 1e9)
    result = fit(mesh=mesh, checkpoint=path, validate=lambda model: model["bias"].sum())
    report = {"paused": paused.step, "loss": result.history.loss, "errors": []}
    report["kept"] = stop_early(mesh, path.with_name("early"))
    for unusable in path / "inside", f"{path}{'' if process == '0' else '-missing'}":
        try:
            fit(mesh=mesh, checkpoint=unusable)
        except (OSError, RuntimeError, ValueError) as error:
            report["errors"].append(type(error).__name__)
    print(json.dumps(report | {"writes": writes.count(str(path))}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
