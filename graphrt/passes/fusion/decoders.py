"""What PyTorch's exports of decoders spell out: the rotation of half-heads, and heads of keys that are repeated."""

from typing import Any

from graphrt.ir.graph import Graph, Node
from graphrt.passes.fusion.patterns import Call, Value, fusion

_SWAP = (0, 1, 3, 2)
x, cos, sin = Value("x"), Value("cos"), Value("sin")


def _half(g: Graph, node: Node, second: bool) -> dict[str, Any] | None:
    """Whether a slice takes the first or the second half of the last dim, and all of the others."""
    shape = g.facts[node.inputs[0]].shape
    numbers = [g.facts[name].numbers if name else (1,) for name in (*node.inputs, "")[1:5]]
    if not shape or type(width := shape[-1]) is not int or width % 2 or not all((*node.inputs, "")[:4]):
        return None
    if any(found is None or len(found) != 1 for found in numbers) or any(node.attrs.values()):
        return None
    start, end, axis, step = (found[0] for found in numbers)  # type: ignore[index]
    wanted = (width // 2, width, 1) if second else (0, width // 2, 1)
    return {} if axis in (-1, len(shape) - 1) and step == 1 and slice(start, end).indices(width) == wanted else None


def _two_on_the_last_axis(g: Graph, node: Node) -> dict[str, Any] | None:
    return {} if len(node.inputs) == 2 and node.attr("axis") in (-1, (g.rank(node.inputs[0]) or 0) - 1) else None


_first = Call("slice", x, details=lambda g, node: _half(g, node, False))
_second = Call("slice", x, details=lambda g, node: _half(g, node, True))


@fusion("rotary embedding", x * cos + Call("concat", Call("neg", _second), _first, details=_two_on_the_last_axis) * sin)
def rotate_halves(g: Graph, x: str, cos: str, sin: str) -> str | None:
    return g.op("_rotate_halves", x, cos, sin) if g.facts[x].dtype == "float32" else None


def share_heads(g: Graph) -> None:
    """Have attention read each head of keys and values where it lies, and not a copy for each head of queries."""
    g.tally["shared heads"] += g.apply(_shared_heads, "_attention")


def _shared_heads(g: Graph, node: Node) -> tuple[str, ...] | None:
    if not (turn := g.producer(node.inputs[1], "transpose")) or turn.attr("perm") != _SWAP:
        return None
    keys, values = _repeated(g, turn.inputs[0]), _repeated(g, node.inputs[2])
    if not (keys and values and keys[1] == values[1]):
        return None
    return g.again(node, {1: g.op("transpose", keys[0], perm=_SWAP), 2: values[0]}, repeats=keys[1])


def _repeated(g: Graph, name: str) -> tuple[str, int] | None:
    """The [batch, heads, time, width] of which `name` has each head several times in a row, and how many times."""
    merge = g.producer(name, "reshape")
    expand = merge and g.producer(merge.inputs[0], "expand")
    widen = expand and g.producer(expand.inputs[0], "unsqueeze")
    if not (merge and widen):
        return None
    source = widen.inputs[0]
    before, widened, spread, after = (g.facts[n].shape for n in (source, widen.outputs[0], merge.inputs[0], name))
    if [len(shape or ()) for shape in (before, widened, spread, after)] != [4, 5, 5, 4] or None in before:
        return None
    (batch, heads, time, width), times = before, spread[2]
    if widened != (batch, heads, 1, time, width) or spread != (batch, heads, times, time, width):
        return None
    fits = type(heads) is type(times) is int and (*after[:2], after[3]) == (batch, heads * times, width)
    return (source, times) if fits and times > 0 else None


FUSIONS = (rotate_halves,)
