"""Read arithmetic as sums and products, so that a formula matches however an exporter has ordered or spelt it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from graphrt.ir.graph import Graph, Node

PRODUCT_KINDS = frozenset({"mul", "div", "affine", "neg", "pow", "sqrt", "rsqrt", "reciprocal"})
SUM_KINDS = frozenset({"add", "sub", "affine"})
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_DEEPEST = 5


class Term(NamedTuple):
    """A number times powers of values, and the nodes that compute that."""

    number: float
    powers: tuple[tuple[str, float], ...]
    nodes: tuple[Node, ...] = ()

    def times(self, number: float) -> "Term":
        return Term(self.number * number, self.powers, self.nodes)


def plain(name: str) -> Term:
    return Term(1.0, ((name, 1),))


def readings(graph: Graph, name: str) -> list[Term]:
    """`name` as the product that it is, if any, and then as itself."""
    if (terms := graph.memo.get(name)) is None:
        node = graph.producer(name)
        product = node and node.kind in PRODUCT_KINDS and product_of(graph, node)
        terms = graph.memo[name] = [product, plain(name)] if product else [plain(name)]
    return terms


def product_of(graph: Graph, node: Node, depth: int = 0) -> Term | None:
    """The node's result, multiplied out through the operands that only it reads."""
    if (step := _step(graph, node)) is None:
        return None
    number, nodes = step.number, [node]
    powers: list[tuple[str, float]] = []
    for name, power in step.powers:
        inner = graph.sole(name, *PRODUCT_KINDS) if abs(power) == 1 and depth < _DEEPEST else None
        term = (inner and product_of(graph, inner, depth + 1)) or plain(name)  # A root of a square is no plain power.
        number *= term.number**power
        nodes += term.nodes
        powers += [(factor, exponent * power) for factor, exponent in term.powers]
    return Term(number, _gathered(powers), tuple(nodes)) if 1e-12 < abs(number) < 1e12 else None


def _gathered(powers: list[tuple[str, float]]) -> tuple[tuple[str, float], ...]:
    """Only whole, positive powers add up: x / x is not 1 everywhere."""
    if len(powers) < 2 or any(power not in (1, 2, 3) for _, power in powers):
        return tuple(powers)
    totals: dict[str, float] = {}
    for name, power in powers:
        totals[name] = totals.get(name, 0) + power
    return tuple(totals.items())


def _step(graph: Graph, node: Node) -> Term | None:
    kind, x = node.kind, node.inputs[0]
    if kind in _POWERS:
        return Term(1.0, ((x, _POWERS[kind]),))
    if kind == "neg":
        return plain(x).times(-1)
    if kind == "affine":
        return plain(x).times(node.attr("scale")) if node.attr("shift") == 0 else None
    y = node.inputs[1]
    if not graph.broadcasts_plainly(node):
        return None
    if kind == "pow":
        power = graph.number(y, x, any_dtype=True)
        return Term(1.0, ((x, power),)) if power in (-1, -0.5, 0.5, 2, 3) else None
    power = 1 if kind == "mul" else -1
    if (number := graph.number(y, x)) is not None:
        return plain(x).times(number**power) if 1e-12 < abs(number) < 1e12 else None
    if (number := graph.number(x, y)) is not None:
        return Term(number, ((y, power),))
    return Term(1.0, ((x, 1), (y, power)))


def sums_of(graph: Graph, node: Node) -> Iterator[tuple[Term, Term]]:
    """The ways to read the node's result as the sum of two terms."""
    if node.kind == "affine":
        for term in readings(graph, node.inputs[0]):
            yield term.times(node.attr("scale")), Term(node.attr("shift"), ())
    elif graph.broadcasts_plainly(node):
        (x, y), sign = node.inputs, 1 if node.kind == "add" else -1
        seconds = _addends(graph, y, x)
        yield from itertools.product(_addends(graph, x, y), seconds if sign > 0 else [t.times(-1) for t in seconds])


def _addends(graph: Graph, name: str, beside: str) -> list[Term]:
    number = graph.number(name, beside)
    return [Term(number, ())] if number is not None and math.isfinite(number) else readings(graph, name)
