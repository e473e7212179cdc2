"""Keep activations channels-last from one convolution to the next."""

from collections.abc import Sequence

from graphrt.ir.graph import Graph, Node


def keep_channels_last(g: Graph) -> None:
    """Move each `_channels_first` down, past the ops that commute with it, until it meets a `_channels_last`."""
    g.apply(_past_the_op)


def _twin(g: Graph, name: str) -> str:
    """The same value with its channels last, or ""."""
    return node.inputs[0] if (node := g.producer(name, "_channels_first")) else ""


def _past_the_op(g: Graph, node: Node) -> str | Sequence[str] | None:
    if not any(_twin(g, name) for name in node.inputs) or not node.outputs or not all(node.outputs):
        return None
    if node.kind == "_channels_last":
        return _twin(g, node.inputs[0])
    if node.signature.casts and (like := _twin(g, node.operand(1))):  # Only its dtype is read.
        return g.again(node, {1: like})
    rank = g.rank(node.outputs[0])
    return [g.op("_channels_first", name) for name in _moved(g, node, rank) or ()] if rank else None


def _moved(g: Graph, node: Node, rank: int) -> Sequence[str] | None:
    """The op's channels-last form, if it has one."""
    kind, rest, axis = node.kind, node.inputs[1:], {**node.signature.defaults, **node.attrs}.get("axis", -1)
    order = (0, rank - 1, *range(1, rank - 1))  # Where each old axis is now.
    same_ranks, has_axis = all(g.rank(name) == rank for name in node.inputs if name), axis in range(-rank, rank)
    if node.signature.elementwise:
        if axis not in (-1, 0) and same_ranks:
            return None  # Such an axis may shift one of two operands of equal rank.
        places = node.signature.places(True, len(node.inputs))
        operands = {at: _broadcast_operand(g, node.inputs[at], rank, axis) for at in places if node.inputs[at]}
        return g.again(node, operands, **({} if axis == -1 else {"axis": -1})) if all(operands.values()) else None
    if kind == "concat" and has_axis and same_ranks:
        parts = [_twin(g, name) or g.op("_channels_last", name) for name in node.inputs]
        return g.ops(kind, *parts, outputs=1, axis=order[axis])
    if not (x := _twin(g, node.inputs[0])) or g.rank(node.inputs[0]) != rank:
        return None
    if kind in ("quantize", "dequantize") and not node.attr("block_size") and has_axis:
        vectors = all(g.rank(name) in (0, 1) for name in rest if name)
        return g.again(node, {0: x}, axis=order[axis]) if vectors else None
    if node.signature.spatial and node.attr("layout") == "nchw":
        vectors = kind != "batch_norm" or all(g.rank(name) == 1 for name in rest if name)
        return g.again(node, {0: x}, layout="nhwc") if vectors else None
    if kind == "split" and has_axis:
        return g.again(node, {0: x}, axis=order[axis])
    if node.signature.reduces and (axes := _axes(g, node.operand(1), rank)):
        return g.again(node, {0: x, 1: g.constant([order[n] for n in axes])})
    if kind == "pad" and (axes := _axes(g, node.inputs[3], rank) if node.operand(3) else list(range(rank))):
        return g.ops(kind, x, node.operand(1), node.operand(2), [order[n] for n in axes], outputs=1, **node.attrs)
    return None


def _axes(g: Graph, name: str, rank: int) -> list[int] | None:
    axes = g.known(name)
    return None if axes is None or not ((-rank <= axes) & (axes < rank)).all() else axes.ravel().tolist()


def _broadcast_operand(g: Graph, name: str, rank: int, axis: int) -> str:
    """An operand as it broadcasts against a channels-last result of `rank`, or "" if that is not known."""
    if (own := g.rank(name)) is None:
        return ""
    before = rank - own if axis == -1 or own == rank else axis
    if not 0 <= before <= rank - own:
        return ""
    if own == 0:
        return name
    if own == rank and (twin := _twin(g, name)):
        return twin
    attrs = {"before": before, "after": rank - own - before}  # Many layers may read one mask, which is moved once.
    earlier = (node for node in reversed(g.readers[name]) if node.kind == "_channels_last" and node.attrs == attrs)
    return node.outputs[0] if (node := next(earlier, None)) else g.op("_channels_last", name, **attrs)
