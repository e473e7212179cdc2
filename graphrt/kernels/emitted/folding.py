"""What surrounds the compiled executor's layers: changes of layout, and the arithmetic that is folded into weights."""

import jax
import ml_dtypes
import numpy as np

from graphrt.kernels.arrays import ON_NUMPY, xp
from graphrt.kernels.base import Array
from graphrt.kernels.table import op


@op(folds=True)
def _channels_last(x: Array, *, before: int = 0, after: int = 0) -> Array:
    """Add dims of size 1 `before` and `after` those of `x`, then move axis 1 to the end."""
    return xp.moveaxis(x.reshape((1,) * before + x.shape + (1,) * after), 1, -1)


@op(folds=True)
def _channels_first(x: Array, *, rank: int | None = None) -> Array:
    """`rank` is that of `x`, where a pass knows it."""
    return xp.moveaxis(x, -1, 1)


@op(folds=True)
def _per_channel(x: Array, *, channels: int) -> Array:
    """One number, or one for each channel, as a vector."""
    return xp.broadcast_to(x.reshape(-1), (channels,))


@op(folds=True)
def _fold_norm(scale: Array, shift: Array, mean: Array, variance: Array, *, epsilon: float) -> tuple[Array, Array]:
    """The factor and the term that stand for a batch norm."""
    factor = scale / xp.sqrt(variance + np.float32(epsilon))
    return factor, shift - mean * factor


@op(folds=True)
def _round(x: Array) -> Array:
    """A float32 `x` with the digits of bfloat16."""
    return x.astype(ml_dtypes.bfloat16).astype(x.dtype) if ON_NUMPY.get() else jax.lax.reduce_precision(x, 8, 7)
