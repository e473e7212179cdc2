"""The fused ops that read codes as they are stored."""

from graphrt.ir.facts import Fact
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Ints
from graphrt.kernels.elementwise.arithmetic import add
from graphrt.kernels.layers.linalg import matmul, matmul_type
from graphrt.kernels.quantized.gguf import Format, dequantize_gguf
from graphrt.kernels.quantized.packing import dequantize_packed
from graphrt.kernels.quantized.quantize import dequantize
from graphrt.kernels.table import op
from graphrt.kernels.tensors.index import gather


@op(product=True, quantized=True, types=lambda x, *, rows, columns: matmul_type(x, Fact(x.dtype, (columns, rows))))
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


@op(product=True, quantized=True, types=lambda x, *, shape: matmul_type(x, Fact(x.dtype, shape[::-1])))
def _gguf_matmul(x: Array, data: Array, *, format: Format, shape: Ints) -> Array:
    """`x` times the transpose of `dequantize_gguf`."""
    return matmul(x, dequantize_gguf(data, format=format, shape=shape), transpose_b=True)


def _gguf_rows_type(data: Fact, indices: Fact, *, shape: tuple[int, ...]) -> Fact:
    return Fact("float32", None if indices.shape is None else (*indices.shape, shape[1]))


@op(quantized=True, types=_gguf_rows_type)
def _gguf_rows(data: Array, indices: Array, *, format: Format, shape: Ints) -> Array:
    """`gather` from the matrix that `dequantize_gguf` gives. Only what is looked up is dequantised."""
    rows = gather(data.reshape(shape[0], -1), indices, axis=0)
    return dequantize_gguf(rows.reshape(-1), format=format, shape=(*indices.shape, shape[1]))


@op(quantized=True)
def _add_codes(x: Array, codes: Array, scale: Array, zero: Array) -> Array:
    return add(x, dequantize(codes, scale, zero))
