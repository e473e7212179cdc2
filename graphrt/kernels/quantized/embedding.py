"""Looking up rows of a table that stays quantised."""

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, with_dim
from graphrt.ir.sizes import quotient
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array
from graphrt.kernels.operands import axis_of
from graphrt.kernels.quantized.packing import unpack
from graphrt.kernels.quantized.quantize import dequantize, dequantized_dtype
from graphrt.kernels.table import op
from graphrt.kernels.tensors.index import gather, index_lanes


def _gather_quantized_type(codes: Fact, indices: Fact, scales: Fact, *, axis: int, bits: int) -> Fact:
    if codes.shape is None or codes.dtype is None or indices.shape is None:
        return Fact(dequantized_dtype(scales))
    last = quotient((codes.shape[-1], 8), [bits]) if codes.dtype == "uint8" else codes.shape[-1]
    return Fact(dequantized_dtype(scales), with_dim(with_dim(codes.shape, -1, last), axis, *indices.shape))


@op(quantized=True, types=_gather_quantized_type, batch=lambda x, indices, *, axis: index_lanes(x, indices, axis))
def gather_quantized(
    codes: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    block_size: int,
    axis: int = 0,
    block_axis: int = 1,
    bits: int = 4,
) -> Array:
    """`gather` from a table with a scale for each block of `block_axis`. Only what is looked up is dequantised.

    uint8 codes and zero points hold `bits`-wide numbers along the last dim, and their default zero is the middle one.
    """
    axis, block_axis = axis_of(axis, codes.ndim), axis_of(block_axis, codes.ndim)
    packed = codes.dtype == np.uint8
    if axis == block_axis or (packed and axis == codes.ndim - 1) or scales.ndim != codes.ndim:
        raise GraphrtError(
            f"Gathering along axis {axis} of {codes.shape} codes with {scales.shape} scales is not supported: "
            "the scales need the codes' rank, and blocks and packing need another axis."
        )
    rows, factors = (gather(table, indices.ravel(), axis=axis) for table in (codes, scales))
    offsets = None if zeros is None else gather(zeros, indices.ravel(), axis=axis)
    if packed:
        rows = unpack(rows, np.array(rows.shape[-1] * 8 // bits), radix=2**bits)
        middle = xp.asarray(2 ** (bits - 1))
        offsets = middle if offsets is None else unpack(offsets, np.array(scales.shape[-1]), radix=2**bits)
    y = dequantize(rows, factors, offsets, axis=block_axis, block_size=block_size or rows.shape[block_axis])
    return y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
