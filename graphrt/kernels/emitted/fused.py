"""The ops that only fusion emits. They are never saved."""

from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array
from graphrt.kernels.layers.linalg import matmul
from graphrt.kernels.layers.norm import softmax
from graphrt.kernels.table import op


@op
def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float = 1.0,
    replaces: bool = False,
    zero_nan: bool = False,
) -> Array:
    """softmax(q k * scale + mask) v, where `k` is [..., width, keys], and all four broadcast.

    If `replaces`, an element of `mask` that is not 0 takes the score's place. A row of scores that has a NaN or +inf,
    or is all -inf, has NaN for weights; with `zero_nan` those are 0.
    """
    scores = matmul(q, k) * scale
    if mask is not None:
        scores = xp.where(mask == 0, scores, mask) if replaces else scores + mask
    weights = softmax(scores)
    return matmul(xp.where(xp.isnan(weights), 0, weights) if zero_nan else weights, v)
