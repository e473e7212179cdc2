"""Lower a graph, with its subgraphs and the local functions that it calls, to a Program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphrt.convert.onnx import survey
from graphrt.convert.onnx.emitter import Conversion, Emitter
from graphrt.convert.onnx.messages import ATTRIBUTE_FIELDS, CLASSES, ELEMENT_TYPES, is_message
from graphrt.convert.onnx.metadata import strings_of
from graphrt.convert.onnx.nodes import Nodes, PlainNode
from graphrt.convert.onnx.registry import Lowering
from graphrt.convert.onnx.tensors import read_tensor
from graphrt.convert.onnx.types import declared_type, input_type
from graphrt.convert.onnx.weights import Stored
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.shelf import Shelf
from graphrt.ir import Input, Output, Program

if TYPE_CHECKING:
    import onnx
    from onnx import AttributeProto as Attribute


class Scope(NamedTuple):
    """What the names in one graph, or in one call of a function, mean."""

    values: dict[str, str]  # The source's name -> the program's. An omitted input of a function is "".
    opsets: Mapping[str, int]
    attributes: Mapping[str, Attribute]  # Of the function call.
    prefix: str = ""
    names: Mapping[str, str] | None = None  # Names that the program keeps free for this scope's values.
    outer: Scope | None = None  # That of the graph around a subgraph.


@dataclass(eq=False, repr=False)
class SourceNode:
    """The `Node` that lowerings see."""

    b: Any
    op_type: str
    opset: int
    outputs: Sequence[str]
    nested: bool
    scope: Scope
    attributes: Mapping[str, Attribute]

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])

    def known(self, value: str | None) -> np.ndarray | None:
        if (tensor := self.b.model.stored.get(value)) is None:
            return None
        tensor.structural, tensor.fed = True, None
        return tensor.array

    def untrainable(self, *values: str | None) -> None:
        for value in values:
            if (tensor := self.b.model.views.get(value)) is not None:
                tensor.untrainable = True

    def fitted(self, attribute: str) -> str:
        model, holder = self.b.model, self.attributes[attribute]
        if id(holder) not in model.holders:
            name = model.claim(f"{self.b.origin}.{attribute}")
            model.add(
                holder, Stored(name, _constant_tensor(holder), model.source_file, model.shelf, holder, fitted=True)
            )
        return model.holders[id(holder)].name

    def subprograms(self, *graphs: onnx.GraphProto) -> tuple[list[Program], list[str]]:
        parts = []
        for graph in graphs:
            if not is_message(graph, "GraphProto"):
                raise GraphrtError(f"An attribute that must be a graph is {graph!r:.100}.")
            b, scope = (
                Emitter(self.b.model, nested=True),
                self.scope._replace(values={}, names=None, outer=self.scope),
            )
            inputs = [_define(b.model, scope, item.name) for item in graph.input]
            _store_initializers(b.model, graph, scope)
            _lower_nodes(b, graph, scope)
            outputs = [_output(scope, item, str(index)) for index, item in enumerate(graph.output)]
            parts.append((b, inputs, outputs, b.close(inputs, [item.value for item in outputs])))
        captures = list(dict.fromkeys(name for *_, free in parts for name in free))
        return [b.subprogram([*inputs, *captures], outputs) for b, inputs, outputs, _ in parts], captures


def lower_model(proto: onnx.ModelProto, source_file: Path | None) -> tuple[Program, dict[str, Stored]]:
    """The program, and where the file stores each of its parameters."""
    graph, functions, nodes = proto.graph, survey.functions_of(proto), Nodes()
    survey.survey(proto, functions, nodes)
    names = [item.name for item in (*graph.input, *graph.initializer)]
    names += [item.values.name for item in graph.sparse_initializer]
    names += [name for node in nodes.of(graph) for name in node.outputs]
    model = Conversion(source_file, functions, nodes, set(names), Shelf(is_open=source_file is not None))
    b = Emitter(model)
    scope = Scope({}, survey.opsets_of(proto), {}, names={name: name for name in names})
    _store_initializers(model, graph, scope)
    inputs = []
    for item in graph.input:
        if item.name in model.stored:
            model.stored[item.name].fed = item
        else:
            inputs.append(Input(_define(model, scope, item.name), input_type(item)))
    _lower_nodes(b, graph, scope)
    outputs = {item.name: _output(scope, item, item.name) for item in graph.output}
    return b.program(inputs, list(outputs.values()), strings_of(proto))


def _output(scope: Scope, item: onnx.ValueInfoProto, name: str) -> Output:
    return Output(name, _read(scope, item.name, "An output"), declared_type(item))


def _define(model: Conversion, scope: Scope, name: str) -> str:
    """Give the source's value a name in the program: its own, unless that is taken."""
    if not isinstance(name, str) or not name:
        raise GraphrtError(f"A value has the name {name!r}. A name is UTF-8 text that is not empty.")
    if name in scope.values:
        raise GraphrtError(f"The value {name!r} is defined twice.")
    scope.values[name] = (scope.names or {}).get(name) or model.claim(scope.prefix + name)
    return scope.values[name]


def _read(scope: Scope, name: str, reader: str) -> str:
    while name not in scope.values:
        if scope.outer is None:
            raise GraphrtError(f"{reader} reads {name!r}, which no input, initializer or node defines.")
        scope = scope.outer
    return scope.values[name]


def _store_initializers(model: Conversion, graph: onnx.GraphProto, scope: Scope) -> None:
    dense, sparse = graph.initializer, graph.sparse_initializer
    for name, tensor in [(item.name, item) for item in dense] + [(item.values.name, item) for item in sparse]:
        if name not in scope.values or scope.values[name] in model.stored:  # A subgraph's input wins.
            _store(model, scope, name, tensor)


def _store(model: Conversion, scope: Scope, name: str, holder: Any) -> None:
    """Define `name` as a stored tensor. Every call of a function shares the tensors in its body."""
    if id(holder) in model.holders and name not in scope.values:
        scope.values[name] = model.holders[id(holder)].name
        return
    attribute = holder if is_message(holder, "AttributeProto") else None
    tensor = holder if attribute is None else _constant_tensor(attribute)
    model.add(holder, Stored(_define(model, scope, name), tensor, model.source_file, model.shelf, attribute))


def _constant_tensor(attribute: Attribute) -> onnx.TensorProto | onnx.SparseTensorProto:
    field = ATTRIBUTE_FIELDS.get(attribute.type)
    if field in ("t", "sparse_tensor"):
        return getattr(attribute, field)
    if field in ("s", "strings"):
        items, dims = ([attribute.s], []) if field == "s" else (attribute.strings, [len(attribute.strings)])
        return CLASSES["TensorProto"].of(dims=dims, data_type=ELEMENT_TYPES.index("STRING"), string_data=items)
    if field not in ("f", "floats", "i", "ints"):
        raise GraphrtError(f"The attribute {attribute.name!r} is not supported: a constant holds numbers or strings.")
    name, dtype = ("FLOAT", "<f4") if field[0] == "f" else ("INT64", "<i8")
    array = np.array(getattr(attribute, field), dtype)
    return CLASSES["TensorProto"].of(dims=array.shape, data_type=ELEMENT_TYPES.index(name), raw_data=array.tobytes())


def _lower_nodes(b: Emitter, owner: onnx.GraphProto | onnx.FunctionProto, scope: Scope) -> None:
    for node in b.model.nodes.in_order(owner):
        try:
            _lower_node(b, node, scope)
        except (GraphrtError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise GraphrtError(f"{node.op_type} node {node.label!r}: {error}") from error


def _lower_node(b: Emitter, node: PlainNode, scope: Scope) -> None:
    op_type, attributes = node.op_type, _attributes(node.attributes, scope)
    if op_type == "Constant":
        if len(attributes) != 1 or len(node.outputs) != 1 or _CONSTANT_ATTRIBUTES.isdisjoint(attributes):
            raise GraphrtError(f"It must have one output and one value, but has the attributes {list(attributes)}.")
        return _store(b.model, scope, node.outputs[0], *attributes.values())
    inputs = [(_read(scope, name, "It") or None) if name else None for name in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    opset = survey.opset_of(node, scope.opsets)
    handler = survey.handler_of(node, opset, b.model.functions)
    origin = scope.prefix + node.label
    if is_message(handler, "FunctionProto"):
        return _call(b, node, handler, inputs, attributes, scope)
    attrs = {name: _decoded(item, b.model.source_file) for name, item in attributes.items()}
    b.begin(origin)
    if isinstance(handler, Lowering):
        results = handler(SourceNode(b, op_type, opset, node.outputs, b.nested, scope, attributes), inputs, attrs)
    else:
        results = handler(b, *inputs, **{name: _for_users(value) for name, value in attrs.items()})
    _name_results(b, node, results if isinstance(results, (tuple, list)) else [results], scope)


_CONSTANT_ATTRIBUTES = {"value", "sparse_value"} | {
    f"value_{kind}{plural}" for kind in ("float", "int", "string") for plural in ("", "s")
}


def _name_results(b: Emitter, node: PlainNode, results: Sequence[str | None], scope: Scope) -> None:
    for index, name in enumerate(node.outputs):
        if name:
            result = results[index] if index < len(results) else None
            if not isinstance(result, str) or not result:
                raise GraphrtError(f"Its output {index} ({name!r}) is not supported.")
            b.name(result, _define(b.model, scope, name))
    b.end()


def _call(
    b: Emitter,
    node: PlainNode,
    function: onnx.FunctionProto,
    inputs: Sequence[str | None],
    attributes: Mapping[str, Attribute],
    outer: Scope,
) -> None:
    """Lower the function's body in place of the node."""
    defaults = {item.name: item for item in function.attribute_proto}
    if unknown := attributes.keys() - defaults.keys() - set(function.attribute):
        raise GraphrtError(f"The function has no attribute {min(unknown)!r}.")
    if len(inputs) > len(function.input):
        raise GraphrtError(f"It has {len(inputs)} inputs, but the function takes {len(function.input)}.")
    values = dict.fromkeys(function.input, "") | {k: v or "" for k, v in zip(function.input, inputs, strict=False)}
    origin = outer.prefix + node.label
    opsets = {**outer.opsets, **survey.opsets_of(function)}
    scope = Scope(values, opsets, {**defaults, **attributes}, f"{origin[-200:]}/")
    _lower_nodes(b, function, scope)
    b.begin(origin)
    _name_results(b, node, [scope.values.get(name) for name in function.output], outer)


def _attributes(items: Iterable[Attribute], scope: Scope) -> dict[str, Attribute]:
    """A node's attributes. One that refers to an attribute which the function's caller left out is left out too."""
    found = {}
    for item in items:
        if (value := scope.attributes.get(item.ref_attr_name) if item.ref_attr_name else item) is not None:
            found[item.name] = value
    return found


def _decoded(attribute: Attribute, source_file: Path | None) -> Any:
    if (field := ATTRIBUTE_FIELDS.get(attribute.type)) is None:
        raise GraphrtError(f"The attribute {attribute.name!r} has no type.")
    value = getattr(attribute, field)
    if field in ("s", "strings"):
        return value.decode() if field == "s" else tuple(map(bytes.decode, value[:]))
    if field in ("t", "sparse_tensor"):
        return read_tensor(value, source_file)
    if field in ("tensors", "sparse_tensors"):
        return tuple(read_tensor(item, source_file) for item in value)
    return tuple(value[:]) if field in ("ints", "floats", "graphs", "type_protos") else value


def _for_users(value: Any) -> Any:
    """An attribute with its graphs and types as messages of the `onnx` package."""
    if isinstance(value, tuple):
        return tuple(map(_for_users, value))
    if is_message(value, "GraphProto") or is_message(value, "TypeProto"):
        return getattr(require("onnx", extra="convert"), type(value).__name__).FromString(value.SerializeToString())
    return value
