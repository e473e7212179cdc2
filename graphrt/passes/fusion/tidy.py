"""The first sweep of `fuse`: drop the ops that change nothing, and do once what is repeated or known ahead."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphrt.ir import DTYPES, Op, Tensor
from graphrt.ir.facts import Fact
from graphrt.ir.schema import SIGNATURES
from graphrt.ir.sizes import Symbol
from graphrt.passes.fusion.graph import Graph, Node

_CASTS = {"cast", "cast_like", "saturating_cast"}
_SCALINGS = {"mul", "div", "affine"}


def tidy(graph: Graph, with_subprograms: Callable[[Op], Op], direct: bool) -> None:
    """Fill `graph` with its program's ops. Without `direct`, only identities, casts and constants are tidied."""
    sweep = _Sweep(graph, direct)
    for op in graph.program.ops:
        signature = SIGNATURES[op.kind]
        if signature.context or signature.effects or op.kind in graph.opaque or not signature.types:
            sweep.keep(with_subprograms(op) if op.kind not in graph.opaque else op)
        else:
            sweep.visit(op)
    graph.results = [sweep.alias.get(name, name) for name in graph.results]
    graph.start(sweep.nodes)


class _Sweep:
    def __init__(self, graph: Graph, direct: bool) -> None:
        self.graph, self.facts, self.direct = graph, graph.facts, direct
        self.nodes: list[Node] = []
        self.alias: dict[str, str] = {}
        self._first: dict[Any, tuple[str, ...]] = {}  # What decides some values -> their first names.
        self._products: dict[str, Node] = {}  # A value -> the matrix product that it is, perhaps scaled.
        self._overrides = {item.name for item in graph.program.overrides}
        self._folds = "constant" not in graph.opaque

    def keep(self, op: Op) -> None:
        self.nodes.append(Node(op.kind, self._operands(op), op.outputs, op.attrs, op.origin, op))

    def visit(self, op: Op) -> None:
        if not op.outputs or "" in op.outputs or op.outputs[0] in self._overrides:
            return self.keep(op)
        kind, name = op.kind, op.outputs[0]
        if kind == "constant":
            return self._once(op.attrs["value"], Node(kind, (), op.outputs, op.attrs, op.origin, op))
        node, fact = Node(kind, self._operands(op), op.outputs, op.attrs, op.origin, op), self.facts[name]
        if len(op.outputs) == 1:
            if (same := self._unchanged_operand(node, fact)) is not None:
                self.alias[name] = same
                return None
            if fact.values is not None and (self.direct or kind in _CASTS) and None not in fact.values:
                return self._foreseen(self._apart_from_scores(node) if kind == "shape" else node, fact)
        if not self.direct:
            return self.nodes.append(node)
        if kind == "matmul" and not any(node.attrs.values()):
            self._products[name] = node
        elif kind in _SCALINGS and (product := self._products.get(node.inputs[0])):
            self._products[name] = product
        if kind == "reshape":
            self._fix_shape(node)
        elif kind in _CASTS and fact.dtype and not fact.dtype.startswith("float8") and "cast" not in self.graph.opaque:
            node = Node("cast", node.inputs[:1], node.outputs, {"dtype": fact.dtype}, node.origin)
        return self._once((node.kind, node.inputs, len(node.outputs), repr(node.attrs) if node.attrs else ""), node)

    def _operands(self, op: Op) -> tuple[str, ...]:
        return tuple(map(self.alias.get, op.inputs, op.inputs))

    def _once(self, key: Any, node: Node) -> None:
        """Keep `node`, unless an earlier one has the same key."""
        first = self._first.setdefault(key, node.outputs)
        if first is node.outputs:
            self.nodes.append(node)
        else:
            self.alias.update(zip(node.outputs, first, strict=False))

    def _unchanged_operand(self, node: Node, fact: Fact) -> str | None:
        kind, graph = node.kind, self.graph
        if kind == "identity" or (self.direct and kind == "stop_gradient"):
            return node.inputs[0]
        if kind in _CASTS:
            same = fact.dtype is not None and fact.dtype == self.facts[node.inputs[0]].dtype
        elif kind in ("reshape", "expand"):
            same = self.direct and fact.shape is not None and fact.shape == self.facts[node.inputs[0]].shape
        elif kind == "concat" and self.direct and len(node.inputs) == 1:
            rank = len(self.facts[node.inputs[0]].shape or ())
            same = -rank <= node.attr("axis") < rank
        elif kind == "affine":
            same = node.attr("scale") == 1 and node.attr("shift") == 0
        elif kind in ("mul", "div") and graph.broadcasts_plainly(node):
            x, y = node.inputs
            return x if graph.number(y, x) == 1 else y if kind == "mul" and graph.number(x, y) == 1 else None
        else:
            same = False
        return node.inputs[0] if same else None

    def _foreseen(self, node: Node, fact: Fact) -> None:
        """A tensor whose elements are numbers is a constant. One of symbols is computed only the first time."""
        values, (name,) = fact.values or (), node.outputs
        if not (self._folds and fact.dtype and len(values) == math.prod(fact.shape)):
            self.nodes.append(node)
        elif Symbol in map(type, values):
            self._once((fact.dtype, fact.shape, values), node)
        else:
            value = Tensor(fact.dtype, fact.shape, np.array(values, DTYPES[fact.dtype]).tobytes())
            self._once(value, Node("constant", (), (name,), {"value": value}, node.origin))

    def _apart_from_scores(self, node: Node) -> Node:
        """Take a product's shape from its operands. A mask is expanded to that, and attention keeps no scores."""
        if (product := self._products.get(node.inputs[0])) is None or "concat" in self.graph.opaque:
            return node
        fact, (a, b) = self.facts[node.outputs[0]], (self.facts[name].shape for name in product.inputs)
        if not a or not b or fact.dtype != "int64" or fact.values != (*a[:-1], b[-1]):
            return node
        parts = self.graph.fresh(Fact("int64", (len(a) - 1,), a[:-1])), self.graph.fresh(Fact("int64", (1,), b[-1:]))
        for operand, part, attrs in zip(product.inputs, parts, ({"end": -1}, {"start": -1}), strict=True):
            self.nodes.append(Node("shape", (operand,), (part,), attrs, node.origin))
        return Node("concat", parts, node.outputs, {}, node.origin)

    def _fix_shape(self, node: Node) -> None:
        """Write 0, which keeps a size, where a computed shape only repeats that size. Then it may be a constant."""
        x, shape = (self.facts[name] for name in node.inputs)
        if not self._folds or x.shape is None or shape.values is None or shape.numbers is not None:
            return
        if node.attr("allow_zero") and 0 in shape.values:
            return
        dims = [
            0 if at < len(x.shape) and n is x.shape[at] and type(n) is Symbol else n
            for at, n in enumerate(shape.values)
        ]
        if all(type(n) is int for n in dims):
            name = self.graph.fresh(fact := Fact("int64", (len(dims),), tuple(dims)))
            self._foreseen(Node("constant", (), (name,), {}, node.origin), fact)
            node.inputs, node.attrs, node.op = (node.inputs[0], self.alias.get(name, name)), {}, None
