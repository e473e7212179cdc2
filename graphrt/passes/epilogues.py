"""Give each product the elementwise ops that follow it, and join other elementwise ops into chains."""

from dataclasses import replace
from typing import Any

from graphrt.cpu.emitted.epilogue import HEADS, INTEGER_PRODUCTS, MOST_STEPS, STEPS_WITH_CONSTANTS, is_step, links_of
from graphrt.ir import Input, Op, Output, Program, TensorType
from graphrt.ir.graph import Graph, Node
from graphrt.passes.exposure import inner_convolutions

_OPEN = TensorType()
Runs = dict[str, tuple[int, list[Node]]]
"""By their last result, with where that is made."""


def attach_epilogues(g: Graph) -> None:
    """Wrap each run of ops, in which every result has the next op as its only reader, into one `_fused` op.

    That op stands where the run's last one stood, so all that it reads is defined. Work on weights and on shapes is
    left alone, as it is not done in every run.
    """
    inner = inner_convolutions(g)
    for _, run in _runs(g).values():
        if (is_inner := run[0].outputs[0] in inner) or len(run) > 1:
            operands, body = fused([node.finish() for node in run])
            g.at(run[-1], run[0].origin)
            g.replace(run[-1], g.op("_fused", *operands, body=body, inner=is_inner))


def _runs(g: Graph) -> Runs:
    runs: Runs = {}
    steady = set(g.fixed)
    for position, node in enumerate(g.nodes):
        if node.kind in ("shape", "size") or (steady.issuperset(node.inputs) and node.signature.is_pure):
            steady.update(node.outputs)
        elif len(node.outputs) != 1:
            continue
        elif node.kind in HEADS and node.attrs.get("layout", "nchw") == "nchw":
            runs[node.outputs[0]] = position, [node]
        elif _is_step(g, node) or _casts_sums(node, runs):
            ends = [name for name in node.inputs if name in runs and _extends(g, runs[name][1], node)]
            run: list[Node] = []
            if ends:  # A product's result is the dearest to visit again, and else the latest is still in the cache.
                _, run = runs.pop(max(ends, key=lambda name: (runs[name][1][0].kind in HEADS, runs[name][0])))
            runs[node.outputs[0]] = position, [*run, node]
    return runs


def _is_step(g: Graph, node: Node) -> bool:
    if node.kind == "dequantize" and (reader := g.only_reader(node.outputs[0], "conv")) and reader.attr("groups") > 1:
        return g.facts[node.inputs[0]].dtype == "int32"  # A depthwise layer reads 8-bit codes itself.
    if node.kind == "pow" and (g.facts[node.inputs[1]].shape, g.facts[node.inputs[1]].values) != ((), (2,)):
        return False
    return g.fixed.issuperset(node.inputs[1:]) if node.kind in STEPS_WITH_CONSTANTS else is_step(node)


def _casts_sums(node: Node, runs: Runs) -> bool:
    run = runs[node.inputs[0]][1] if node.kind == "cast" and node.inputs[0] in runs else None
    return run is not None and run[0].kind in INTEGER_PRODUCTS and all(item.kind == "add" for item in run[1:])


def _extends(g: Graph, run: list[Node], node: Node) -> bool:
    reads = node.inputs.count(last := run[-1].outputs[0])
    if len(g.readers[last]) != reads or not (reads == 1 or node.kind == "mul"):
        return False
    steps = (3 if item.kind == "batch_norm" else is_step(item) for item in (*run, node))
    commutes = node.kind not in ("prelu", "_add_codes") and node.attrs.get("axis", -1) == -1
    return (node.inputs[0] == last or commutes) and (3 * (len(run) + 1) <= MOST_STEPS or sum(steps) <= MOST_STEPS)


def fused(run: list[Op]) -> tuple[list[str], Program]:
    """The operands and the body of a `_fused` op. A value that is read twice is passed twice, under two names."""
    results = {op.outputs[0] for op in run}
    operands = [name for op in run for name in op.inputs if name not in results]
    names = [name if name and name not in operands[:i] else f"%again{i}" for i, name in enumerate(operands)]
    (result,) = run[-1].outputs
    return operands, Program(tuple(Input(name, _OPEN) for name in names), (), tuple(run), (Output(result, result),))


def as_fused(node: Node) -> tuple[list[str], dict[str, Any]]:
    """The operands and attributes of the node, or of a `_fused` op of it alone."""
    if node.kind == "_fused":
        return list(node.inputs), dict(node.attrs)
    operands, body = fused([node.finish()])
    return operands, {"body": body}


def as_layer(node: Node) -> Op:
    """The node as a `_fused` op, for the body of another."""
    operands, attrs = as_fused(node)
    return Op("_fused", tuple(operands), node.outputs, attrs, node.origin)


def fixed_convolution(g: Graph, node: Node) -> Op | Node | None:
    """The channels-first convolution with fixed weights that the node is, or starts with."""
    conv = links_of(node.attrs["body"])[0] if node.kind == "_fused" else node
    is_plain = conv.kind == "conv" and conv.attrs.get("layout", "nchw") == "nchw"
    return conv if is_plain and g.fixed.issuperset(node.inputs[1 : len(conv.inputs)]) else None


def widening(body: Program, place: int) -> Program:
    """The body of a `_fused` op, after a cast to float32 of the operand at `place`."""
    given = body.inputs[place]
    inputs = (*body.inputs[:place], Input(name := f"%narrow{place}", given.type), *body.inputs[place + 1 :])
    cast = Op("cast", (name,), (given.name,), {"dtype": "float32"}, body.ops[0].origin)
    return replace(body, inputs=inputs, ops=(cast, *body.ops))
