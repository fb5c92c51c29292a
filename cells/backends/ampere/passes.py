"""The passes around the kernels, with the products that are made for all steps at once."""

from jaxtyping import Array

from cells.backends.ampere.layout import (
    Constants,
    crop,
    gates_apart,
    gates_joined,
    pad,
    pad_sequences,
    pad_units,
)
from cells.backends.backward import gradients_from_totals
from cells.backends.job import Gradients, Job, Result, Saved, Wanted
from cells.cell import by_gate, join
from cells.precision import matmul


def forward(job: Job, tuning: None, save: bool) -> tuple[Result, Saved | None]:
    from cells.backends.ampere import kernels  # Pallas is slow to import.

    time, job = job.time, job.in_running_order()
    cell, dtype, given = job.cell, job.x.dtype, Constants.of(job, backward=False)
    w, bias = pad_units((job.weights.input, job.weights.bias[None]), job)
    bias = by_gate(range(len(cell.gates)), bias)
    xw = matmul(pad_sequences(job.x), w, dtype) + join([bias.pop(j) for j in cell.inputs])[None]
    xw, state = gates_apart(xw, len(cell.inputs)), pad(job.state, job)

    result, saved = kernels.forward(job.step, given, xw, bias, state, dtype, save)
    if saved is not None:
        saved = crop(Saved(gates_joined(saved.totals), saved.memories), job)
    outputs, state = crop(result, job)
    return (time.from_running_order(outputs), state), saved


def backward(
    job: Job, tuning: None, outputs: Array, saved: Saved, cotangents: Result, wanted: Wanted
) -> Gradients:
    """`wanted` can be ignored, because XLA drops what nothing reads."""
    from cells.backends.ampere import kernels

    time, job, (d_outputs, d_last) = job.time, job.in_running_order(), cotangents
    cell, given, (totals, memories) = job.cell, Constants.of(job, backward=True), pad(saved, job)
    saved = Saved(gates_apart(totals, len(cell.gates)), memories)
    cotangents = pad((time.to_running_order(d_outputs), d_last), job, "constant")

    d_totals, *d_others = kernels.backward(job.step, given, saved, cotangents)
    d_totals, d_first, d_vectors = crop((gates_joined(d_totals), *d_others), job)
    d_weights, d_x = gradients_from_totals(job, time.to_running_order(outputs), d_totals)
    return d_vectors.placed_in(d_weights), time.from_running_order(d_x), d_first
