"""Putting a GroupQueryAttention together again. In standard ops, each step would copy the cache several times."""

from typing import Any

from graphrt.convert.onnx.registry import MICROSOFT
from graphrt.convert.onnx.writer.flow import Writer
from graphrt.convert.onnx.writer.values import Node, Value


def as_grouped_attention(
    g: Writer,
    q: Value,
    caches: tuple[Value, Value],
    starts: Value | None,
    lengths: Value | None,
    terms: tuple[Value | None, Value | None],
    named: dict[str, Any],
) -> Value | None:
    """The result of an `attention`, if its operands are as the reader of that node made them.

    The node takes over the giving of `caches`. `terms` are the mask and the sink.
    """
    calls = [cache.made_by.get("extend_cache") for cache in caches]
    if MICROSOFT not in g.domains or not (calls[0] and calls[1] and starts and lengths and q.has_rank(3)):
        return None
    (past_k, new_k, ends, total), (past_v, new_v, *rest) = calls[0].operands, calls[1].operands
    (k,), (v,) = (_operands(new, "split_heads", 1) for new in (new_k, new_v))
    difference, floor = _operands(starts, "maximum", 2)
    whole, time = _operands(difference, "sub", 2)
    is_usual = whole is lengths and "shape" in time.made_by and floor.data is not None and not floor.data.any()
    if not (
        is_usual
        and k
        and v
        and _same(rest, (ends, total))
        and _same(_operands(ends, "where", 3)[1:], (lengths, starts))
    ):
        return None
    makers = [node for node in g.body.nodes if any(result is cache for result in node.outputs for cache in caches)]
    if len(makers) != 2 or any(x is cache for node in g.body.nodes for x in node.inputs for cache in caches):
        return None
    named |= {"kv_num_heads": new_k.made_by["split_heads"].attrs["heads"]}
    turns, tables = [x.made_by.get("rotary_embedding") for x in (q, k)], [None, None]
    if turns[0] and turns[1] and _same(turns[0].first(4)[1:], turns[1].first(4)[1:]) and turns[0].first(4)[3] is starts:
        (q, *tables, _), k = turns[0].operands, turns[1].operands[0]
        named |= {"do_rotary": 1, "rotary_interleaved": int(turns[0].attrs["interleaved"])}
    mask, sink = terms
    sizes = (lengths - 1).cast("int32"), total.scalar().cast("int32")
    operands = [q, k, v, past_k, past_v, *sizes, *tables, None, mask, sink and sink.expand(named["num_heads"])]
    while operands[-1] is None:
        operands.pop()
    y = g.value(q.type)
    g.body.nodes[:] = [node for node in g.body.nodes if node not in makers]
    g.body.nodes.append(Node("GroupQueryAttention", operands, [y, *caches], named, MICROSOFT, makers[0].origin))
    return y


def _operands(value: Value | None, kind: str, count: int) -> tuple[Any, ...]:
    call = value.made_by.get(kind) if value else None
    return call.first(count) if call else (None,) * count


def _same(these: Any, those: Any) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))
