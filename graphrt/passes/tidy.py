"""Drop the ops that change nothing, fold what is known ahead, and do once what is repeated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.ir import DTYPES, Tensor
from graphrt.ir.facts import Fact
from graphrt.ir.graph import Graph, Node
from graphrt.ir.sizes import Symbol


def tidy(g: Graph, direct: bool = False) -> None:
    """Without `direct`, only identities, casts and constants are tidied: a compiler does the rest."""
    g.sweep(_Tidying(direct).visit)


class _Tidying:
    def __init__(self, direct: bool) -> None:
        self.direct = direct
        self._first: dict[Any, Sequence[str]] = {}  # What decides some values -> their first names.

    def visit(self, g: Graph, node: Node) -> str | Sequence[str] | None:
        kind, outputs = node.kind, node.outputs
        if not outputs or "" in outputs or not (node.signature.types and node.signature.is_pure):
            return None
        if kind == "constant":
            return self._earlier(node.attrs["value"].key, node)
        key = kind, node.inputs, len(outputs), repr([*node.attrs.items()]) if node.attrs else ""
        if self.direct and (earlier := self._earlier(key, node)):
            return earlier
        fact = g.facts[outputs[0]]
        if len(outputs) == 1:
            if same := self._unchanged_operand(g, node, fact):
                return same
            if fact.values is not None and (self.direct or node.signature.casts) and None not in fact.values:
                return self._foreseen(g, node, fact)
        if not self.direct:
            return None
        if kind == "reshape" and (dims := _constant_shape(g, node)) is not None:
            return self._made(g, kind, node.inputs[0], self._constant(g, Fact("int64", (len(dims),), dims))[0])
        if node.signature.casts and fact.dtype and not fact.dtype.startswith("float8") and kind != "cast":
            return self._made(g, "cast", node.inputs[0], dtype=fact.dtype)
        return None

    def _earlier(self, key: Any, node: Node) -> Sequence[str] | None:
        first = self._first.setdefault(key, node.outputs)
        return None if first is node.outputs else first

    def _made(self, g: Graph, kind: str, *inputs: str, **attrs: Any) -> Sequence[str]:
        if (key := (kind, inputs, 1, repr([*attrs.items()]) if attrs else "")) not in self._first:
            self._first[key] = g.ops(kind, *inputs, outputs=1, **attrs)
        return self._first[key]

    def _constant(self, g: Graph, fact: Fact) -> Sequence[str]:
        if (
            key := (fact.dtype, fact.shape, np.array(fact.values, DTYPES[str(fact.dtype)]).tobytes())
        ) not in self._first:
            self._first[key] = g.ops("constant", outputs=1, value=Tensor(*key))  # type: ignore[arg-type]
        return self._first[key]

    def _unchanged_operand(self, g: Graph, node: Node, fact: Fact) -> str | None:
        kind = node.kind
        if kind == "identity" or (self.direct and kind == "stop_gradient"):
            return node.inputs[0]
        if node.signature.casts:
            same = fact.dtype is not None and fact.dtype == g.facts[node.inputs[0]].dtype
        elif kind in ("reshape", "expand"):
            same = self.direct and fact.shape is not None and fact.shape == g.facts[node.inputs[0]].shape
        elif kind == "concat" and self.direct and len(node.inputs) == 1:
            rank = g.rank(node.inputs[0]) or 0
            same = -rank <= node.attr("axis") < rank
        elif kind == "affine":
            same = node.attr("scale") == 1 and node.attr("shift") == 0
        elif kind in ("mul", "div") and g.broadcasts_plainly(node):
            x, y = node.inputs
            return x if g.number(y, x) == 1 else y if kind == "mul" and g.number(x, y) == 1 else None
        else:
            same = False
        return node.inputs[0] if same else None

    def _foreseen(self, g: Graph, node: Node, fact: Fact) -> Sequence[str] | None:
        """A tensor whose elements are numbers is a constant. One of symbols is computed only the first time."""
        values = fact.values or ()
        if not fact.dtype or len(values) != math.prod(fact.shape):
            return None
        if Symbol not in map(type, values):
            return self._constant(g, fact)
        key = fact.dtype, fact.shape, values
        if node.kind == "shape" and key not in self._first and (parts := _shape_of_product(g, node, fact)):
            self._first[key] = g.ops("concat", *parts, outputs=1)
        return self._earlier(key, node)


def _shape_of_product(g: Graph, node: Node, fact: Fact) -> tuple[str, str] | None:
    """Take a product's shape from its operands. A mask is expanded to that, and attention keeps no scores."""
    name = node.inputs[0]
    while scaling := g.producer(name, "mul", "div", "affine"):
        name = scaling.inputs[0]
    if not (product := g.producer(name, "matmul")) or any(product.attrs.values()):
        return None
    a, b = (g.facts[name].shape for name in product.inputs)
    if not a or not b or fact.dtype != "int64" or fact.values != (*a[:-1], b[-1]):
        return None
    return g.op("shape", product.inputs[0], end=-1), g.op("shape", product.inputs[1], start=-1)


def _constant_shape(g: Graph, reshape: Node) -> tuple[int, ...] | None:
    """A computed shape as numbers, if 0, which keeps a size, can stand for all that is computed in it."""
    x, shape = (g.facts[name] for name in reshape.inputs)
    if x.shape is None or shape.values is None or shape.numbers is not None:
        return None
    if reshape.attr("allow_zero") and 0 in shape.values:
        return None
    dims = tuple(
        0 if at < len(x.shape) and n is x.shape[at] and type(n) is Symbol else n for at, n in enumerate(shape.values)
    )
    return dims if all(type(n) is int for n in dims) else None
