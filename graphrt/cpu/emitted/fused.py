"""The ops that only fusion emits. They are never saved."""

from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Ints
from graphrt.kernels.layers.linalg import matmul
from graphrt.kernels.layers.norm import softmax
from graphrt.kernels.quantized.gguf import Format, dequantize_gguf
from graphrt.kernels.quantized.packing import dequantize_packed
from graphrt.kernels.table import op
from graphrt.kernels.tensors.index import gather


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
    repeats: int = 1,
) -> Array:
    """softmax(q k * scale + mask) v, where `k` is [..., width, keys], and all four broadcast.

    If `replaces`, an element of `mask` that is not 0 takes the score's place. A row of scores that has a NaN or +inf,
    or is all -inf, has NaN for weights; with `zero_nan` those are 0. Each head of `k` and `v`, along the dim before
    the last two, stands for `repeats` in a row.
    """
    if repeats != 1:
        k, v = xp.repeat(k, repeats, axis=-3), xp.repeat(v, repeats, axis=-3)
    scores = matmul(q, k) * scale
    if mask is not None:
        scores = xp.where(mask == 0, scores, mask) if replaces else scores + mask
    weights = softmax(scores)
    return matmul(xp.where(xp.isnan(weights), 0, weights) if zero_nan else weights, v)


@op
def _rotate_halves(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    return x * cos + xp.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin


@op
def _block_matmul(
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    rows: int,
    columns: int,
    bits: int,
    block_size: int,
    rounds: bool = False,
) -> Array:
    """`x` times the transpose of `dequantize_packed`. With `rounds`, each block of `x` is first rounded to int8."""
    w = dequantize_packed(codes, scales, zeros, rows=rows, columns=columns, bits=bits, block_size=block_size)
    return matmul(_rounded_by_block(x, block_size) if rounds and x.ndim and x.size else x, w, transpose_b=True)


def _rounded_by_block(x: Array, size: int) -> Array:
    size = min(size, depth := x.shape[-1])
    padded = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -depth % size)])
    blocks = padded.reshape(-1, size)
    largest = xp.abs(blocks).max(-1, keepdims=True)
    codes = xp.round(blocks * xp.where(largest > 1e-36, 127 / largest, 0))
    return (codes * (largest / 127)).reshape(padded.shape)[..., :depth]


@op
def _gguf_matmul(x: Array, data: Array, *, format: Format, shape: Ints) -> Array:
    """`x` times the transpose of `dequantize_gguf`."""
    return matmul(x, dequantize_gguf(data, format=format, shape=shape), transpose_b=True)


@op
def _gguf_rows(data: Array, indices: Array, *, format: Format, shape: Ints) -> Array:
    """`gather` from the matrix that `dequantize_gguf` gives. Only what is looked up is dequantised."""
    rows = gather(data.reshape(shape[0], -1), indices, axis=0)
    return dequantize_gguf(rows.reshape(-1), format=format, shape=(*indices.shape, shape[1]))
