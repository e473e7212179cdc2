"""Attention and what goes with it, in standard ops.


A tensor of rank 4 is [batch, heads, time, width]. One of rank 3 is [batch, time, heads * width].
"""

import functools
import math
import operator
from collections.abc import Sequence

from graphrt.convert.onnx.writer import flow
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError


@writes("split_heads")
def split_heads(g: Graph, x: Value, *, heads: int | None) -> Value:
    if x.rank == 4:
        return x
    if not heads:
        raise GraphrtError("A tensor of rank 3 needs a number of heads.")
    return _in_heads(x, g.vector(heads))


def _in_heads(x: Value, heads: Value) -> Value:
    return x.reshape(0, 0, heads, x.dim(2) / heads).transpose(0, 2, 1, 3)


def _in_form_of(y: Value, like: Value) -> Value:
    return like.like(y if like.rank == 4 else y.transpose(0, 2, 1, 3).reshape(0, 0, y.dim(1) * y.dim(3)))


def _per_sample(values: Value) -> Value:
    return values.cast("int64").reshape(-1, 1, 1, 1)


@writes("projection_bias")
def projection_bias(g: Graph, x: Value, bias: Value) -> Value:
    return x + bias if x.rank == 3 else x


@writes("attention")
def attention(
    g: Graph,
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
) -> tuple[Value, Value]:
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
    return _in_form_of(_by_key_head(weights, weights.like(v)), q), q.like(stages[scores])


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


def _softmax(logits: Value, sink: Value | None, may_be_blind: bool) -> Value:
    """A query that sees no key gives zeros, where Softmax gives NaN."""
    g = logits.g
    if sink is not None:
        extra = logits.like(sink).reshape(-1, 1, 1).expand(logits.dims(0, 3), 1)
        return g.op("softmax", g.op("concat", logits, extra, axis=-1)).cut(-1, 0, -1)
    weights = g.op("softmax", logits)
    return logits.reduce("max", -1, keepdims=True).equals(-math.inf).choose(0, weights) if may_be_blind else weights


@writes("key_bias")
def key_bias(g: Graph, mask: Value, keys: Value, *, fill: float) -> Value:
    batch, count = keys.dim(0), keys.dim(2)
    if mask.rank == 1:
        place, limits = g.count(count), g.vector(mask, g.constant(0).expand(batch)).unsqueeze(1)
        starts = (mask.dim(0) > batch * 2).choose(limits.like(0), limits.cut(0, batch, batch * 2))
        real = (place < limits.cut(0, 0, batch)) & (place >= starts)
    else:
        real = mask > 0
    return real.choose(keys.like(0), fill).unsqueeze(*range(1, 5 - real.rank)).expand(count)


@writes("extend_cache")
def extend_cache(g: Graph, past: Value | None, new: Value, starts: Value, length: Value) -> Value:
    past, starts = past or new.cut(2, 0, 0), _per_sample(starts)
    growth = (g.vector(length) - past.dim(2)).apply("maximum", 0)
    kept = (g.count(past.dim(2)).unsqueeze(1) < starts).choose(past, 0)
    return g.op("write_steps", g.op("pad", kept, g.vector(0, growth), None, [2]), new, starts, axis=2)


@writes("rotary_embedding")
def rotary_embedding(
    g: Graph,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    heads: int | None,
    size: int | None,
    interleaved: bool,
) -> Value:
    half = cos.dim(-1) if size is None else g.vector(size // 2)
    split = (x if x.rank == 4 else _in_heads(x, g.vector(heads or x.dim(2) / (half * 2)))).widened()
    if positions is not None:
        if positions.rank < 2:
            positions = positions.cast("int64").reshape(-1, 1) + g.count(split.dim(2))
        cos, sin = cos.take(positions), sin.take(positions)
    cos, sin = (split.like(table if size is None else table.cut(-1, 0, half)).unsqueeze(1) for table in (cos, sin))
    if interleaved:
        a, b = (split.cut(3, start, half * 2, 2) for start in (0, 1))
        turned = [g.op("stack", a * cos - b * sin, a * sin + b * cos, axis=4).reshape(0, 0, 0, half * 2)]
    else:
        a, b = split.cut(3, 0, half), split.cut(3, half, half * 2)
        turned = [a * cos - b * sin, a * sin + b * cos]
    y = g.op("concat", *turned, split.cut(3, half * 2), axis=3)
    y.refine(split.type)
    return _in_form_of(y, x)


@writes("linear_attention")
def linear_attention(
    g: Graph,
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
    def steps(x: Value, count: int | Value, wanted: int = 0) -> Value:
        """[time, batch, heads, width], with each head repeated until there are `wanted`."""
        split = _in_heads(x.widened(), g.vector(count)).move_axis(2, 0)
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
    last, reads, *states = flow.repeat(q.dim(1), [start], step)
    y = reads.move_axis(0, 1) * (reads.like(width).apply("rsqrt") if scale is None else scale)
    return q.like(y), last.cast(kept), *(item.move_axis(0, 1) for item in states)
