"""Work out how a Paddle program must change for weights whose head has another number of classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphrt.convert.paddle.graph import Graph, Node
from graphrt.convert.paddle.importer import import_paddle
from graphrt.errors import GraphrtError
from graphrt.formats.reading import PathLike
from graphrt.ir import TensorType
from graphrt.passes.flow import Flow
from graphrt.passes.heads import Head, find_heads, retyped

Shape = tuple[int, ...]


class Literal(NamedTuple):
    """A number in an attribute of the node that gives `result`. `place` is its index in a list."""

    result: str
    attribute: str
    place: int | None
    value: int


@dataclass
class Resizing:
    heads: list[tuple[Head, int]] = field(default_factory=list)  # Each with its new number of classes.
    shapes: dict[str, Shape] = field(default_factory=dict)  # Of the weights that change.
    literals: list[Literal] = field(default_factory=list)

    def dims(self, name: str, declared: list[int]) -> list[int]:
        """The dims to declare for a variable, where -1 is any size."""
        type_ = TensorType(tuple(None if n < 0 else n for n in declared))
        for head, classes in self.heads:
            type_ = retyped(type_, name, head, classes)
        return [n if isinstance(n, int) else -1 for n in type_.shape or ()]


def resizing_for(params: Mapping[str, Any], path: PathLike, graph: Graph, stored: Mapping[str, Shape]) -> Resizing:
    """The heads that `params` resizes. Any other change of shape is left for the caller to refuse."""
    resizing = Resizing()
    changed = {name: np.shape(value) for name, value in params.items() if name in stored and hasattr(value, "shape")}
    changed = {name: shape for name, shape in changed.items() if shape != stored[name]}
    untied = [name for name in map(str, params) if name.endswith(".head") and name.removesuffix(".head") in stored]
    if untied and untied[0] not in stored:
        raise GraphrtError(
            f"The head shared {untied[0].removesuffix('.head')!r} with another layer, or computed its weights from it, "
            "and the source has no place for weights of its own. Save the model as ONNX, or as a .grt."
        )
    if not changed:
        return resizing
    flow = Flow(import_paddle(path)[0])
    for head in {id(head): head for head in find_heads(flow).values() if isinstance(head, Head)}.values():
        weight = head.operands[0]
        shape = changed.get(weight.param or "", ())
        if weight.param is None or len(shape) != len(stored[weight.param]):
            continue
        classes = shape[weight.param_axis]
        if classes in (0, head.classes):
            continue
        for item in head.operands:
            if item.param is None or item.param not in params:
                raise GraphrtError(
                    f"{weight.param!r} has {classes} classes in place of {head.classes}, but there are no such weights "
                    f"for {item.op.inputs[item.position]!r}. Give all of the resized model's `params`."
                )
            old = stored[item.param]
            resizing.shapes[item.param] = (*old[: item.param_axis], classes, *old[item.param_axis + 1 :])
        resizing.heads.append((head, classes))
        for op, position, index in head.sizes:
            literals = flow.literals(op.inputs[position])
            if op.kind == "reshape" and literals and literals[index] is not None:
                resizing.literals += _literals(graph, op.origin, index, classes)
    return resizing


def _literals(graph: Graph, result: str, index: int, classes: int) -> list[Literal]:
    """Where the file states element `index` of the shape of the node that gives `result`."""
    makers = {name: node for node in graph.block.nodes for name in node.results}

    def maker(name: str) -> Node:
        if name not in makers or graph.block.reads[name] != 1:
            raise refusal
        return makers[name]

    def in_list(names: tuple[str, ...], place: int) -> Literal:
        """`names` are one vector, or a number each."""
        if len(names) > 1:
            return in_list(names[place : place + 1], 0)
        node = maker(*names)
        if node.type == "full_int_array":
            return Literal(names[0], "value", place, classes)
        if node.type in ("full", "fill_constant") and not node.operands:
            return Literal(names[0], "value", None, classes)
        if node.type in ("builtin.combine", "stack", "cast", "assign", "reshape", "reshape2"):
            return in_list(node.inputs["X" if graph.format == "legacy" else "0"], place)
        raise refusal

    refusal = GraphrtError(
        f"The op that gives {result!r} states the number of classes in a way that cannot be rewritten. "
        "Save the model as ONNX, or as a .grt."
    )
    if result not in makers:
        raise refusal
    node = makers[result]
    if node.type not in ("reshape", "reshape2"):  # The reshape is part of our form of another op.
        return []
    operands = node.inputs.get("ShapeTensor") or node.inputs.get("Shape") or node.inputs.get("1")
    found = [in_list(operands, index)] if operands else []
    if index < len(listed := node.attrs.get("shape", ())) and listed[index] != -1:
        found.append(Literal(result, "shape", index, classes))
    return found
