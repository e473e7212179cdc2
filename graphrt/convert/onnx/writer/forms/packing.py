"""Small codes packed into bytes or words, and the products and lookups that read them as they are."""

from graphrt.convert.onnx.writer.graph import MICROSOFT, Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.ir import DTYPES, TensorType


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


@writes("pack")
def pack(g: Graph, x: Value, *, radix: int, group: int, axis: int, dtype: str) -> Value:
    bits = _digits(_joined(x.move_axis(axis, -1), radix, group), 2, _width(radix, group))
    return _joined(bits, 2, 8 * DTYPES[dtype].itemsize).cast(dtype).move_axis(-1, axis)


@writes("unpack")
def unpack(g: Graph, x: Value, count: Value, *, radix: int, group: int, axis: int) -> Value:
    words, width, word = x.move_axis(axis, -1), _width(radix, group), 8 * DTYPES[x.dtype].itemsize
    if group == 1 and word % width == 0:  # No code crosses a word.
        codes = _digits(words, 2**width, word // width)
    else:
        codes = _digits(_joined(_digits(words, 2, word), 2, width), radix, group)
    return codes.cut(-1, 0, count).cast("uint8").move_axis(-1, axis)


def _restored(codes: Value, scales: Value, zeros: Value, axis: int, block_size: int) -> Value:
    """With zero points as floats, so that the opset need not have blocks."""
    return codes.g.op("dequantize", codes, scales, zeros.cast("float32"), axis=axis, block_size=block_size)


@writes("dequantize_packed")
def dequantize_packed(
    g: Graph,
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


@writes("gather_quantized")
def gather_quantized(
    g: Graph,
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
