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
from graphrt.ir.graph import Graph as ProgramGraph
from graphrt.passes.detectors import detector_in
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
    g = ProgramGraph(import_paddle(path)[0])
    heads = {id(head): head for head in find_heads(g).values() if isinstance(head, Head)}.values()
    for head in [detector.head] if (detector := detector_in(g)) else heads:
        weight = head.operands[0]
        shape = changed.get(weight.param or "", ())
        if weight.param is None or len(shape) != len(stored[weight.param]):
            continue
        added = (shape[weight.param_axis] - stored[weight.param][weight.param_axis]) // len(weight.runs)
        if not added or (classes := head.classes + added) < 1:
            continue
        for item in head.operands:
            if item.param is None or item.param not in params:
                raise GraphrtError(
                    f"{weight.param!r} has {classes} classes in place of {head.classes}, but there are no such weights "
                    f"for {item.node.inputs[item.position]!r}. Give all of the resized model's `params`."
                )
            old, axis = stored[item.param], item.param_axis
            resizing.shapes[item.param] = (*old[:axis], old[axis] + added * len(item.runs), *old[axis + 1 :])
        resizing.heads.append((head, classes))
        for size in head.sizes:
            if size.node.kind in ("split", "slice"):
                raise _refusal(size.node.origin)
            literals = g.literals(size.node.inputs[size.position])
            if size.node.kind == "reshape" and literals and literals[size.element] is not None:
                resizing.literals += _literals(graph, size.node.origin, size.element, size.after(added))
    return resizing


def _refusal(result: str) -> GraphrtError:
    return GraphrtError(
        f"The op that gives {result!r} states the number of classes in a way that cannot be rewritten. "
        "Save the model as ONNX, or as a .grt."
    )


def _literals(graph: Graph, result: str, index: int, classes: int) -> list[Literal]:
    """Where the file states element `index` of the shape of the node that gives `result`."""
    makers = {name: node for node in graph.block.nodes for name in node.results}

    def maker(name: str) -> Node:
        if name not in makers or graph.block.reads[name] != 1:
            raise _refusal(result)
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
        raise _refusal(result)

    if result not in makers:
        raise _refusal(result)
    node = makers[result]
    if node.type not in ("reshape", "reshape2"):  # The reshape is part of our form of another op.
        return []
    operands = node.inputs.get("ShapeTensor") or node.inputs.get("Shape") or node.inputs.get("1")
    found = [in_list(operands, index)] if operands else []
    if index < len(listed := node.attrs.get("shape", ())) and listed[index] != -1:
        found.append(Literal(result, "shape", index, classes))
    return found
