"""Attention in 16-bit floats on an accelerator, whose products are far faster in those than in float32."""

import functools
from collections.abc import Sequence

from graphrt.kernels.arrays import jax, xp
from graphrt.kernels.base import Array


def fits_half_attention(q: Array, k: Array, v: Array) -> bool:
    halves = q.dtype.name in ("float16", "bfloat16") and q.dtype == k.dtype == v.dtype
    return halves and k.shape == v.shape and q.size > 0 and k.size > 0


def half_attention(
    q: Array, k: Array, v: Array, bias: Array | None, seen: Sequence[Array], scale: float | None
) -> Array:
    """All are [batch, heads, time, width]. A key counts where all of `seen` are true, and `bias` is not -inf."""
    scores = (*q.shape[:3], k.shape[2])
    if bias is not None:
        seen, bias = [*seen, bias != -xp.inf], xp.broadcast_to(xp.where(bias == -xp.inf, 0, bias), scores)
    mask = xp.broadcast_to(functools.reduce(xp.logical_and, seen), scores) if seen else None
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    y = jax.nn.dot_product_attention(q, k, v, bias=bias, mask=mask, scale=scale).swapaxes(1, 2)
    return y if mask is None else xp.where(mask.any(-1, keepdims=True), y, 0)
