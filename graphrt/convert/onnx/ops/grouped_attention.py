"""GroupQueryAttention, which onnxruntime's model builder writes for language models (com.microsoft)."""

from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, lowers
from graphrt.convert.onnx.ops.attention import time_of
from graphrt.convert.onnx.registry import refuse_inputs
from graphrt.errors import GraphrtError
from graphrt.ir import Builder


@lowers("com.microsoft.GroupQueryAttention")
def read_group_query_attention(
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
    k_scale: str | None = None,
    v_scale: str | None = None,
    q_norm: str | None = None,
    k_norm: str | None = None,
    query_lengths: str | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[str, ...]:
    """Keys and values of length 0 add nothing to the cache: such a layer reads that of another."""
    b = node.b
    refuse_inputs(k_scale=k_scale, v_scale=v_scale)
    if not (last_positions and total_length) or (do_rotary and not (cos and sin)):
        raise GraphrtError("It needs seqlens_k and total_sequence_length, and with do_rotary also both rotary caches.")
    if not (k and v):
        q, k, v = _unpack(b, q, num_heads, kv_num_heads)
    if q_norm and k_norm:
        q = _normalized(b, q, q_norm, num_heads, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(b, k, k_norm, kv_num_heads, k_norm_epsilon or qk_norm_epsilon)
    elif q_norm or k_norm:
        raise GraphrtError("It needs both q_norm_weight and k_norm_weight, or neither.")
    lengths = b.op("add", _vector(b, last_positions), 1)
    # A prompt is padded on the right, and starts at 0.
    starts = b.op("maximum", b.op("sub", lengths, _vector(b, query_lengths) if query_lengths else time_of(b, q)), 0)
    if do_rotary:
        node.untrainable(cos, sin)
        places = _positions(b, positions, q, None if query_lengths else total_length) if positions else starts
        key_places = b.op("slice", places, [0], time_of(b, k), [1]) if positions else starts
        attrs: dict[str, Any] = {"interleaved": bool(rotary_interleaved)}
        q = b.op("rotary_embedding", q, cos, sin, places, heads=num_heads, **attrs)
        k = b.op("rotary_embedding", k, cos, sin, key_places, heads=kv_num_heads, **attrs)
    ends = b.op("where", b.op("equal", time_of(b, k), 0), lengths, starts)  # Of what is kept of the past.
    k, v = (
        _extended(b, past, b.op("split_heads", new, heads=kv_num_heads), ends, total_length)
        for past, new in ((past_key, k), (past_value, v))
    )
    if smooth_softmax == 1 and not sink:
        sink = b.scalar(0.0, q)
    y, *scores = b.ops(
        "attention",
        *(q, k, v, attention_bias, starts, lengths, sink),
        outputs=1 + bool(qk_output and node.wants(3)),
        heads=num_heads,
        scale=scale or None,
        before=local_window_size - 1 if local_window_size >= 0 else None,
        after=0 if causal else None,
        softcap=softcap,
        scores="softmax" if qk_output == 2 else "masked",
    )
    scores = [b.op("where", b.op("equal", item, b.scalar(-np.inf, q)), b.scalar(0, q), item) for item in scores]
    return y, k, v, *(b.op("slice", item, [0], _vector(b, total_length), [3]) for item in scores)


def _extended(b: Builder, past: str | None, new: str, ends: str, length: str) -> str:
    return b.op("extend_cache", past or b.op("slice", new, [0], [0], [2]), new, ends, length)


def _vector(b: Builder, counts: str) -> str:
    return b.op("cast", b.op("reshape", counts, [-1]), dtype="int64")


def _unpack(b: Builder, packed: str, heads: int, kv_heads: int) -> tuple[str, ...]:
    width = b.op("div", b.op("shape", packed, start=-1), heads + 2 * kv_heads)
    return b.ops("split", packed, b.op("mul", width, np.array([heads, kv_heads, kv_heads])), axis=-1, outputs=3)


def _normalized(b: Builder, x: str, weight: str, heads: int, epsilon: float) -> str:
    dims = b.op("concat", b.op("shape", x, end=2), [heads], b.op("shape", weight))
    y = b.op("rms_norm", b.op("reshape", x, dims, allow_zero=True), weight, epsilon=epsilon)
    return b.op("reshape", y, b.op("shape", x), allow_zero=True)


def _positions(b: Builder, given: str, q: str, total_length: str | None) -> str:
    """Each query's position. In a first prompt, which is as long as the total, all samples count on from the first."""
    time = time_of(b, q)
    given = b.op("slice", given, [0], time, [1])
    if total_length is None:
        return given
    counted = b.op("add", b.op("slice", given, [0, 0], [1, 1]), b.op("range", 0, b.op("reshape", time, []), 1))
    return b.op("where", b.op("equal", _vector(b, total_length), time), counted, given)
