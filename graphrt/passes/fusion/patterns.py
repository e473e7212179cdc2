"""A small pattern matcher. A fusion is written as the formula that it matches, and a function that replaces it.

Sums match in either order, and products in any order and grouping. A number in a formula matches a constant that is as
close to it as the dtype can tell. A parameter is never taken for a number, since its value may change.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphrt.ir.graph import Graph, Node, Rule
from graphrt.passes.fusion.algebra import PRODUCT_KINDS, SUM_KINDS, Term, readings, sums_of

TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 4e-6, "float64": 1e-15}
"""Some exporters write only six digits of a float32."""
Needs = frozenset[frozenset[str]]
"""A match has an op of one of the kinds in each of these sets. Most programs lack one, and are then not searched."""


class Match(NamedTuple):
    """A match in the making."""

    graph: Graph
    dtype: str
    bound: dict[str, Any]
    nodes: tuple[Node, ...]

    def through(self, *nodes: Node) -> Match:
        return Match(self.graph, self.dtype, self.bound, self.nodes + nodes)

    def binding(self, key: str, value: Any) -> Iterator[Match]:
        if key not in self.bound:
            yield Match(self.graph, self.dtype, self.bound | {key: value}, self.nodes)
        elif self.bound[key] == value:
            yield self


def close_to(found: float, wanted: float, dtype: str | None) -> bool:
    return math.isclose(found, wanted, rel_tol=TOLERANCES.get(dtype or "", 0))


class Pattern:
    kinds: frozenset[str] | None = None  # The op that gives a matching value is of one of these.
    needs: Needs = frozenset()

    def match(self, name: str, m: Match) -> Iterator[Match]:
        raise NotImplementedError

    def __add__(self, other: Pattern | float) -> Pattern:
        return Sum(_as_product(self), _as_product(other))

    def __sub__(self, other: Pattern) -> Pattern:
        return self + other * -1

    def __mul__(self, other: Pattern | float) -> Pattern:
        a, b = _as_product(self), _as_product(other)
        return Product(a.number * b.number, a.powers + b.powers, a.free or b.free)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return self * other**-1

    def __pow__(self, power: float) -> Pattern:
        return Product(1.0, ((self, power),))

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)

    __radd__, __rmul__ = __add__, __mul__


class Value(Pattern):
    """Any value of the result's dtype. The replacement gets its name as `key`."""

    def __init__(self, key: str) -> None:
        self.key = key

    def match(self, name: str, m: Match) -> Iterator[Match]:
        return m.binding(self.key, name) if m.graph.facts[name].dtype == m.dtype else iter(())


class Either(Pattern):
    def __init__(self, *options: Pattern) -> None:
        choices = itertools.product(*(option.needs for option in options))
        self.options, self.needs = options, frozenset(frozenset().union(*choice) for choice in choices)
        kinds = [option.kinds for option in options]
        self.kinds = None if None in kinds else frozenset().union(*filter(None, kinds))

    def match(self, name: str, m: Match) -> Iterator[Match]:
        for option in self.options:
            yield from option.match(name, m)


class Call(Pattern):
    """An op of one `kind`, by its first operands. `details(graph, node)` gives more to bind, or None for no match."""

    def __init__(self, kind: str, *operands: Pattern, details: Callable[[Graph, Node], Any] = lambda *_: {}) -> None:
        self.kind, self.operands, self.details = kind, operands, details
        self.kinds = frozenset({kind})
        self.needs = frozenset({self.kinds}).union(*(operand.needs for operand in operands))

    def match(self, name: str, m: Match) -> Iterator[Match]:
        if not (node := m.graph.producer(name, self.kind)) or (found := self.details(m.graph, node)) is None:
            return
        names = node.inputs[: len(self.operands)]
        agrees = all(m.bound.get(key, value) == value for key, value in found.items())
        if agrees and len(names) == len(self.operands) and all(names):
            yield from _match_each(self.operands, names, Match(m.graph, m.dtype, m.bound | found, (*m.nodes, node)))


def _match_each(patterns: Sequence[Pattern], names: Sequence[str], m: Match) -> Iterator[Match]:
    if not names:
        yield m
    else:
        for further in patterns[0].match(names[0], m):
            yield from _match_each(patterns[1:], names[1:], further)


class Product(Pattern):
    """`number` times powers of patterns. With `free`, any number matches, and the replacement gets it by that key."""

    kinds = PRODUCT_KINDS

    def __init__(self, number: float, powers: tuple[tuple[Pattern, float], ...], free: str = "") -> None:
        self.number, self.powers, self.free = number, powers, free
        self._bases = [pattern for pattern, _ in powers]
        self.needs = frozenset().union(*(pattern.needs for pattern in self._bases))
        if len(powers) == 1 and powers[0][1] == 1 and free:
            self.kinds = powers[0][0].kinds and powers[0][0].kinds | PRODUCT_KINDS  # type: ignore[assignment]

    def match(self, name: str, m: Match) -> Iterator[Match]:
        for term in readings(m.graph, name):
            if len(term.powers) == len(self.powers):
                yield from self.match_term(term, m)

    def match_term(self, term: Term, m: Match) -> Iterator[Match]:
        """`term` has as many powers as this has."""
        if self.free or close_to(term.number, self.number, m.dtype):
            for order in itertools.permutations(term.powers):
                if all(map(_may_match, self.powers, order, itertools.repeat(m.graph))):
                    inside = m.through(*term.nodes)
                    for start in inside.binding(self.free, term.number / self.number) if self.free else [inside]:
                        yield from _match_each(self._bases, [name for name, _ in order], start)


def _may_match(wanted: tuple[Pattern, float], found: tuple[str, float], graph: Graph) -> bool:
    kinds = wanted[0].kinds
    return wanted[1] == found[1] and (
        kinds is None or ((node := graph.producer(found[0])) is not None and node.kind in kinds)
    )


class Sum(Pattern):
    kinds = SUM_KINDS

    def __init__(self, first: Product, second: Product) -> None:
        self.first, self.second, self.needs = first, second, first.needs | second.needs

    def match(self, name: str, m: Match) -> Iterator[Match]:
        if (node := m.graph.producer(name)) and node.kind in SUM_KINDS:
            for terms in sums_of(m.graph, node):
                for first, second in (terms, terms[::-1]):
                    if len(first.powers) == len(self.first.powers) and len(second.powers) == len(self.second.powers):
                        for further in self.first.match_term(first, m.through(node)):
                            yield from self.second.match_term(second, further)


def number(key: str) -> Pattern:
    """Any constant number. The replacement gets it as `key`."""
    return Product(1.0, (), key)


def shared(product: Pattern) -> Pattern:
    """A product that is computed once and read several times, and so is not multiplied out into its readers."""
    return Either(product)


def _as_product(item: Pattern | float) -> Product:
    return (
        item
        if isinstance(item, Product)
        else Product(1.0, ((item, 1),))
        if isinstance(item, Pattern)
        else Product(item, ())
    )


class Fusion(NamedTuple):
    label: str
    kinds: frozenset[str]  # Of the last op.
    needs: Needs
    attempt: Rule


def rewrite(label: str, *kinds: str, needs: Sequence[str] = ()) -> Callable[[Rule], Fusion]:
    """A fusion that is a plain rule for the ops of `kinds`."""
    needed = frozenset(frozenset({kind}) for kind in needs)
    return lambda rule: Fusion(label, frozenset(kinds), needed, rule)


def fusion(label: str, pattern: Pattern) -> Callable[[Callable[..., str | None]], Fusion]:
    """A fusion of a formula. The function gets the graph and what was bound, and may still give None for no match.

    It is not called if anything outside the formula reads a value inside it: that work would be done twice.
    """

    def define(function: Callable[..., str | None]) -> Fusion:
        keys = set(function.__code__.co_varnames[: function.__code__.co_argcount])
        factors = len(pattern.powers) if isinstance(pattern, Product) else 0

        def attempt(graph: Graph, root: Node) -> str | None:
            name = root.outputs[0]
            if factors > 1 and len(readings(graph, name)[0].powers) != factors:  # Most attempts end here, cheaply.
                return None
            for m in pattern.match(name, Match(graph, str(graph.facts[name].dtype), {}, ())):
                bound = {key: value for key, value in m.bound.items() if key in keys}
                if _is_closed(graph, set(m.nodes), root) and (result := function(graph, **bound)):
                    return result
            return None

        return Fusion(label, pattern.kinds or frozenset(), pattern.needs, attempt)

    return define


def _is_closed(graph: Graph, nodes: set[Node], root: Node) -> bool:
    reads = Counter(name for node in nodes for name in node.inputs)
    return all(len(graph.readers[name]) == reads[name] for node in nodes - {root} for name in node.outputs if name)


def apply_fusions(g: Graph, fusions: Sequence[Fusion]) -> None:
    """Try `fusions` on each op of a float dtype, first op first, so that one can build on another's result."""
    present = {node.kind for node in g.nodes}
    table = _by_last_op(fusions, present)

    def attempt(g: Graph, node: Node) -> None:
        if node.kind not in table or len(node.outputs) != 1 or g.facts[node.outputs[0]].dtype not in TOLERANCES:
            return
        for candidate in table[node.kind]:
            if result := candidate.attempt(g, node):
                if g.replace(node, result):
                    g.tally.update(filter(None, [candidate.label]))
                    if not present.issuperset(added := {draft.kind for draft in node.before or ()}):
                        present.update(added)
                        table.update(_by_last_op(fusions, present))
                    return
                g.at(node)

    g.apply(attempt, *{kind for item in fusions for kind in item.kinds})


def _by_last_op(fusions: Sequence[Fusion], present: set[str]) -> dict[str, list[Fusion]]:
    table: dict[str, list[Fusion]] = {}
    for item in fusions:
        for kind in item.kinds if not any(map(present.isdisjoint, item.needs)) else ():
            table.setdefault(kind, []).append(item)
    return table
