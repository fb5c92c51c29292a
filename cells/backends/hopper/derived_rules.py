"""Lowering rules for operations that a derived backward pass emits and Mosaic GPU lacks."""

import jax
from jax import lax
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import ad


def register() -> None:
    lane = plgpu.LoweringSemantics.Lane
    lowering.register_lowering_rule(ad.add_jaxvals_p, lane)(lambda _, x, y: x + y)
    if jax.__version_info__ < (0, 12):
        lowering.register_lowering_rule(lax.integer_pow_p, lane)(_integer_power)


def _integer_power(
    context: lowering.LoweringRuleContext, x: FragmentedArray, y: int
) -> FragmentedArray:
    """The derivative of a quotient has a power of −2."""
    power = lowering._integer_pow_lowering_rule
    return 1.0 / power(context, x, -y) if y < -1 else power(context, x, y)
