"""An einsum of two operands as a `matmul` between views. It is then native, and can be a layer or part of attention."""

import math
from collections.abc import Sequence

from graphrt.ir.graph import Graph, Node


def use_products(g: Graph) -> None:
    g.tally["einsum as a product"] += g.apply(_product, "einsum")


def _product(g: Graph, node: Node) -> str | None:
    """Each operand's last own axis is that of its matrices. Its other ones join the batch, over which the other
    operand is broadcast. Only weights are worth merging into one matrix."""
    if len(node.inputs) != 2 or any(g.facts[name].dtype != "float32" for name in node.inputs):
        return None
    if not (terms := _terms(node.attr("equation"), [g.rank(name) for name in node.inputs])):
        return None
    *operands, result = terms
    (a, left), (b, right) = sorted(zip(node.inputs, operands, strict=True), key=lambda pair: pair[0] in g.fixed)
    summed = [axis for axis in left if axis not in result]
    if not summed or set(summed) != set(right) - set(result) or not set(result) <= {*left, *right}:
        return None
    a_dims, b_dims = (dict(zip(axes, g.facts[x].shape or (), strict=True)) for x, axes in ((a, left), (b, right)))
    are_known = all(type(a_dims[axis]) is int and a_dims[axis] == b_dims[axis] > 0 for axis in summed)
    if not are_known and (len(summed) > 1 or 1 in (a_dims[summed[0]], b_dims[summed[0]])):  # An einsum broadcasts a 1.
        return None
    rows, columns = ([axis for axis in result if axis not in other] for other in (right, left))
    is_matrix = b in g.fixed and len(columns) + len(summed) == len(right) > len(summed)
    is_matrix = is_matrix and all(type(n) is int and n > 0 for n in b_dims.values())
    row, columns = rows[-1:] or ["row"], columns if is_matrix else columns[-1:] or ["column"]
    batch = [axis for axis in result if axis not in row + columns]
    a, b = (
        _arranged(g, a, left, batch + row + summed),
        _arranged(g, b, right, batch * (not is_matrix) + columns + summed),
    )
    if len(summed) > 1:
        depth = math.prod(a_dims[axis] for axis in summed)
        a = g.op("reshape", a, [0] * (len(batch) + 1) + [depth])
        b = b if is_matrix else g.op("reshape", b, [0] * (len(batch) + 1) + [depth])
    if is_matrix and len(right) > 2:
        b = g.op("reshape", b, [math.prod(b_dims[axis] for axis in columns), -1])
    y = g.op("matmul", a, b, transpose_b=True)
    if len(columns) > 1:
        y = g.op("reshape", y, [0] * (len(batch) + 1) + [b_dims[axis] for axis in columns])
    return _arranged(g, y, batch + row + columns, result)


def _terms(equation: str, ranks: Sequence[int | None]) -> list[list[str]] | None:
    """The axes of each operand and of the result. Those of an ellipsis are numbered from its end."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [term.replace("...", "*") for term in given.split(",")]
    if len(terms) != len(ranks) or None in ranks or not all(c.isalpha() or c == "*" for c in "".join(terms)):
        return None
    counts = [rank - len(term) + 1 if "*" in term else 0 for term, rank in zip(terms, ranks, strict=True)]  # type: ignore[operator]
    wanted = (
        wanted.replace("...", "*")
        if arrow
        else "*" + "".join(sorted(c for c in given if given.count(c) == 1 and c.isalpha()))
    )
    if max(counts) > 0 and "*" not in wanted:
        return None
    axes = [
        [axis for letter in term for axis in (map(str, range(count, 0, -1)) if letter == "*" else letter)]
        for term, count in zip([*terms, wanted], [*counts, max(counts)], strict=True)
    ]
    fits = [len(term) for term in axes[:-1]] == list(ranks) and all(len(set(term)) == len(term) for term in axes)
    return axes if fits else None


def _arranged(g: Graph, x: str, axes: Sequence[str], wanted: Sequence[str]) -> str:
    """`x` with the axes `wanted`. Those that it lacks get a size of 1, and those that it loses have one."""
    if lost := [at for at, axis in enumerate(axes) if axis not in wanted]:
        x, axes = g.op("squeeze", x, lost), [axis for axis in axes if axis in wanted]
    if (order := [axes.index(axis) for axis in wanted if axis in axes]) != sorted(order):
        x = g.op("transpose", x, perm=tuple(order))
    added = [at for at, axis in enumerate(wanted) if axis not in axes]
    return g.op("unsqueeze", x, added) if added else x
