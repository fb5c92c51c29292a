"""The stages of a step, in plain JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp
from jaxtyping import Array

from cells.activations import activate, activate_by_tanh
from cells.backends.job import Job
from cells.backends.products import PROJECTION, Product
from cells.step import Stages


@dataclass(eq=False)
class Pointwise(Stages):
    """The stages without the products, which is all that a backward pass needs."""

    job: Job
    unit_numbers: Array | None = field(default=None, kw_only=True)  # By default, the columns'.

    def activate(self, name: str | None, total: Array) -> Array:
        apply = activate_by_tanh if self.job.cell.tolerates_rounded_gates else activate
        return apply(name, total)

    def units(self, like: Array) -> Array:
        return super().units(like) if self.unit_numbers is None else self.unit_numbers


@dataclass(eq=False)
class Products(Pointwise):
    """The stages of a forward step. `made` keeps each recurrent product's result."""

    times: Mapping[Product, Callable[[Array], Array]]
    bias: Array
    read_xw: Callable[[int, int], Array]  # From a first column and a count.
    made: dict[Product, Array] = field(default_factory=dict)

    def totals(self, gates: tuple[int, ...], rows: Array | None) -> list[Array]:
        if rows is not None:
            self.made[gates] = self.times[gates](rows)
        # Each gate slices its own total: XLA does not vectorise a fusion that reads a slice twice.
        return [self.joined((j,)) for j in gates]

    def project(self, rows: Array) -> Array:
        return self.times[PROJECTION](rows)

    def joined(self, gates: tuple[int, ...]) -> Array:
        """The totals of neighbouring gates that sum the same terms, side by side."""
        job, width, first = self.job, self.job.width, gates[0]
        size = len(gates) * width
        sums = jnp.broadcast_to(self.bias[first * width :][:size], (job.batch, size))
        if first in job.cell.inputs:
            sums += self.read_xw(job.cell.inputs.index(first) * width, size)
        for product, su in self.made.items():
            if first in product:
                sums += su[:, product.index(first) * width :][:, :size]
        return sums
