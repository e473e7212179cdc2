"""For the direct executor: let the values between layers that round be stored as bfloat16."""

import functools

from graphrt.cpu.emitted.epilogue import has_bfloat16_unit, links_of
from graphrt.ir import Op
from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import picked
from graphrt.kernels.table import ANY, NATIVE, candidates
from graphrt.passes.epilogues import widening


def narrow_activations(g: Graph) -> None:
    """A layer's result may be if only such layers read it, as their input or their residual.

    Ops that pick its elements, as a slice or a max pool does, may stand between, since rounding commutes with them.
    """
    if not has_bfloat16_unit():
        return
    wanted: dict[str, set[str]] = {}  # For the values that all readers take: the kinds of product that those are.
    for node in reversed(g.nodes):
        for name in node.outputs:
            kinds = [_kinds_taken(g, reader, name, wanted) for reader in g.readers[name]]
            if None not in kinds:
                wanted[name] = {kind for found in kinds for kind in found or ()}
    narrowed: set[str] = set()

    def visit(g: Graph, node: Node) -> tuple[str, ...] | None:
        places = [place for place, name in enumerate(node.inputs) if name in narrowed]
        if node.kind != "_fused":
            narrowed.update(node.outputs if places else ())
            return None
        last, result = _layers(node.finish())[-1], node.outputs[0]
        kind = "conv" if (is_norm := _product_of(last).kind == "group_norm") else _product_of(last).kind
        if narrows := (is_norm or _rounds(last)) and result in wanted and wanted[result] <= {kind}:
            narrowed.add(result)
        body = functools.reduce(widening, places, node.attrs["body"])
        return g.again(node, body=body, narrows=narrows) if places or narrows or _rounds(last) else None

    g.apply(visit)


def _kinds_taken(g: Graph, reader: Node, name: str, wanted: dict[str, set[str]]) -> set[str] | None:
    """The kinds of product that would multiply the value as bfloat16, or None if the reader needs float32."""
    if reader is g.end or reader.inputs.count(name) > 1:
        return None
    if reader.kind != "_fused":
        is_passed_on = (
            _picks_any_dtype(reader) and reader.inputs[0] == name and all(map(wanted.__contains__, reader.outputs))
        )
        return {kind for result in reader.outputs for kind in wanted[result]} if is_passed_on else None
    body, layers = reader.attrs["body"], _layers(reader.finish())
    first, inner_name = links_of(body)[0], body.inputs[reader.inputs.index(name)].name
    if inner_name in (first.inputs if first.kind == "concat" else first.inputs[:1]):
        return {_product_of(layers[0]).kind} if _rounds(layers[0]) and _has_pairs(g, layers[0]) else None
    last = layers[-1]
    if last.attrs["body"] is not body:
        if inner_name not in last.inputs:
            return None
        inner_name = last.attrs["body"].inputs[last.inputs.index(inner_name)].name
    is_added = all(op.kind == "add" for op in last.attrs["body"].ops if inner_name in op.inputs)
    return set() if _rounds(last) and is_added else None


def _picks_any_dtype(node: Node) -> bool:
    """A reshape would hide which axis is innermost."""
    return picked(node) == [0] and not node.signature.reshapes and bool(candidates(node.kind, [NATIVE], ANY, ANY))


def _layers(fused: Op) -> list[Op]:
    return [op for op in fused.attrs["body"].ops if op.kind == "_fused"] or [fused]


def _rounds(layer: Op) -> bool:
    return bool(layer.attrs.get("rounds"))


def _product_of(layer: Op) -> Op:
    return links_of(layer.attrs["body"])[0]


def _has_pairs(g: Graph, layer: Op) -> bool:
    """Whether the layer's input has an even length along its innermost axis, in each group unless it is depthwise."""
    product, (first, second, *_) = _product_of(layer), g.facts[layer.inputs[1]].shape or (None, None)
    is_second = second != 1 if product.kind == "conv" else product.attrs.get("transpose_b")
    return type(length := second if is_second else first) is int and length % 2 == 0
