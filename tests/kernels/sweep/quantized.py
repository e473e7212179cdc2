"""Quantised tensors with rows of `n` codes."""

import ml_dtypes
import numpy as np

from tests.kernels.sweep.rows import between, integers, normal, ort, row


def codes(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def nibbles(packed):
    return np.stack([packed % 16, packed // 16], -1).reshape(*packed.shape[:-1], -1).astype(float)


def quantized(n):
    x, scale, zero = normal(3, n), between(0.01, 0.02, n), codes(n)
    yield row("quantize", x, scale, zero, want=ort("QuantizeLinear", x, scale, zero))
    yield row("dequantize", codes(3, n), scale, zero, want=lambda x, scale, zero: (x - zero.astype(int)) * scale)
    yield row("dynamic_quantize", x, want=ort("DynamicQuantizeLinear", x, outputs=3))
    like = np.zeros(1, ml_dtypes.float8_e4m3fn)
    levels = np.arange(127, dtype=np.uint8).view(like.dtype).astype(float)
    x = between(0, 600, n)
    yield row("saturating_cast", x, like, want=levels[abs(x[:, None] - levels).argmin(1)].astype(like.dtype))

    def product(a, b, a_zero, b_zero):
        return (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)

    yield row("integer_matmul", codes(5, n), codes(n, n + 2), codes(), codes(n + 2), want=product)
    operands = codes(1, n, 5, 7), codes(3, n, 3, 3), codes(), codes()
    yield row("integer_conv", *operands, pads=(1, 1, 1, 1), want=ort("ConvInteger", *operands, pads=(1, 1, 1, 1)))
    digits = integers(0, 8, n, dtype=np.uint8)
    number = sum(digit << 3 * place for place, digit in enumerate(digits.tolist()))
    packed = np.frombuffer(number.to_bytes((3 * n + 7) // 8, "little"), np.uint8)
    yield row("pack", digits, radix=8, want=packed)
    yield row("unpack", packed, n, radix=8, want=digits)
    table, scales, rows = codes(5, 8 * n), normal(5, n), integers(0, 5, 3)
    matrix = (nibbles(table) - 8) * scales.repeat(16, 1)
    yield row("dequantize_packed", table, scales, rows=5, columns=16 * n, bits=4, block_size=16, want=matrix)
    yield row("gather_quantized", table, rows, scales, block_size=16, want=matrix[rows])
    scales, packed = normal(n, 1).astype(np.float16), codes(n, 16)
    blocks, weights = np.hstack([scales.view(np.uint8), packed]), np.hstack([packed % 16, packed // 16]) - 8.0
    yield row("dequantize_gguf", blocks.ravel(), format="q4_0", shape=(n, 32), want=weights * scales)
