"""The standard's attention ops. `softmax_precision` is ignored: softmax has at least float32's precision."""

from typing import Any, Literal

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.convert.onnx.types import dtype_of
from graphrt.errors import GraphrtError
from graphrt.ir import Builder


def time_of(b: Builder, x: str) -> str:
    """The sequence length of queries, keys or values, in either of their forms."""
    return b.op("shape", x, start=-2, end=-1)


def with_past(b: Builder, past: str | None, x: str, heads: int | None) -> str:
    """Keys or values, split into heads and appended to their cache."""
    x = b.op("split_heads", x, heads=heads)
    return b.op("concat", past, x, axis=2) if past else x


@lowers("Attention", since=23)
def attention(
    node: Node,
    q: str,
    k: str,
    v: str,
    mask: str | None = None,
    past_key: str | None = None,
    past_value: str | None = None,
    lengths: str | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[str, ...]:
    b = node.b
    node.untrainable(mask, past_key, past_value)
    k, v = with_past(b, past_key, k, kv_num_heads), with_past(b, past_value, v, kv_num_heads)
    offset = time_of(b, past_key) if past_key else lengths and b.op("sub", lengths, time_of(b, q))
    y, *scores = b.ops(
        "attention",
        *(q, k, v, mask, offset, lengths),
        outputs=1 + node.wants(3),
        heads=q_num_heads,
        scale=scale,
        before=left_window_size if left_window_size >= 0 else None,
        after=0 if is_causal else right_window_size if right_window_size >= 0 else None,
        softcap=softcap,
        scores=("product", "capped", "masked", "softmax")[qk_matmul_output_mode],
    )
    return y, k, v, *scores


@lowers("ai.onnx.preview.FlexAttention")
def flex_attention(
    node: Node,
    q: str,
    k: str,
    v: str,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: Any = None,
    prob_mod: Any = None,
) -> str:
    b = node.b
    y, scores = b.ops("attention", q, k, v, scale=scale, outputs=2)
    if score_mod is None and prob_mod is None:
        return y

    def modified(value: str, graph: Any) -> str:
        if graph is None:
            return value
        (program,), captures = node.subprograms(graph)
        if declared := softmax_precision or graph.input[0].type.tensor_type.elem_type:
            value = b.op("cast", value, dtype=dtype_of(declared))
        return b.op("run_program", value, *captures, program=program)

    weights = modified(b.op("softmax", modified(scores, score_mod)), prob_mod)
    by_key_head = b.op("reshape", weights, b.op("concat", b.op("shape", v, end=2), [-1], time_of(b, v)))
    mixed = b.op("matmul", by_key_head, b.op("cast_like", v, weights))
    return b.op("cast_like", b.op("reshape", mixed, b.op("concat", b.op("shape", q, end=3), [-1])), v)


@lowers("RotaryEmbedding", since=23)
def rotary_embedding(
    node: Node,
    x: str,
    cos: str,
    sin: str,
    positions: str | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> str:
    node.untrainable(cos, sin)
    attrs: Any = {"heads": num_heads or None, "size": rotary_embedding_dim or None, "interleaved": bool(interleaved)}
    return node.b.op("rotary_embedding", x, cos, sin, positions, **attrs)


@lowers("LinearAttention", "com.microsoft.LinearAttention")
def linear_attention(
    node: Node,
    q: str,
    k: str,
    v: str,
    state: str | None = None,
    decay: str | None = None,
    beta: str | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> tuple[str, ...]:
    if ("gated" in update_rule) != bool(decay) or ("delta" in update_rule) != bool(beta):
        raise GraphrtError(f"Its inputs do not fit {update_rule!r}: gated rules take decay, and delta rules take beta.")
    return node.b.ops(
        "linear_attention",
        *(q, k, v, state, decay, beta),
        outputs=2 + node.wants(2),
        heads=(q_num_heads, kv_num_heads, v_num_heads or kv_num_heads),
        scale=scale or None,
        keep_states=node.wants(2),
    )
