"""For the direct executor: let products keep their weights in 16 bits."""

from dataclasses import replace

from graphrt.cpu.emitted.epilogue import FLOAT_PRODUCTS
from graphrt.ir import Input, Op
from graphrt.ir.dtypes import HALVES
from graphrt.ir.graph import Graph, Node
from graphrt.passes.epilogues import fused

_LEAST_ROUNDED = 64  # Inputs and outputs. A narrower product waits for memory, so rounding would add only error.


def narrow_weights(g: Graph, rounds: bool) -> None:
    """Move the cast that widens a product's weights into its `_fused` op, where the kernel does it as it reads them.

    With `rounds`, both operands of a product with wide weights are also rounded to bfloat16 there.
    """
    if not (g.held and g.held("cast", None, "nchw")):  # The graph does not see the casts inside a `_fused` op.
        g.apply(_Narrowing(rounds).visit, "cast", "concat", "transpose", "reshape", "gather", "_fused", *FLOAT_PRODUCTS)


class _Narrowing:
    def __init__(self, rounds: bool) -> None:
        self.rounds = rounds
        self.narrow: dict[str, tuple[str, str]] = {}  # For widened weights: their 16-bit form, and its dtype.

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
        if node.kind == "cast" and node.attrs["dtype"] == "float32" and dtype in HALVES:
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
        if len(shape) < 2 or (len(shape) > 2 if head.kind == "matmul" else groups > 1 and shape[1] == 1):
            return None
        stored, form = self.narrow.get(w, (w, "float32"))
        is_wide = all(type(n) is int and n >= _LEAST_ROUNDED for n in shape[:2])
        if self.rounds and is_wide and groups == 1 and head.kind != "conv_transpose":
            form = "rounded"
        return None if form == "float32" else _with_casts(g, node, stored, form)


def _with_casts(g: Graph, node: Node, stored: str, form: str) -> str:
    operands, body = (node.inputs, node.attrs["body"]) if node.kind == "_fused" else fused([node.finish()])
    casts: list[Op] = []

    def through(name: str, *dtypes: str) -> str:
        for dtype in dtypes:
            casts.append(Op("cast", (name,), (name := f"%cast{len(casts)}",), {"dtype": dtype}, node.origin))
        return name

    head, rounding = body.ops[0], ["bfloat16"] * (form == "rounded")
    x = through(head.inputs[0], *rounding, "float32") if rounding else head.inputs[0]
    w = through("%weights", *rounding, "float32")
    inputs = (body.inputs[0], Input("%weights", body.inputs[1].type), *body.inputs[2:])
    body = replace(body, inputs=inputs, ops=(*casts, replace(head, inputs=(x, w, *head.inputs[2:])), *body.ops[1:]))
    inner = node.attrs.get("inner", False)
    return g.op("_fused", operands[0], stored, *operands[2:], body=body, inner=inner, weights=form)
