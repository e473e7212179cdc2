"""Small codes packed into bytes or words, and the products and lookups that read them as they are (com.microsoft)."""

import itertools
from typing import Any, Literal, get_args

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.registry import MICROSOFT
from graphrt.convert.onnx.types import dtype_of
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, TensorType
from graphrt.kernels.base import Ints
from graphrt.kernels.quantized import gguf

# What the 16 codes of bitsandbytes' two 4-bit types stand for.
_FP4 = np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]).ravel().tolist()
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


@lowers("com.microsoft.MatMulNBits")
def read_matmul_n_bits(
    node: Node,
    x: str,
    codes: str,
    scales: str,
    zeros: str | None = None,
    groups: str | None = None,
    bias: str | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> str:
    b = node.b
    node.untrainable(scales, zeros)
    layout: Any = {"rows": N, "columns": K, "bits": bits, "block_size": block_size}
    if groups is None:
        w = b.op("dequantize_packed", codes, scales, zeros, **layout, accuracy_level=accuracy_level)
    else:  # Each column names its block. Codes of 0 with scales of 1 give the zero points, negated.
        blank, ones = (b.op("expand", b.scalar(n, like), b.op("shape", like)) for n, like in enumerate((codes, scales)))
        firsts = b.op("slice", b.op("dequantize_packed", blank, ones, zeros, **layout), [0], [K], [1], [block_size])
        groups = b.op("slice", groups, [0], [K])
        offsets, factors = (b.op("gather", b.op("reshape", v, [N, -1]), groups, axis=1) for v in (firsts, scales))
        steps = b.op("cast_like", b.op("unpack", b.op("reshape", codes, [N, -1]), K, radix=2**bits), scales)
        w = b.op("mul", b.op("add", steps, offsets), factors)
    y = b.op("matmul", x, w, transpose_b=True)
    return b.op("add", y, bias) if bias else y


@lowers("com.microsoft.MatMulBnb4")
def read_matmul_bnb4(
    node: Node,
    x: str,
    codes: str,
    scales: str,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> str:
    b = node.b
    node.untrainable(scales)
    byte_values = np.array(list(itertools.product(_NF4 if quant_type else _FP4, repeat=2)), np.float32)
    flat = b.op("slice", b.op("reshape", b.op("gather", byte_values, codes), [-1]), [0], [N * K])
    w = b.op("reshape", b.op("dequantize", flat, scales, axis=0, block_size=block_size), [N, K])
    return b.op("matmul", x, w, transpose_b=bool(transB))


@lowers("com.microsoft.GatherBlockQuantized")
def read_gather_block_quantized(
    node: Node,
    codes: str,
    indices: str,
    scales: str,
    zeros: str | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> str:
    node.untrainable(scales)
    attrs: Any = {"axis": gather_axis, "block_axis": quantize_axis, "block_size": block_size, "bits": bits}
    return node.b.op("gather_quantized", codes, indices, scales, zeros, **attrs)


@writes("gather_quantized")
def write_gather_quantized(
    g: Writer,
    codes: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    block_size: int,
    axis: int,
    block_axis: int,
    bits: int,
) -> Value:
    axis, block_axis = codes.axis(axis), codes.axis(block_axis)
    if codes.dtype == "uint8":  # Only the rows that are looked up are unpacked.
        rows, factors, offsets = (table and table.take(indices.flat(), axis) for table in (codes, scales, zeros))
        assert rows and factors
        rows = g.op("unpack", rows, rows.dim(-1) * (8 // bits), radix=2**bits)
        offsets = g.op("unpack", offsets, scales.dim(-1), radix=2**bits) if offsets else g.constant(2 ** (bits - 1))
        y = _restored(rows, factors, offsets, block_axis, block_size or 2**62)
        return y.reshape(y.dims(0, axis), indices.dims(), y.dims(axis + 1))
    # No standard op gathers 4-bit elements.
    type_ = TensorType((*codes.shape[:axis], *indices.shape, *codes.shape[axis + 1 :]), scales.dtype)
    named = {"gather_axis": axis, "quantize_axis": block_axis, "block_size": block_size}
    return g.add("GatherBlockQuantized", [codes, indices, scales, *filter(None, [zeros])], [type_], named, MICROSOFT)[0]


def _restored(codes: Value, scales: Value, zeros: Value, axis: int, block_size: int) -> Value:
    """With zero points as floats, so that the opset need not have blocks."""
    return codes.g.op("dequantize", codes, scales, zeros.cast("float32"), axis=axis, block_size=block_size)


@lowers("DequantizePacked")
def read_dequantize_packed(node: Node, x: str, *, format: str, shape: Ints, output_dtype: int = 1) -> str:
    formats = {f"gguf:{name}": name for name in get_args(gguf.Format)}
    if format not in formats:
        raise GraphrtError(f"format={format!r} is not supported. Supported: {', '.join(formats)}.")
    y = node.b.op("dequantize_gguf", x, format=formats[format], shape=shape)
    return node.b.op("cast", y, dtype=dtype_of(output_dtype))


@writes("dequantize_packed")
def write_dequantize_packed(
    g: Writer,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    rows: int,
    columns: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
) -> Value:
    blocks = -(-columns // block_size)
    if zeros is None:
        zeros = g.constant(2 ** (bits - 1))
    elif zeros.dtype == "uint8":
        zeros = g.op("unpack", zeros.reshape(rows, -1), blocks, radix=2**bits)
    else:
        zeros = zeros.reshape(rows, blocks)
    matrix = g.op("unpack", codes.reshape(rows, -1), columns, radix=2**bits)
    return _restored(matrix, scales.reshape(rows, blocks), zeros, 1, block_size)


@lowers("Pack")
def read_pack(
    node: Node,
    x: str,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: Literal[2, 12] = 2,
) -> str:
    return node.b.op("pack", x, axis=axis, dtype=dtype_of(output_type), **_code(bits, radix, group_size))


def _code(bits: int | None, radix: int | None, group_size: int | None) -> dict[str, Any]:
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return {"radix": 2**bits}
    if bits is None and radix is not None and group_size is not None:
        return {"radix": radix, "group": group_size}
    raise GraphrtError("It needs either bits, from 1 to 8, or both radix and group_size.")


@writes("pack")
def write_pack(g: Writer, x: Value, *, radix: int, group: int, axis: int, dtype: str) -> Value:
    bits = _digits(_joined(x.move_axis(axis, -1), radix, group), 2, _width(radix, group))
    return _joined(bits, 2, 8 * DTYPES[dtype].itemsize).cast(dtype).move_axis(-1, axis)


def _joined(digits: Value, base: int, count: int) -> Value:
    """Each `count` digits of the last dim as one int64. Zeros fill the last group."""
    g, groups = digits.g, (digits.dim(-1) + (count - 1)) / count
    filled = g.op("pad", digits.cast("int64"), g.vector(0, groups * count - digits.dim(-1)), None, [-1])
    return filled.reshape(digits.dims(0, -1), groups, count) @ g.vector([base**k for k in range(count)])


def _digits(numbers: Value, base: int, count: int) -> Value:
    """Each number of the last dim as `count` digits."""
    wide = numbers.cast("int32" if DTYPES[numbers.dtype].itemsize < 4 else "int64")
    digits = wide.unsqueeze(-1) / [base**k for k in range(count)] % base
    return digits.reshape(numbers.dims(0, -1), numbers.dim(-1) * count)


def _width(radix: int, group: int) -> int:
    return (radix**group - 1).bit_length()


@lowers("Unpack")
def read_unpack(
    node: Node,
    x: str,
    count: str,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> str:
    return node.b.op("unpack", x, count, axis=axis, **_code(bits, radix, group_size))


@writes("unpack")
def write_unpack(g: Writer, x: Value, count: Value, *, radix: int, group: int, axis: int) -> Value:
    words, width, word = x.move_axis(axis, -1), _width(radix, group), 8 * DTYPES[x.dtype].itemsize
    if group == 1 and word % width == 0:  # No code crosses a word.
        codes = _digits(words, 2**width, word // width)
    else:
        codes = _digits(_joined(_digits(words, 2, word), 2, width), radix, group)
    return codes.cut(-1, 0, count).cast("uint8").move_axis(-1, axis)


def _takes_blocks(bits: int, block_size: int) -> bool:
    """Whether onnxruntime has kernels for such codes."""
    return bits in (2, 4, 8) and block_size in (16, 32, 64, 128, 256)


def packed_product(x: Value, w: Value) -> Value | None:
    """`x` times the transpose of `w`, if that is a packed matrix. The weights then stay packed in memory."""
    call = w.made_by.get("dequantize_packed")
    if call is None or x.dtype not in ("float32", "float16") or x.type.shape is None:
        return None
    (codes, scales, zeros), attrs = call.first(3), call.attrs
    rows, columns, bits, block_size = (attrs[name] for name in ("rows", "columns", "bits", "block_size"))
    shape = [rows, -(-columns // block_size), block_size * bits // 8]
    if not _takes_blocks(bits, block_size) or codes.dtype != "uint8" or codes.fixed() != shape:
        return None
    zeros = zeros if zeros is None or zeros.dtype == "uint8" else x.like(zeros)
    named = {"K": columns, "N": rows, "bits": bits, "block_size": block_size}
    named |= {"accuracy_level": level} if (level := attrs.get("accuracy_level")) else {}
    operands = [x, codes, scales, *filter(None, [zeros])]
    return x.g.add("MatMulNBits", operands, [TensorType((*x.shape[:-1], rows), x.dtype)], named, MICROSOFT)[0]
