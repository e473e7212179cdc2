"""Lower a graph, with its subgraphs and the local functions that it calls, to a Program."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphrt.convert.onnx import survey
from graphrt.convert.onnx.emitter import Emitter, Model
from graphrt.convert.onnx.registry import Lowering
from graphrt.convert.onnx.tensors import read_tensor
from graphrt.convert.onnx.types import declared_type, input_type
from graphrt.convert.onnx.weights import Stored
from graphrt.errors import GraphrtError
from graphrt.ir import Input, Output, Program

Attribute = onnx.AttributeProto


@dataclass(frozen=True)
class Scope:
    """What the names in one graph, or in one call of a function, mean."""

    values: ChainMap[str, str]  # The source's name -> the program's. An omitted input of a function is "".
    opsets: Mapping[str, int]
    attributes: Mapping[str, Attribute]  # Of the function call.
    prefix: str = ""
    names: Mapping[str, str] | None = None  # Names that the program keeps free for this scope's values.


@dataclass
class SourceNode:
    """The `Node` that lowerings see."""

    b: Any
    op_type: str
    opset: int
    outputs: Sequence[str]
    nested: bool
    scope: Scope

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

    def subprograms(self, *graphs: onnx.GraphProto) -> tuple[list[Program], list[str]]:
        parts = []
        for graph in graphs:
            if not isinstance(graph, onnx.GraphProto):
                raise GraphrtError(f"An attribute that must be a graph is {graph!r:.100}.")
            b, scope = (
                Emitter(self.b.model, nested=True),
                replace(self.scope, values=self.scope.values.new_child(), names=None),
            )
            inputs = [_define(b.model, scope, item.name) for item in graph.input]
            _store_initializers(b.model, graph, scope)
            _lower_nodes(b, graph.node, scope)
            outputs = [_output(scope, item, str(index)) for index, item in enumerate(graph.output)]
            parts.append((b, inputs, outputs, b.close(inputs, [item.value for item in outputs])))
        captures = list(dict.fromkeys(name for *_, free in parts for name in free))
        return [b.subprogram([*inputs, *captures], outputs) for b, inputs, outputs, _ in parts], captures


def lower_model(proto: onnx.ModelProto, source_file: Path | None) -> tuple[Program, dict[str, Stored]]:
    """The program, and where the file stores each of its parameters."""
    survey.survey(proto)
    graph = proto.graph
    names = [item.name for item in (*graph.input, *graph.initializer)]
    names += [item.values.name for item in graph.sparse_initializer]
    names += [name for node in graph.node for name in node.output]
    model = Model(source_file, survey.functions_of(proto), set(names))
    b = Emitter(model)
    scope = Scope(ChainMap(), survey.opsets_of(proto), {}, names={name: name for name in names})
    _store_initializers(model, graph, scope)
    inputs = []
    for item in graph.input:
        if item.name in model.stored:
            model.stored[item.name].fed = item
        else:
            inputs.append(Input(_define(model, scope, item.name), input_type(item)))
    _lower_nodes(b, graph.node, scope)
    outputs = {item.name: _output(scope, item, item.name) for item in graph.output}
    return b.program(inputs, list(outputs.values()))


def _output(scope: Scope, item: onnx.ValueInfoProto, name: str) -> Output:
    return Output(name, _read(scope, item.name, "An output"), declared_type(item))


def _define(model: Model, scope: Scope, name: str) -> str:
    """Give the source's value a name in the program: its own, unless that is taken."""
    if not isinstance(name, str) or not name:
        raise GraphrtError(f"A value has the name {name!r}. A name is UTF-8 text that is not empty.")
    if name in scope.values.maps[0]:
        raise GraphrtError(f"The value {name!r} is defined twice.")
    scope.values[name] = (scope.names or {}).get(name) or model.claim(scope.prefix + name)
    return scope.values[name]


def _read(scope: Scope, name: str, reader: str) -> str:
    if name not in scope.values:
        raise GraphrtError(f"{reader} reads {name!r}, which no input, initializer or node defines.")
    return scope.values[name]


def _store_initializers(model: Model, graph: onnx.GraphProto, scope: Scope) -> None:
    dense, sparse = graph.initializer, graph.sparse_initializer
    for name, tensor in [(item.name, item) for item in dense] + [(item.values.name, item) for item in sparse]:
        if name not in scope.values.maps[0] or scope.values[name] in model.stored:  # A subgraph's input wins.
            _store(model, scope, name, tensor)


def _store(model: Model, scope: Scope, name: str, holder: Any) -> None:
    """Define `name` as a stored tensor. Every call of a function shares the tensors in its body."""
    if id(holder) in model.holders and name not in scope.values.maps[0]:
        scope.values[name] = model.holders[id(holder)].name
        return
    attribute = holder if isinstance(holder, Attribute) else None
    tensor = holder if attribute is None else _constant_tensor(attribute)
    model.add(holder, Stored(_define(model, scope, name), tensor, model.source_file, attribute))


def _constant_tensor(attribute: Attribute) -> onnx.TensorProto | onnx.SparseTensorProto:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type in (Attribute.TENSOR, Attribute.SPARSE_TENSOR):
        return value
    if attribute.type in (Attribute.FLOAT, Attribute.FLOATS):
        return onnx.numpy_helper.from_array(np.array(value, np.float32))
    if attribute.type in (Attribute.INT, Attribute.INTS):
        return onnx.numpy_helper.from_array(np.array(value, np.int64))
    raise GraphrtError(f"The attribute {attribute.name!r} is not supported: a constant holds numbers, not STRING.")


def _lower_nodes(b: Emitter, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
    for node in survey.in_order(nodes):
        try:
            _lower_node(b, node, scope)
        except (GraphrtError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise GraphrtError(f"{survey.op_type_of(node)} node {survey.label_of(node)!r}: {error}") from error


def _lower_node(b: Emitter, node: onnx.NodeProto, scope: Scope) -> None:
    op_type, opset = survey.op_type_of(node), survey.opset_of(node, scope.opsets)
    attributes = _attributes(node.attribute, scope)
    if op_type == "Constant":
        if len(attributes) != 1 or len(node.output) != 1 or not set(attributes) <= _CONSTANT_ATTRIBUTES:
            raise GraphrtError(f"It must have one output and one value, but has the attributes {list(attributes)}.")
        return _store(b.model, scope, node.output[0], *attributes.values())
    inputs = [(_read(scope, name, "It") or None) if name else None for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    handler = survey.handler_of(node, opset, b.model.functions)
    origin = scope.prefix + survey.label_of(node)
    if isinstance(handler, onnx.FunctionProto):
        return _call(b, node, handler, inputs, attributes, scope)
    attrs = {name: _decoded(item, b.model.source_file) for name, item in attributes.items()}
    with b.node(origin):
        if isinstance(handler, Lowering):
            results = handler(SourceNode(b, op_type, opset, list(node.output), b.nested, scope), inputs, attrs)
        else:
            results = handler(b, *inputs, **attrs)
        _name_results(b, node, results if isinstance(results, tuple | list) else [results], scope)


_CONSTANT_ATTRIBUTES = {"value", "sparse_value"} | {
    f"value_{kind}{plural}" for kind in ("float", "int", "string") for plural in ("", "s")
}


def _name_results(b: Emitter, node: onnx.NodeProto, results: Sequence[str | None], scope: Scope) -> None:
    for index, name in enumerate(node.output):
        if name:
            result = results[index] if index < len(results) else None
            if not isinstance(result, str) or not result:
                raise GraphrtError(f"Its output {index} ({name!r}) is not supported.")
            b.name(result, _define(b.model, scope, name))


def _call(
    b: Emitter,
    node: onnx.NodeProto,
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
    origin = outer.prefix + survey.label_of(node)
    opsets = {**outer.opsets, **survey.opsets_of(function)}
    scope = Scope(ChainMap(values), opsets, {**defaults, **attributes}, f"{origin[-200:]}/")
    _lower_nodes(b, function.node, scope)
    with b.node(origin):
        _name_results(b, node, [scope.values.get(name) for name in function.output], outer)


def _attributes(items: Iterable[Attribute], scope: Scope) -> dict[str, Attribute]:
    """A node's attributes. One that refers to an attribute which the function's caller left out is left out too."""
    found = {item.name: scope.attributes.get(item.ref_attr_name) if item.ref_attr_name else item for item in items}
    return {name: item for name, item in found.items() if item is not None}


def _decoded(attribute: Attribute, source_file: Path | None) -> Any:
    def decode(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return read_tensor(value, source_file)
        return value.decode() if isinstance(value, bytes) else value

    if attribute.type == Attribute.UNDEFINED:
        raise GraphrtError(f"The attribute {attribute.name!r} has no type.")
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(decode, value)) if isinstance(value, list) else decode(value)
