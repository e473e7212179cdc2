"""The standard's attention ops. `softmax_precision` is ignored: softmax has at least float32's precision.

A tensor of rank 4 is [batch, heads, time, width]. One of rank 3 is [batch, time, heads * width].
"""

import functools
import math
import operator
from typing import Any, Literal

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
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
def read_attention(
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


@writes("attention")
def write_attention(
    g: Writer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    offset: Value | None = None,
    lengths: Value | None = None,
    sink: Value | None = None,
    *,
    heads: int | None,
    scale: float | None,
    before: int | None,
    after: int | None,
    softcap: float,
    scores: str,
    outputs: int,
) -> tuple[Value, ...]:
    if outputs == 1 and "extend_cache" in k.made_by:
        from graphrt.convert.onnx.writer.grouped import as_grouped_attention

        window = {"local_window_size": -1 if before is None else before + 1}
        named = {"num_heads": heads, "scale": float(scale or 0), "softcap": float(softcap), **window}
        if after == 0 and (y := as_grouped_attention(g, q, (k, v), offset, lengths, (mask, sink), named)):
            return (y,)
    queries = g.op("split_heads", q, heads=heads).widened()
    if scale is None and (width := queries.size(3)):
        scale = width**-0.5
    product = _by_key_head(queries, queries.like(k).transpose(0, 1, 3, 2))
    product = product * (queries.like(queries.dim(3)).apply("rsqrt") if scale is None else scale)
    capped = (product / softcap).apply("tanh") * softcap if softcap > 0 else product
    keys = k.dim(2)
    masked, seen = capped, _visible(queries.dim(2), keys, offset, lengths, before, after)
    if mask is not None and mask.dtype == "bool":
        seen.append(_fitted(mask, keys, False))
    elif mask is not None:
        masked = masked + _fitted(masked.like(mask), keys, -math.inf)
    if seen:
        masked = functools.reduce(operator.and_, seen).choose(masked, -math.inf)
    is_finite = mask is None or ("key_bias" in mask.made_by and math.isfinite(mask.made_by["key_bias"].attrs["fill"]))
    weights = _softmax(masked, sink, may_be_blind=bool(seen) or not is_finite)
    stages = {"product": product, "capped": capped, "masked": masked, "softmax": weights}
    return in_form_of(_by_key_head(weights, weights.like(v)), q), q.like(stages[scores])


def in_form_of(y: Value, like: Value) -> Value:
    return like.like(y if like.rank == 4 else y.transpose(0, 2, 1, 3).reshape(0, 0, y.dim(1) * y.dim(3)))


def _by_key_head(x: Value, shared: Value) -> Value:
    """x @ shared, where each head of `shared` serves several neighbouring heads of `x`."""
    if shared.size(1) is not None and shared.size(1) in (1, x.size(1)):
        return x @ shared
    grouped = x.reshape(x.dim(0), shared.dim(1), x.dim(1) / shared.dim(1) * x.dim(2), x.dim(3))
    return (grouped @ shared).reshape(x.dims(0, 3), shared.dim(3))


def _fitted(mask: Value, keys: Value, fill: float) -> Value:
    if "key_bias" in mask.made_by:
        return mask
    return mask.g.op("pad", mask, mask.g.vector(0, keys - mask.dim(-1)), mask.like(fill), [-1])


def _visible(
    time: Value, keys: Value, offset: Value | None, lengths: Value | None, before: int | None, after: int | None
) -> list[Value]:
    key = keys.g.count(keys)
    ahead = key - keys.g.count(time).unsqueeze(1)
    ahead = ahead if offset is None else ahead - _per_sample(offset)
    conditions = [] if lengths is None else [key < _per_sample(lengths)]
    conditions += [] if before is None else [ahead >= -before]
    return conditions + ([] if after is None else [ahead <= after])


def _per_sample(values: Value) -> Value:
    return values.cast("int64").reshape(-1, 1, 1, 1)


def _softmax(logits: Value, sink: Value | None, may_be_blind: bool) -> Value:
    """A query that sees no key gives zeros, where Softmax gives NaN."""
    g = logits.g
    if sink is not None:
        extra = logits.like(sink).reshape(-1, 1, 1).expand(logits.dims(0, 3), 1)
        return g.op("softmax", g.op("concat", logits, extra, axis=-1)).cut(-1, 0, -1)
    weights = g.op("softmax", logits)
    return logits.reduce("max", -1, keepdims=True).equals(-math.inf).choose(0, weights) if may_be_blind else weights


@lowers("ai.onnx.preview.FlexAttention")
def read_flex_attention(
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


@writes("split_heads")
def write_split_heads(g: Writer, x: Value, *, heads: int | None) -> Value:
    if x.rank == 4:
        return x
    if not heads:
        raise GraphrtError("A tensor of rank 3 needs a number of heads.")
    return in_heads(x, g.vector(heads))


def in_heads(x: Value, heads: Value) -> Value:
    return x.reshape(0, 0, heads, x.dim(2) / heads).transpose(0, 2, 1, 3)


@writes("projection_bias")
def write_projection_bias(g: Writer, x: Value, bias: Value) -> Value:
    return x + bias if x.rank == 3 else x


@writes("key_bias")
def write_key_bias(g: Writer, mask: Value, keys: Value, *, fill: float) -> Value:
    batch, count = keys.dim(0), keys.dim(2)
    if mask.rank == 1:
        place, limits = g.count(count), g.vector(mask, g.constant(0).expand(batch)).unsqueeze(1)
        starts = (mask.dim(0) > batch * 2).choose(limits.like(0), limits.cut(0, batch, batch * 2))
        real = (place < limits.cut(0, 0, batch)) & (place >= starts)
    else:
        real = mask > 0
    return real.choose(keys.like(0), fill).unsqueeze(*range(1, 5 - real.rank)).expand(count)


@writes("extend_cache")
def write_extend_cache(g: Writer, past: Value | None, new: Value, starts: Value, length: Value) -> Value:
    past, starts = past or new.cut(2, 0, 0), _per_sample(starts)
    growth = (g.vector(length) - past.dim(2)).apply("maximum", 0)
    kept = (g.count(past.dim(2)).unsqueeze(1) < starts).choose(past, 0)
    return g.op("write_steps", g.op("pad", kept, g.vector(0, growth), None, [2]), new, starts, axis=2)
