"""Layers with quantised weights, as onnxruntime's quantisers write them (com.microsoft)."""

import itertools
from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.lowerings.fused import embed_layer_normalization
from graphrt.convert.onnx.registry import Node, lowers

# What the 16 codes of bitsandbytes' two 4-bit types stand for.
_FP4 = np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]).ravel().tolist()
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


@lowers("com.microsoft.MatMulNBits")
def matmul_n_bits(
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
def matmul_bnb4(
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
def gather_block_quantized(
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


@lowers("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    node: Node, ids: str, *inputs: str | None, epsilon: float = 1e-12
) -> tuple[str, ...]:
    segment_ids, codes, mask, scales, zeros = inputs[0], inputs[1:6], inputs[6], inputs[7:12], inputs[12:]
    node.untrainable(*scales)
    tables = [triple[0] and node.b.op("dequantize", *triple) for triple in zip(codes, scales, zeros, strict=True)]
    return embed_layer_normalization(node, ids, segment_ids, *tables, mask=mask, epsilon=epsilon)[:2]  # type: ignore[misc]
