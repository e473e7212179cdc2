"""Make a program ready to be differentiated. No value changes: these rewrites only mend gradients.

Exporters take an op apart into steps whose gradients may be 0 or NaN where that of the whole is neither.
"""

from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import operands_in

_LONGEST_BRANCH = 6  # Ops, from a singular one to the `where`.


def mend_angles(g: Graph) -> None:
    """atan(y / x) differs from atan2(y, x) by a constant. Only the second has a gradient where x is 0."""

    def angle(g: Graph, atan: Node) -> str | None:
        if not (ratio := g.producer(atan.inputs[0], "div")):
            return None
        return g.op("_graft", *g.again(atan), g.op("atan2", *ratio.inputs, **ratio.attrs))

    g.apply(angle, "atan")


def guard_branches(g: Graph) -> None:
    """Keep the branch that a `where` does not take out of the gradient, as in where(x == 0, 1, sin(x) / x).

    That branch gets a cotangent of 0, but 0 times an infinite slope is NaN. So its elementwise ops are repeated on
    operands whose gradient is cut off, element by element, where the branch is not taken.
    """
    varying = _varying(g)

    def singular(name: str, depth: int) -> Node | None:
        node = g.producer(name) if depth and name in varying else None
        if not node or not (node.signature.elementwise or node.kind == "identity") or node.attrs.get("axis", -1) != -1:
            return None
        is_itself = node.signature.singular and (node.kind != "div" or node.inputs[1] in varying)
        return node if is_itself or any(singular(operand, depth - 1) for operand in node.inputs) else None

    def guarded(name: str, depth: int, condition: str, taken_if: bool) -> str:
        if name not in varying:
            return name
        if node := singular(name, depth):
            return g.op(node.kind, *(guarded(x, depth - 1, condition, taken_if) for x in node.inputs), **node.attrs)
        pair = name, g.op("stop_gradient", name)
        return g.op("where", condition, *(pair if taken_if else pair[::-1]))

    def guard(g: Graph, where: Node) -> tuple[str, ...] | None:
        places = [at for at in (1, 2) if singular(where.inputs[at], _LONGEST_BRANCH)]
        branches = {at: guarded(where.inputs[at], _LONGEST_BRANCH, where.inputs[0], at == 1) for at in places}
        return g.again(where, branches) if branches else None

    g.apply(guard, "where")


def _varying(g: Graph) -> set[str]:
    """The values that depend on the data of an input or a parameter."""
    varying = set(g.program.arguments)
    for node in g.nodes:
        if not varying.isdisjoint(operands_in(node, "array")):
            varying.update(node.outputs)
    return varying
