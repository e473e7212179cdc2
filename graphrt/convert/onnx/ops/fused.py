"""The fusions that onnxruntime's optimiser writes (com.microsoft), taken apart again."""

import copy
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from graphrt.convert.onnx.ops import Node, lowers
from graphrt.convert.onnx.ops.conv import read_conv
from graphrt.convert.onnx.ops.windows import AutoPad
from graphrt.convert.onnx.registry import lowering_for
from graphrt.ir import Builder
from graphrt.kernels.base import Ints

Activation: TypeAlias = Literal[
    "",
    "Relu",
    "Tanh",
    "Sigmoid",
    "LeakyRelu",
    "HardSigmoid",
    "HardSwish",
    "Clip",
    "Elu",
    "Selu",
    "Softplus",
    "Softsign",
    "ThresholdedRelu",
    "ScaledTanh",
    "ParametricSoftplus",
]
# The attributes of the standard op that a fused activation's parameters stand for.
_PARAMETERS = {
    "Selu": ("alpha", "gamma"),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
}


@lowers("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def read_gelu(node: Node, x: str, bias: str | None = None) -> str:
    return node.b.op("gelu", _sum(node.b, x, bias), approximate=node.op_type.endswith("FastGelu"))


def _sum(b: Builder, x: str, *terms: str | None) -> str:
    for term in filter(None, terms):
        x = b.op("add", x, term)
    return x


@lowers("com.microsoft.GemmFastGelu")
def read_gemm_fast_gelu(node: Node, x: str, w: str, bias: str | None = None) -> str:
    return read_gelu(node, node.b.op("matmul", x, w), bias)


@lowers("com.microsoft.QuickGelu")
def read_quick_gelu(node: Node, x: str, *, alpha: float = 1.702) -> str:
    return node.b.op("mul", x, node.b.op("sigmoid", node.b.op("affine", x, scale=alpha)))


@lowers("com.microsoft.BiasSplitGelu")
def read_bias_split_gelu(node: Node, x: str, bias: str) -> str:
    value, gate = node.b.ops("split", _sum(node.b, x, bias), axis=-1, count=2, outputs=2)
    return node.b.op("mul", value, node.b.op("gelu", gate))


@lowers("com.microsoft.BiasAdd")
def read_bias_add(node: Node, x: str, bias: str, skip: str) -> str:
    return _sum(node.b, x, bias, skip)


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def read_fused_matmul(
    node: Node,
    left: str,
    right: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    b = node.b
    left = b.op("einsum", left, equation="i...j->...ij") if transBatchA else left
    right = b.op("einsum", right, equation="i...j->...ij") if transBatchB else right
    y = b.op("matmul", left, right, transpose_a=bool(transA), transpose_b=bool(transB))
    return y if alpha == 1 else b.op("affine", y, scale=alpha)


@lowers("com.microsoft.FusedGemm")
def read_fused_gemm(
    node: Node,
    left: str,
    right: str,
    bias: str | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    y = _standard(node, "Gemm", [left, right, bias], alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(
        node, y, activation, [activation_alpha, activation_gamma if activation == "Selu" else activation_beta]
    )


def _standard(node: Node, op_type: str, inputs: Sequence[str | None], **attrs: float | None) -> str:
    """Lower one of the standard ops that a fusion is made of."""
    lowering = lowering_for(op_type, 22)
    assert lowering is not None
    part = copy.copy(node)
    part.op_type, part.opset = op_type, 22
    return lowering(part, inputs, {name: value for name, value in attrs.items() if value is not None})


def _activate(node: Node, x: str, activation: Activation, parameters: Sequence[float | None]) -> str:
    if activation == "Clip":
        return node.b.op("clip", x, *(node.b.scalar(bound, x) for bound in parameters if bound is not None))
    attrs = dict(zip(_PARAMETERS.get(activation, ()), parameters, strict=False))
    return _standard(node, activation, [x], **attrs) if activation else x


@lowers("com.microsoft.FusedConv")
def read_fused_conv(
    node: Node,
    x: str,
    w: str,
    bias: str | None = None,
    residual: str | None = None,
    *,
    activation: Activation = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    y = read_conv(node, x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return _activate(node, _sum(node.b, y, residual), activation, activation_params)


@lowers("com.microsoft.SkipLayerNormalization")
def read_skip_layer_normalization(
    node: Node,
    x: str,
    skip: str,
    gamma: str,
    beta: str | None = None,
    bias: str | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[str | None, ...]:
    total = _sum(node.b, x, bias, skip)
    if node.wants(1) or node.wants(2):
        return *node.b.ops("layer_norm", total, gamma, beta, epsilon=epsilon, outputs=3), total
    return node.b.op("layer_norm", total, gamma, beta, epsilon=epsilon), None, None, total


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def read_skip_rms_normalization(
    node: Node, x: str, skip: str, gamma: str, bias: str | None = None, *, epsilon: float = 1e-12
) -> tuple[str | None, ...]:
    total = _sum(node.b, x, bias, skip)
    y, inverse = node.b.ops("rms_norm", total, gamma, epsilon=epsilon, outputs=2)
    return y, node.b.op("affine", inverse, scale=0) if node.wants(1) else None, inverse, total


@lowers("com.microsoft.EmbedLayerNormalization")
def read_embed_layer_normalization(
    node: Node,
    ids: str,
    segment_ids: str | None = None,
    words: str | None = None,
    places: str | None = None,
    segments: str | None = None,
    gamma: str | None = None,
    beta: str | None = None,
    mask: str | None = None,
    positions: str | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[str, ...]:
    b = node.b
    positions = positions or b.op("range", 0, b.op("gather", b.op("shape", ids), 1), 1)
    segment = segment_ids and segments and b.op("gather", segments, segment_ids)
    total = _sum(b, b.op("gather", words, ids), b.op("gather", places, positions), segment)
    if mask:
        lengths = b.op("reduce_sum", b.op("cast", mask, dtype="int32"), [1], keepdims=False)
    else:
        lengths = b.op("expand", np.int32(0), b.op("shape", ids, end=1))
    return b.op("layer_norm", total, gamma, beta, epsilon=epsilon), lengths, total


@lowers("com.microsoft.GroupNorm")
def read_group_norm(
    node: Node,
    x: str,
    gamma: str,
    beta: str,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> str:
    layout = "nhwc" if channels_last else "nchw"
    y = node.b.op("group_norm", x, gamma, beta, groups=groups, epsilon=epsilon, layout=layout)
    return node.b.op("mul", y, node.b.op("sigmoid", y)) if activation else y


@lowers("com.microsoft.QEmbedLayerNormalization")
def read_quantized_embed_layer_normalization(
    node: Node, ids: str, *inputs: str | None, epsilon: float = 1e-12
) -> tuple[str, ...]:
    segment_ids, codes, mask, scales, zeros = inputs[0], inputs[1:6], inputs[6], inputs[7:12], inputs[12:]
    node.untrainable(*scales)
    tables = [triple[0] and node.b.op("dequantize", *triple) for triple in zip(codes, scales, zeros, strict=True)]
    return read_embed_layer_normalization(node, ids, segment_ids, *tables, mask=mask, epsilon=epsilon)[:2]  # type: ignore[misc]
