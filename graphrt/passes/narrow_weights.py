"""For the direct executor: let products keep their weights in 8 or 16 bits, and round their operands where allowed."""

import math

from graphrt.cpu.emitted.epilogue import FLOAT_PRODUCTS, has_bfloat16_unit, is_wide
from graphrt.ir.dtypes import HALVES
from graphrt.ir.graph import Graph, Node
from graphrt.passes.epilogues import as_fused, widening

_FEW_ROWS = 6


def narrow_weights(g: Graph, rounds: bool) -> None:
    """Move the cast that widens a product's weights into its `_fused` op, where the kernel does it as it reads them.

    With `rounds`, attention and the products with wide weights may round their operands to bfloat16.
    """
    if g.held and g.held("cast", None, "nchw"):  # The graph does not see the casts inside a `_fused` op.
        return
    narrowing = _Narrowing(rounds, rounds and has_bfloat16_unit(), is_decoder=rounds and _extends_cache(g))
    g.apply(narrowing.visit, "cast", "concat", "transpose", "reshape", "gather", "_fused", *FLOAT_PRODUCTS)
    if rounds:
        g.apply(lambda g, node: g.again(node, half=True), "_attention")


def _extends_cache(g: Graph) -> bool:
    """Whether the program appends to a cache that it is given, and so is a decoder's step."""

    def extends(node: Node) -> bool:
        is_given = not g.producer(node.inputs[0]) and node.inputs[0] not in g.fixed
        return is_given and (node.kind != "concat" or g.end in g.readers[node.outputs[0]])

    return any(extends(node) for node in g.nodes if node.kind in ("concat", "extend_cache", "_grow_cache"))


class _Narrowing:
    def __init__(self, rounds: bool, has_unit: bool, is_decoder: bool) -> None:
        self.rounds, self.has_unit, self.is_decoder = rounds, has_unit, is_decoder
        self.narrow: dict[str, tuple[str, str]] = {}  # For widened weights: their stored form, and its dtype.

    def visit(self, g: Graph, node: Node) -> str | None:
        if g.fixed.issuperset(node.inputs):
            self._follow(g, node)
        elif node.kind == "gather" and node.inputs[0] in self.narrow:
            return g.op("cast", *g.again(node, {0: self.narrow[node.inputs[0]][0]}), dtype="float32")
        elif node.kind == "_fused" or (node.kind in FLOAT_PRODUCTS and node.attrs.get("layout", "nchw") == "nchw"):
            return self._product(g, node)
        return None

    def _follow(self, g: Graph, node: Node) -> None:
        """Moving widened weights gives the same as widening moved ones."""
        dtype = g.facts[node.inputs[0]].dtype
        if node.kind == "cast" and node.attrs["dtype"] == "float32" and dtype in (*HALVES, "int8"):
            self.narrow[node.outputs[0]] = node.inputs[0], dtype
        elif node.kind in ("concat", "transpose", "reshape"):
            parts = [self.narrow.get(name, ("", "")) for name in node.inputs[: None if node.kind == "concat" else 1]]
            if len(dtypes := {dtype for _, dtype in parts}) == 1 and "" not in dtypes:
                (moved,) = g.again(node, {at: name for at, (name, _) in enumerate(parts)})
                self.narrow[node.outputs[0]] = moved, dtypes.pop()

    def _product(self, g: Graph, node: Node) -> str | None:
        head = node.attrs["body"].ops[0] if node.kind == "_fused" else node
        if head.kind not in FLOAT_PRODUCTS or head.attrs.get("transpose_a"):
            return None
        x, w = node.inputs[:2]
        shape, groups = list(g.facts[w].shape or ()), head.attrs.get("groups", 1)
        if x in g.fixed or w not in g.fixed or g.facts[w].dtype != "float32" or node.inputs.count(w) > 1:
            return None
        if len(shape) < 2 or (len(shape) > 2 and head.kind == "matmul"):
            return None
        if groups > 1 and shape[1] == 1:  # Its weights stay float32, but its input and its result need not.
            operands, attrs = as_fused(node)
            rounds = self.has_unit and head.kind == "conv" and shape[0] == groups
            return g.op("_fused", *operands, **attrs, rounds=True) if rounds else None
        stored, dtype = self.narrow.get(w, (w, "float32"))
        rounds = self.rounds and dtype != "int8" and is_wide(head.kind, shape, groups) and self._pays(g, head.kind, x)
        if dtype == "float32" and not rounds:
            return None
        (_, _, *others), attrs = as_fused(node)
        attrs |= {"body": attrs["body"] if dtype == "float32" else widening(attrs["body"], 1)}
        return g.op("_fused", x, stored, *others, **attrs, weights=dtype, rounds=rounds)

    def _pays(self, g: Graph, kind: str, x: str) -> bool:
        """Without a unit for bfloat16, rounded weights gain only by what is not read. Many rows lose by widening."""
        shape = g.facts[x].shape
        is_known = shape is not None and all(type(n) is int for n in shape[:-1])
        has_few_rows = math.prod(shape[:-1]) <= _FEW_ROWS if is_known else self.is_decoder
        return self.has_unit or (kind == "matmul" and has_few_rows)
