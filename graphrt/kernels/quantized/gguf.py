"""Weights in GGUF's block formats. A block is a row of bytes: its scales, and then or first its packed codes."""

import math
from typing import Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES
from graphrt.ir.facts import Fact
from graphrt.kernels.arrays import lax, xp
from graphrt.kernels.base import Array, Ints
from graphrt.kernels.table import op

Format = Literal["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "mxfp4"]

_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "iq4_nl": 18, "mxfp4": 17}  # For 32 numbers.
_BYTES |= {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210}  # For 256.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@op(quantized=True, types=lambda *, shape: Fact("float32", shape))
def dequantize_gguf(data: Array, *, format: Format, shape: Ints) -> Array:
    """The float32 tensor that the uint8 blocks in `data` hold."""
    width, size = 256 if format.endswith("_k") else 32, _BYTES[format]
    count = math.prod(shape) // width
    if not shape or shape[-1] % width or (data.dtype, data.shape) != (np.uint8, (count * size,)):
        raise GraphrtError(f"The data does not fit shape {list(shape)}: {format} has {size} bytes for {width} numbers.")
    blocks = data.reshape(count, size)
    return (_long_blocks if width == 256 else _short_blocks)(blocks, format).reshape(shape)


def _short_blocks(blocks: Array, format: str) -> Array:
    codes = _codes(blocks[:, -16:], 4, 16)
    if format == "mxfp4":
        scale = lax.bitcast_convert_type(blocks[:, :1], DTYPES["float8_e8m0fnu"]).astype(np.float32)
        return xp.where(codes & 8, -scale, scale) * xp.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes & 7]
    scale = _half(blocks, 0)
    if format == "q8_0":
        return scale * blocks[:, 2:].view(np.int8)
    if format == "iq4_nl":
        return scale * xp.array(_IQ4_LEVELS, np.float32)[codes]
    if five_bits := format.startswith("q5"):
        codes |= _codes(blocks[:, -20:-16], 1, 1) << 4
    return scale * codes + _half(blocks, 2) if format.endswith("_1") else scale * (codes - (16 if five_bits else 8))


def _long_blocks(blocks: Array, format: str) -> Array:
    """Each part of a block has a small integer of its own, which multiplies the block's scale."""
    if format == "q2_k":
        scales, lows = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
        return xp.repeat(scales, 16, 1) * _codes(blocks[:, 16:80], 2, 32) - xp.repeat(lows, 16, 1)
    if format == "q3_k":
        codes = _codes(blocks[:, 32:96], 2, 32) | _codes(blocks[:, :32], 1, 32) << 2
        scales = _codes(blocks[:, 96:104], 4, 8) | _codes(blocks[:, 104:108], 2, 4) << 4
        return xp.repeat(_half(blocks, 108) * (scales - 32), 16, 1) * (codes - 4)
    if format == "q6_k":
        codes = _codes(blocks[:, :128], 4, 64) | _codes(blocks[:, 128:192], 2, 32) << 4
        return xp.repeat(_half(blocks, 208) * blocks[:, 192:208].view(np.int8), 16, 1) * (codes - 32)

    def factors(first: Array, nibbles: Array, scale: Array) -> Array:
        """Eight 6-bit numbers. The last four take their top bits from those that the first four leave over."""
        return xp.repeat(scale * xp.concatenate([first & 63, nibbles | first >> 6 << 4], 1), 32, 1)

    codes = _codes(blocks[:, -128:], 4, 32)
    if format == "q5_k":
        codes |= _codes(blocks[:, 16:48], 1, 32) << 4
    scales = factors(blocks[:, 4:8], blocks[:, 12:16] & 15, _half(blocks, 0))
    return scales * codes - factors(blocks[:, 8:12], blocks[:, 12:16] >> 4, _half(blocks, 2))


def _half(blocks: Array, offset: int) -> Array:
    return lax.bitcast_convert_type(blocks[:, offset : offset + 2], np.float16).astype(np.float32)[:, None]


def _codes(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes give the codes in all their lowest bits, then those in their next bits, and so on."""
    count, size = data.shape
    planes = data.reshape(count, size // run, 1, run) >> xp.arange(0, 8, bits, np.uint8)[:, None]
    return (planes & 2**bits - 1).astype(np.int8).reshape(count, size * 8 // bits)
