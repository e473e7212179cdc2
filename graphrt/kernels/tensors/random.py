"""Random numbers. They follow the seed of the run; an op with a `seed` of its own draws the same ones in every run."""

import numpy as np

from graphrt.ir.facts import Fact, with_dim
from graphrt.kernels.arrays import rng
from graphrt.kernels.base import Array, Context, DType, Static
from graphrt.kernels.operands import dtype_for, ints, widened
from graphrt.kernels.table import op


def _key(ctx: Context, seed: int | None) -> Array:
    return ctx.key() if seed is None else rng.key(seed % 2**31)


def _random_type(shape: Fact, *, dtype: str) -> Fact:
    return Fact(dtype, shape.sizes)


@op(random=True, types=_random_type)
def random_uniform(
    ctx: Context, shape: Static, *, low: float = 0, high: float = 1, dtype: DType = "float32", seed: int | None = None
) -> Array:
    return rng.uniform(_key(ctx, seed), ints(shape), dtype_for(dtype), low, high)


@op(random=True, types=_random_type)
def random_normal(
    ctx: Context, shape: Static, *, mean: float = 0, scale: float = 1, dtype: DType = "float32", seed: int | None = None
) -> Array:
    drawn = rng.normal(_key(ctx, seed), ints(shape), np.promote_types(dtype_for(dtype), np.float32))
    return (drawn * scale + mean).astype(dtype_for(dtype))


@op(random=True, types=lambda logits, *, count, dtype: Fact(dtype, with_dim(logits.shape, -1, count)))
def random_categorical(
    ctx: Context, logits: Array, *, count: int = 1, dtype: DType = "int64", seed: int | None = None
) -> Array:
    """Draw `count` classes, with replacement, from each row of unnormalised log-probabilities."""
    rows = widened(logits).astype(np.float32)[..., None, :]
    return rng.categorical(_key(ctx, seed), rows, shape=(*logits.shape[:-1], count)).astype(dtype_for(dtype))
