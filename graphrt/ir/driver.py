"""The driver: it takes a program through a change of its graph, and each of its sub-programs too.

def double_negation(g, node):
    inner = g.producer(node.inputs[0], "neg")
    return inner and inner.inputs[0]

program = rewrite(program, lambda g: g.apply(double_negation, "neg"))
"""

from collections.abc import Callable
from dataclasses import replace

from graphrt.ir.claims import Held
from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.ir.program import Program
from graphrt.ir.schema import OPAQUE, first_passed_on

Change = Callable[[Graph], object]


def rewrite(program: Program, change: Change, held: Held | None = None) -> Program:
    """Call `change` on the graph of each sub-program, the innermost first, and then on that of `program`.

    `held` says which ops a user's kernel could receive. Those, and their sub-programs, stay as they are.
    """
    return _rewritten(Graph(program, held), change)


def _rewritten(g: Graph, change: Change) -> Program:
    for node in g.nodes:
        if node.op.subprograms and node.signature is not OPAQUE:
            names = [name for name, value in node.attrs.items() if isinstance(value, Program)]
            inner = {name: _rewritten(_inner(g, node, name), change) for name in names}
            node.op = replace(node.op, attrs={**node.attrs, **inner})
            node.attrs = node.op.attrs
    change(g)
    return g.finish()


def _inner(g: Graph, node: Node, attribute: str) -> Graph:
    """A sub-program is typed by what it gets, and not by what it declares."""
    inner = Graph(node.attrs[attribute], g.held, g.inference.inner(node.op, attribute))
    passed = zip(reversed(inner.program.arguments), reversed(node.inputs[first_passed_on(node.op) :]), strict=False)
    inner.weights = {argument for argument, operand in passed if operand and operand in g.fixed}
    inner.inside = (*g.inside, node.kind)
    return inner
