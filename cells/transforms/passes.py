"""The three passes over a job, as descriptions that wait for a target to choose their back end."""

from dataclasses import dataclass, field
from typing import Literal

import jax
from jaxtyping import PyTree

from cells.backends import choice, reference
from cells.backends.job import Gradients, Job, Result, Saved, Target, Wanted
from cells.precision import PrecisionSettings
from cells.transforms import remat


@dataclass(frozen=True)
class Pass:
    """What to do with a job.

    | kind     | arguments                        | results                     |
    | infer    | job                              | result                      |
    | forward  | job                              | result, saved               |
    | backward | job, outputs, saved, cotangents  | gradients, None if unwanted |

    With `remat`, what is saved is the state at the start of each segment.
    """

    backend: str
    remat: bool
    kind: Literal["infer", "forward", "backward"] = "infer"
    wanted: Wanted = Wanted()
    depth: int = 0  # How many axes of members `vmap` has put before every array.
    settings: PrecisionSettings = field(default_factory=PrecisionSettings.current)

    def result_types(self, job: Job) -> PyTree:
        """The shape and dtype of each result, for one member."""
        if self.kind == "backward":
            return self._only_wanted(job.differentiable)

        def stacked(count: int, width: int) -> PyTree:
            return jax.ShapeDtypeStruct((count, job.batch, width), job.state[0].dtype)

        outputs = jax.ShapeDtypeStruct((*job.x.shape[:2], job.state[0].shape[1]), job.x.dtype)
        if self.kind == "infer":
            return outputs, job.state
        count = remat.segment_count(job.steps) if self.remat else job.steps
        states = jax.tree.map(lambda part: stacked(count, part.shape[1]), job.state)
        totals = stacked(count, job.weights.bias.shape[0])
        return (outputs, job.state), states if self.remat else Saved(totals, states[1])

    def run(self, target: Target, per_example: bool, job: Job, *rest: PyTree) -> PyTree:
        """Run on the back end that `target` gets. `per_example` is as for `choice.choose`."""
        backward = self.kind == "backward"
        name, _ = choice.choose(
            self.backend, job, target, per_example=per_example, backward=backward
        )
        passes = choice.passes(name, target)
        if backward:
            outputs, saved, cotangents = rest
            if self.remat:
                return self._only_wanted(
                    remat.backward(passes, job, saved, cotangents, self.wanted)
                )
            return self._only_wanted(passes.backward(job, outputs, saved, cotangents, self.wanted))
        if self.remat:
            result, saved = remat.forward(lambda part: passes.forward(part, False)[0], job)
        else:
            result, saved = passes.forward(job, self.kind == "forward")
        return result if self.kind == "infer" else (result, saved)

    def run_reference(self, job: Job, *rest: PyTree) -> PyTree:
        """The result or the gradients, by means that JAX can differentiate to any order.

        It starts again from the job, so the saved values need no derivatives of their own.
        """

        def run(arrays: Gradients) -> Result:
            moved = job.with_differentiable(arrays)
            if self.remat:
                return remat.forward(jax.checkpoint(lambda part: reference.run(part)), moved)[0]
            return reference.run(moved)

        with self.settings.restored():
            if self.kind != "backward":
                return run(job.differentiable)
            return self._only_wanted(jax.vjp(run, job.differentiable)[1](rest[-1])[0])

    def _only_wanted(self, gradients: Gradients) -> PyTree:
        d_weights, d_x, d_state = gradients
        return d_weights if self.wanted.weights else None, d_x if self.wanted.x else None, d_state
