"""Small unsigned codes, packed into bytes or words with the least significant bit first."""

from typing import Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, with_dim
from graphrt.kernels.arrays import xp
from graphrt.kernels.base import Array, Static
from graphrt.kernels.operands import dtype_for
from graphrt.kernels.quantized.quantize import dequantize, dequantized_dtype
from graphrt.kernels.table import op


def _grouped(x: Array, size: int) -> Array:
    """The last dim in groups of `size`, with zeros to fill the last one."""
    count = -(-x.shape[-1] // size)
    return xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * size - x.shape[-1])]).reshape(*x.shape[:-1], count, size)


def _powers(base: int, count: int) -> Array:
    wide = base**count > 2**32
    if wide and dtype_for("uint64") != np.uint64:
        raise GraphrtError("Groups of over 32 bits need JAX's 64-bit mode. Use `run`, or `with jax.enable_x64():`.")
    return xp.array([base**k for k in range(count)], np.uint64 if wide else np.uint32)


def _joined(digits: Array, base: int, count: int) -> Array:
    """Each `count` digits of the last dim as one number."""
    powers = _powers(base, count)
    return (_grouped(digits, count).astype(powers.dtype) * powers).sum(-1, powers.dtype)


def _digits(numbers: Array, base: int, count: int) -> Array:
    """Each number of the last dim as `count` digits."""
    powers = _powers(base, count)
    digits = numbers.astype(powers.dtype)[..., None] // powers % base
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * count)


def _width(radix: int, group: int) -> int:
    if not 2 <= radix <= 256 or not 1 <= group < 64 or radix**group >= 2**63:
        raise GraphrtError(f"Groups of {group} codes below {radix} cannot be packed: a group must fit in 63 bits.")
    return (radix**group - 1).bit_length()


@op(types=lambda x, *, axis, dtype: Fact(dtype, with_dim(x.shape, axis, None)))
def pack(x: Array, *, radix: int, group: int = 1, axis: int = -1, dtype: Literal["uint8", "uint32"] = "uint8") -> Array:
    """Read each `group` codes along `axis` as the digits of a number in base `radix`, and join those numbers' bits."""
    width = _width(radix, group)
    bits = _digits(_joined(xp.moveaxis(x, axis, -1), radix, group), 2, width)
    return xp.moveaxis(_joined(bits, 2, 8 * dtype_for(dtype).itemsize).astype(dtype), -1, axis)


@op(types=lambda x, count, *, axis: Fact("uint8", with_dim(x.shape, axis, count.first_size)))
def unpack(x: Array, count: Static, *, radix: int, group: int = 1, axis: int = -1) -> Array:
    """The `count` uint8 codes along `axis` that `pack` made `x` from."""
    return xp.moveaxis(_unpacked(xp.moveaxis(x, axis, -1), int(count.item()), radix, group), -1, axis)


def _unpacked(words: Array, count: int, radix: int, group: int = 1) -> Array:
    width, word = _width(radix, group), 8 * words.dtype.itemsize
    if not 0 <= -(-count // group) * width <= words.shape[-1] * word:
        raise GraphrtError(f"{words.shape[-1]} words of {word} bits do not hold {count} codes.")
    if group == 1 and word % width == 0:  # No code crosses a word.
        codes = (words[..., None] >> xp.arange(0, word, width, words.dtype)) & (2**width - 1)
        codes = codes.reshape(*words.shape[:-1], words.shape[-1] * word // width)
    else:
        codes = _digits(_joined(_digits(words, 2, word), 2, width), radix, group)
    return codes[..., :count].astype(np.uint8)


def _dequantize_packed_type(codes: Fact, scales: Fact, *, rows: int, columns: int) -> Fact:
    return Fact(dequantized_dtype(scales), (rows, columns))


@op(quantized=True, types=_dequantize_packed_type)
def dequantize_packed(
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    rows: int,
    columns: int,
    bits: int,
    block_size: int,
    accuracy_level: int = 0,
) -> Array:
    """A [rows, columns] matrix from rows of packed codes, with a scale for each block of a row.

    Zero points are packed likewise if they are uint8, and otherwise floats. Omitted, they are the middle code.
    Without any codes the matrix is zero. An `accuracy_level` of 4 lets a product with the matrix round each block of
    its other operand to int8.
    """
    if not codes.size:
        return xp.zeros((rows, columns), scales.dtype)
    blocks = -(-columns // block_size)
    if zeros is None:
        zeros = xp.asarray(2 ** (bits - 1))
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros.reshape(rows, -1), blocks, 2**bits)
    else:
        zeros = zeros.reshape(rows, blocks)
    matrix = _unpacked(codes.reshape(rows, -1), columns, 2**bits)
    return dequantize(matrix, scales.reshape(rows, blocks), zeros, axis=1, block_size=block_size)
