"""The attention ops that onnxruntime's optimiser and model builder write (com.microsoft)."""

from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.lowerings.attention import rotary_embedding, time_of, with_past
from graphrt.convert.onnx.registry import Node, lowers
from graphrt.errors import GraphrtError
from graphrt.ir import Builder


@lowers("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    q: str,
    k: str,
    v: str,
    bias: str | None = None,
    key_mask: str | None = None,
    attention_bias: str | None = None,
    past_key: str | None = None,
    past_value: str | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[str, ...]:
    b = node.b
    if bias:
        width = b.op("shape", q, start=-1)
        biases = b.ops("split", bias, b.op("concat", width, width, [-1]), outputs=3)
        q, k, v = (b.op("projection_bias", x, part) for x, part in zip((q, k, v), biases, strict=True))
    k, v = with_past(b, past_key, k, num_heads), with_past(b, past_value, v, num_heads)
    mask = key_mask and b.op("key_bias", key_mask, k, fill=mask_filter_value)
    mask = b.op("add", mask, attention_bias) if mask and attention_bias else mask or attention_bias
    y, *scores = b.ops(
        "attention",
        *(q, k, v, mask, b.op("sub", time_of(b, k), time_of(b, q)) if unidirectional else None),
        outputs=1 + node.wants(3),
        heads=num_heads,
        scale=scale or None,
        after=0 if unidirectional else None,
        scores="masked",
    )
    return y, k, v, *scores


@lowers("com.microsoft.Attention")
def projected_attention(
    node: Node,
    x: str,
    weights: str,
    bias: str | None = None,
    key_mask: str | None = None,
    past: str | None = None,
    attention_bias: str | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: tuple[int, int, int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[str, str | None]:
    b = node.b
    packed = b.op("matmul", x, weights)
    packed = b.op("add", packed, bias) if bias else packed
    q, k, v = b.ops("split", packed, qkv_hidden_sizes, axis=-1, count=3, outputs=3)
    past_key, past_value = b.ops("unstack", past, outputs=2) if past else (None, None)
    y, k, v = multi_head_attention(
        *(node, q, k, v, None, key_mask, attention_bias, past_key, past_value),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return y, b.op("stack", k, v) if node.wants(1) else None


@lowers("com.microsoft.QAttention")
def quantized_attention(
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
    return projected_attention(
        *(node, x, weights, bias, key_mask, past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@lowers("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    q: str,
    k: str | None = None,
    v: str | None = None,
    past_key: str | None = None,
    past_value: str | None = None,
    last_positions: str | None = None,
    total_length: str | None = None,
    cos: str | None = None,
    sin: str | None = None,
    positions: str | None = None,
    attention_bias: str | None = None,
    sink: str | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[str, str, str]:
    b = node.b
    if not (last_positions and total_length) or (do_rotary and not (cos and sin)):
        raise GraphrtError("It needs seqlens_k and total_sequence_length, and with do_rotary also both rotary caches.")
    if not (k and v):
        q, k, v = _unpack(b, q, num_heads, kv_num_heads)
    lengths = b.op("add", b.op("cast", b.op("reshape", last_positions, [-1]), dtype="int64"), 1)
    # A prompt is padded on the right, and starts at 0.
    starts = b.op("maximum", b.op("sub", lengths, time_of(b, q)), 0)
    if do_rotary:
        node.untrainable(cos, sin)
        attrs: dict[str, Any] = {"interleaved": bool(rotary_interleaved)}
        q = b.op("rotary_embedding", q, cos, sin, positions or starts, heads=num_heads, **attrs)
        k = b.op("rotary_embedding", k, cos, sin, positions or starts, heads=kv_num_heads, **attrs)
    k = b.op("extend_cache", past_key, b.op("split_heads", k, heads=kv_num_heads), starts, total_length)
    v = b.op("extend_cache", past_value, b.op("split_heads", v, heads=kv_num_heads), starts, total_length)
    if smooth_softmax == 1 and not sink:
        sink = b.scalar(0.0, q)
    y = b.op(
        "attention",
        *(q, k, v, attention_bias, starts, lengths, sink),
        heads=num_heads,
        scale=scale or None,
        before=local_window_size - 1 if local_window_size >= 0 else None,
        after=0,
        softcap=softcap,
    )
    return y, k, v


def _unpack(b: Builder, packed: str, heads: int, kv_heads: int) -> tuple[str, ...]:
    width = b.op("div", b.op("shape", packed, start=-1), heads + 2 * kv_heads)
    return b.ops("split", packed, b.op("mul", width, np.array([heads, kv_heads, kv_heads])), axis=-1, outputs=3)


@lowers("com.microsoft.RotaryEmbedding")
def rotary_embedding_by_position(
    node: Node,
    x: str,
    positions: str,
    cos: str,
    sin: str,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> str:
    if scale != 1:
        raise GraphrtError(f"scale={scale} is not supported. The attribute takes 1.0.")
    return rotary_embedding(
        *(node, x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
