"""The attention ops that onnxruntime's optimiser and model builder write (com.microsoft)."""

import functools
from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, lowers
from graphrt.convert.onnx.ops.attention import time_of, with_past
from graphrt.convert.onnx.registry import refuse_inputs
from graphrt.errors import GraphrtError
from graphrt.ir import Builder


@lowers("com.microsoft.MultiHeadAttention")
def read_multi_head_attention(
    node: Node,
    q: str,
    k: str | None = None,
    v: str | None = None,
    bias: str | None = None,
    key_mask: str | None = None,
    attention_bias: str | None = None,
    past_key: str | None = None,
    past_value: str | None = None,
    past_length: str | None = None,
    cache_indirection: str | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[str, ...]:
    b = node.b
    refuse_inputs(cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unpacked(b, q, 3)
    elif v is None:
        k, v = _unpacked(b, k, 2)
    if bias:
        width = b.op("shape", q, start=-1)
        biases = b.ops("split", bias, b.op("concat", width, width, [-1]), outputs=3)
        q, k, v = (b.op("projection_bias", x, part) for x, part in zip((q, k, v), biases, strict=True))
    buffers = past_length and past_key and (past_key, past_value)  # Of a fixed size, with only their start filled.
    if buffers:
        filled = b.op("reshape", past_length, [1])
        past_key, past_value = (b.op("slice", past, [0], filled, [2]) for past in (past_key, past_value))
    k, v = with_past(b, past_key, k, num_heads), with_past(b, past_value, v, num_heads)
    masks = [key_mask and b.op("key_bias", key_mask, k, fill=mask_filter_value), attention_bias]
    offset = time_of(b, past_key) if unidirectional and past_key else None
    own_keys = node.op_type != "com.microsoft.MultiHeadAttention"  # There is a new key for each query.
    if unidirectional and not own_keys:
        masks.append(_causal_bias(b, q, k, offset))
    given = list(filter(None, masks))
    y, *scores = b.ops(
        "attention",
        *(q, k, v, functools.reduce(functools.partial(b.op, "add"), given) if given else None, offset),
        outputs=1 + node.wants(3),
        heads=num_heads,
        scale=scale or None,
        after=0 if unidirectional and own_keys else None,
        scores="masked",
    )
    if buffers:
        rests = [b.op("slice", buffer, time_of(b, k), [2**31 - 1], [2]) for buffer in buffers]
        k, v = (b.op("concat", x, rest, axis=2) for x, rest in zip((k, v), rests, strict=True))
    return y, k, v, *scores


def _unpacked(b: Builder, packed: str, count: int) -> list[str]:
    """The parts of [batch, time, heads, count, width], each as [batch, time, heads * width]."""
    return [b.op("reshape", part, [0, 0, -1]) for part in b.ops("unstack", packed, axis=3, outputs=count)]


def _causal_bias(b: Builder, q: str, k: str, offset: str | None) -> str:
    """As in onnxruntime, the first query lies just after the past, and the last sees every key, however many."""
    queries, keys = (b.op("range", 0, b.op("reshape", time_of(b, x), []), 1) for x in (q, k))
    is_last = b.op("equal", b.op("add", queries, 1), time_of(b, q))
    reach = b.op("where", is_last, time_of(b, k), b.op("add", queries, offset) if offset else queries)
    return b.op("where", b.op("less_equal", keys, b.op("unsqueeze", reach, [1])), b.scalar(0, q), b.scalar(-np.inf, q))


@lowers("com.microsoft.Attention")
def read_projected_attention(
    node: Node,
    x: str,
    weights: str,
    bias: str | None = None,
    key_mask: str | None = None,
    past: str | None = None,
    attention_bias: str | None = None,
    past_length: str | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: tuple[int, int, int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[str, str | None]:
    b = node.b
    if past_present_share_buffer and past and not past_length:
        raise GraphrtError("With past_present_share_buffer, it needs the input past_sequence_length.")
    packed = b.op("matmul", x, weights)
    packed = b.op("add", packed, bias) if bias else packed
    q, k, v = b.ops("split", packed, qkv_hidden_sizes, axis=-1, count=3, outputs=3)
    past_key, past_value = b.ops("unstack", past, outputs=2) if past else (None, None)
    y, k, v = read_multi_head_attention(
        *(node, q, k, v, None, key_mask, attention_bias, past_key, past_value),
        past_length if past_present_share_buffer else None,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return y, b.op("stack", k, v) if node.wants(1) else None


@lowers("com.microsoft.QAttention")
def read_quantized_attention(
    node: Node,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    key_mask: str | None = None,
    x_zero: str | None = None,
    weight_zero: str | None = None,
    past: str | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[str, str | None]:
    node.untrainable(x_scale, weight_scale)
    x = node.b.op("dequantize", x, x_scale, x_zero, axis=-1)
    weights = node.b.op("dequantize", weights, weight_scale, weight_zero, axis=-1)
    return read_projected_attention(
        *(node, x, weights, bias, key_mask, past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
