"""Attention with a recurrent state."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.errors import GraphrtError


@lowers("LinearAttention", "com.microsoft.LinearAttention")
def read_linear_attention(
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


@writes("linear_attention")
def write_linear_attention(
    g: Writer,
    q: Value,
    k: Value,
    v: Value,
    state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    heads: tuple[int, int, int],
    scale: float | None,
    keep_states: bool,
) -> Sequence[Value]:
    from graphrt.convert.onnx.ops.attention import in_heads

    def steps(x: Value, count: int | Value, wanted: int = 0) -> Value:
        """[time, batch, heads, width], with each head repeated until there are `wanted`."""
        split = in_heads(x.widened(), g.vector(count)).move_axis(2, 0)
        if isinstance(count, int) and wanted > count:
            return split.take([head for head in range(count) for _ in range(wanted // count)], 2)
        return split

    queries, values, key_heads = steps(q, heads[0], heads[2]), steps(v, heads[2]), k.dim(2) * heads[0] / q.dim(2)
    keys = steps(k, key_heads).take(g.count(g.vector(heads[2])) * key_heads / heads[2], 2)
    shrinks, rates = decay and steps(decay, heads[2]).apply("exp"), beta and steps(beta, beta.dim(2))
    kept, width = (state or q).dtype, keys.dim(3)

    def step(time: Value, memory: Value) -> list[Value]:
        key, value = keys.take(time), values.take(time)
        if shrinks is not None:
            memory = memory * shrinks.take(time).unsqueeze(3)
        if rates is not None:
            value = rates.take(time) * (value - (key.unsqueeze(2) @ memory).squeeze(2))
        memory = memory + key.unsqueeze(3) * value.unsqueeze(2)
        read = (queries.take(time).reshape(0, heads[2], -1, width) @ memory).reshape(0, -1)
        return [memory, read, memory.cast(kept)][: 2 + keep_states]

    start = queries.like(state) if state else queries.like(0).expand(keys.dims(1), values.dim(3))
    last, reads, *states = g.repeat(q.dim(1), [start], step)
    y = reads.move_axis(0, 1) * (reads.like(width).apply("rsqrt") if scale is None else scale)
    return q.like(y), last.cast(kept), *(item.move_axis(0, 1) for item in states)
