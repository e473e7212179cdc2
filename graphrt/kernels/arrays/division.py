"""Division that is rounded correctly, so that 49 / 49 is 1 and a tie stays one, whatever rounds the result next.

XLA multiplies by the rounded reciprocal of a divisor that is broadcast, and its float32 division on a GPU may be two
units in the last place off.
"""

from typing import Any

import numpy as np

from graphrt.kernels.arrays import ON_NUMPY, jax, lax, on_accelerators, transformed, with_slopes, xp


# JAX's own slopes square an operand first, which overflows or vanishes in float32 while the true slope is finite.
@with_slopes(lambda dx, _, x, y: dx / y, lambda dy, result, x, y: -(dy / y) * result)
def quotient(x: Any, y: Any) -> Any:
    """x / y, of two arrays of one dtype."""
    return x / y if ON_NUMPY.get() else _divided(x, y)


@transformed(lambda divide: jax.jit(divide, inline=True))
def _divided(x: Any, y: Any) -> Any:
    rough = x / xp.where(xp.isnan(x), x, y)  # The divisor is no longer a broadcast.
    if rough.dtype != np.float32:
        return rough
    return on_accelerators(lambda: corrected(rough, x, y), rough)


def corrected(rough: Any, x: Any, y: Any) -> Any:
    """One step of Newton's method. The halves' products are exact, so the remainder is too, unless it underflows."""
    (q_high, q_low), (y_high, y_low) = _halves(rough), _halves(y)
    remainder = x - q_high * y_high - q_high * y_low - q_low * y_high - q_low * y_low
    better = rough + remainder / y
    return xp.where(xp.isfinite(better) & (xp.abs(x) > 2.0**-80), better, rough)


def _halves(x: Any) -> tuple[Any, Any]:
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint32) & np.uint32(0xFFFFF000), np.float32)
    return high, x - high
