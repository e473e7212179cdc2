"""The fused ops of transformers."""

from graphrt.ir.facts import Fact, broadcast, with_dim
from graphrt.ir.sizes import product
from graphrt.kernels.arrays import lax, vmap, xp
from graphrt.kernels.base import Array, Static
from graphrt.kernels.checks import require
from graphrt.kernels.layers.linalg import matmul, matmul_type
from graphrt.kernels.layers.norm import softmax
from graphrt.kernels.table import op


def _attention_type(q: Fact, k: Fact, v: Fact, mask: Fact | None, *, repeats: int) -> Fact:
    if repeats != 1:
        k, v = (
            Fact(x.dtype, x.shape and with_dim(x.shape, len(x.shape) - 3, product((x.shape[-3], repeats))))
            for x in (k, v)
        )
    scores = matmul_type(q, k)
    return matmul_type(Fact(scores.dtype, broadcast(scores.shape, () if mask is None else mask.shape)), v)


@op(types=_attention_type)
def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float = 1.0,
    replaces: bool = False,
    zero_nan: bool = False,
    repeats: int = 1,
    half: bool = False,
) -> Array:
    """softmax(q k * scale + mask) v, where `k` is [..., width, keys], and all four broadcast.

    If `replaces`, an element of `mask` that is not 0 takes the score's place. A row of scores that has a NaN or +inf,
    or is all -inf, has NaN for weights; with `zero_nan` those are 0. Each head of `k` and `v`, along the dim before
    the last two, stands for `repeats` in a row. With `half`, the products may round their operands to bfloat16.
    """
    if repeats != 1:
        k, v = xp.repeat(k, repeats, axis=-3), xp.repeat(v, repeats, axis=-3)
    is_half = q.dtype.itemsize == 2  # Only under JAX, off the CPU.
    scores = (xp.matmul(q, k, preferred_element_type="float32") if is_half else matmul(q, k)) * scale
    if mask is not None:
        scores = xp.where(mask == 0, scores, mask) if replaces else scores + mask
    weights = softmax(scores).astype(v.dtype) if is_half else softmax(scores)
    return matmul(xp.where(xp.isnan(weights), 0, weights) if zero_nan else weights, v)


@op(types=lambda x, cos, sin: Fact(x.dtype, broadcast(broadcast(x.shape, cos.shape), sin.shape)))
def _rotate_halves(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    return x * cos + xp.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin


def _grow_cache_type(room: Fact, new: Fact, starts: Fact, length: Fact) -> Fact:
    return Fact(new.dtype, with_dim(new.shape or (None,) * 4, 2, length.single))


@op(mixes_floats=True, types=_grow_cache_type)
def _grow_cache(room: Array, new: Array, starts: Array, length: Static) -> Array:
    """The first `length` steps of `room`, with `new` at each sample's start, or at the one start of all."""
    starts = xp.broadcast_to(starts.ravel(), room.shape[:1])
    require((starts >= 0) & (starts + new.shape[2] <= room.shape[2]), "The new keys do not fit the cache.")
    write = vmap(lambda cache, rows, at: lax.dynamic_update_slice_in_dim(cache, rows, at, 1))
    return write(room.astype(new.dtype), new, starts)[:, :, : int(length.item())]
