"""Mixtures of experts (com.microsoft). Every expert reads every token, and the chosen ones' results are kept."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, lowers
from graphrt.convert.onnx.registry import Lowering, refuse_inputs
from graphrt.errors import GraphrtError
from graphrt.ir import Builder


@lowers("com.microsoft.MoE")
def read_mixture(
    node: Node,
    x: str,
    logits: str,
    w1: str,
    bias1: str | None = None,
    w2: str = "",
    bias2: str | None = None,
    w3: str | None = None,
    bias3: str | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Literal["relu", "gelu", "silu", "swiglu", "identity"] = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: Literal[0] = 0,
    use_sparse_mixer: Literal[0] = 0,
) -> str:
    b = node.b
    if not w2:
        raise GraphrtError("It lacks the input fc2_experts_weights, which is required.")
    tokens = b.op("as_matrix", x, axis=-1)
    hidden, other = _layer(b, tokens, w1, bias1), w3 and _layer(b, tokens, w3, bias3)
    if activation_type == "swiglu":
        hidden = _swiglu(
            b, *_gate_and_value(b, hidden, other, swiglu_fusion), activation_alpha, activation_beta, swiglu_limit
        )
    else:
        hidden = b.op("gelu", hidden, approximate=True) if activation_type == "gelu" else b.op(activation_type, hidden)
        hidden = b.op("mul", hidden, other) if other else hidden
    shares, chosen = b.ops("top_k", b.op("softmax", b.op("as_matrix", logits, axis=-1)), k, outputs=2)
    if normalize_routing_weights:
        shares = b.op("div", shares, b.op("reduce_sum", shares, [1], keepdims=True))
    by_token = b.op("transpose", _layer(b, hidden, w2, bias2), perm=(1, 0, 2))
    results = b.op("gather_nd", by_token, b.op("unsqueeze", chosen, [-1]), batch_dims=1)
    y = b.op("matmul", b.op("unsqueeze", shares, [1]), results)
    return b.op("reshape", y, b.op("shape", x), allow_zero=True)


def _layer(b: Builder, x: str, weights: str, bias: str | None) -> str:
    """[experts, tokens, out], from weights of [experts, out, in]."""
    y = b.op("matmul", x, weights, transpose_b=True)
    return b.op("add", y, b.op("unsqueeze", bias, [1])) if bias else y


def _gate_and_value(b: Builder, hidden: str, other: str | None, fusion: int) -> tuple[str, str]:
    """They are two products, or alternate in one, or are its two halves."""
    if bool(other) == bool(fusion):
        raise GraphrtError(f"SwiGLU needs fc3's weights if, and only if, swiglu_fusion is 0. It is {fusion}.")
    if other:
        return hidden, other
    if fusion == 2:
        gate, value = b.ops("split", hidden, axis=-1, count=2, outputs=2)
    else:
        gate, value = (b.op("slice", hidden, [first], [2**31 - 1], [-1], [2]) for first in (0, 1))
    return gate, value


def _swiglu(b: Builder, gate: str, value: str, alpha: float, beta: float, limit: float | None) -> str:
    if limit is not None:
        low, high = b.scalar(-limit, gate), b.scalar(limit, gate)
        gate, value = b.op("clip", gate, None, high), b.op("clip", value, low, high)
    gate = b.op("mul", gate, b.op("sigmoid", b.op("affine", gate, scale=alpha)))
    return b.op("mul", gate, b.op("affine", value, shift=beta))


@lowers("com.microsoft.QMoE")
def read_quantized_mixture(
    node: Node,
    x: str,
    logits: str,
    *inputs: str | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc2_expert_weight_bits: Literal[2, 4, 8] | None = None,
    fc3_expert_weight_bits: Literal[2, 4, 8] | None = None,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    **attrs: Any,
) -> str:
    """The inputs are the codes, scales and bias of each of three layers, and then each one's zero points."""
    given = [*inputs, *[None] * 13]
    refuse_inputs(router_weights=given[12], global_scale=next(filter(None, given[13:]), None))
    layers: list[str | None] = []
    for index, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        codes, scales, bias = given[3 * index : 3 * index + 3]
        node.untrainable(scales)
        parts = codes, scales, given[9 + index]
        layers += [codes and _restored(node.b, parts, bits or expert_weight_bits, block_size), bias]
    return Lowering(read_mixture, 1)(node, [x, logits, *layers], attrs)


def _restored(b: Builder, parts: Sequence[str | None], bits: int, block_size: int) -> str:
    """Weights from packed codes, with a scale and a packed zero point for each row, or for each block of a row."""
    codes, scales, zeros = parts
    codes = b.op("unpack", codes, b.op("mul", b.op("shape", codes, start=-1), 8 // bits), radix=2**bits)
    zero = b.op("unpack", zeros, b.op("shape", scales, start=-1), radix=2**bits) if zeros else np.uint8(2 ** (bits - 1))
    if block_size > 0:
        return b.op("dequantize", codes, scales, zero, axis=2, block_size=block_size)
    rows = b.op("concat", b.op("shape", codes, end=2), [1])
    return b.op("dequantize", codes, b.op("reshape", scales, rows), b.op("reshape", zero, rows) if zeros else zero)
