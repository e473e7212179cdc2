"""Branches, loops, sequences and optionals."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from graphrt.convert.onnx.messages import GraphProto
from graphrt.convert.onnx.registry import Node, lowers
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Input, Op, Program, Tensor, TensorType
from graphrt.kernels.base import Ints

Directions = tuple[Literal[0, 1], ...]


def _check_body(graph: GraphProto, inputs: int, outputs: int) -> None:
    if len(graph.input) != inputs or len(graph.output) < outputs:
        raise GraphrtError(
            f"Its subgraph has {len(graph.input)} inputs and {len(graph.output)} outputs, "
            f"but needs {inputs} and at least {outputs}."
        )


@lowers("If")
def if_(node: Node, condition: str, *, then_branch: GraphProto, else_branch: GraphProto) -> tuple[str, ...]:
    for branch in (then_branch, else_branch):
        _check_body(branch, 0, len(node.outputs))
    (then, otherwise), captures = node.subprograms(then_branch, else_branch)
    return node.b.ops("if", condition, *captures, then=then, otherwise=otherwise, outputs=len(node.outputs))


@lowers("Loop")
def loop(
    node: Node, count: str | None = None, condition: str | None = None, *state: str, body: GraphProto
) -> tuple[str, ...]:
    """As in onnxruntime, the body can end the loop even if the node has no condition. Exporters rely on it."""
    _check_body(body, 2 + len(state), 1 + max(len(state), len(node.outputs)))
    (program,), captures = node.subprograms(body)
    for index in (0, 1):
        if len(body.input[index].type.tensor_type.shape.dim) == 1:
            program = _with_vector_input(program, index)
    operands = (count, condition or True, *state, *captures)
    return node.b.ops("loop", *operands, body=program, carried=len(state), outputs=len(node.outputs))


def _with_vector_input(body: Program, index: int) -> Program:
    """A body that declares its step or condition as shape [1], made to take a scalar."""
    name = body.inputs[index].name
    scalar, dims = f"{name}\0scalar", f"{name}\0dims"
    ops = Op("constant", (), (dims,), {"value": Tensor.of([1])}), Op("reshape", (scalar, dims), (name,))
    inputs = (*body.inputs[:index], Input(scalar, TensorType()), *body.inputs[index + 1 :])
    return replace(body, inputs=inputs, ops=ops + body.ops)


def _padded(values: Ints, count: int, name: str) -> Ints:
    if values and len(values) != count:
        raise GraphrtError(f"{name} has {len(values)} entries, but needs {count}.")
    return values or (0,) * count


def _scan(
    b: Builder, args: Sequence[str], body: Program, carried: int, axes: Ints, directions: Ints
) -> tuple[str, ...]:
    """Scan the tensors that follow the state in `args`, each along its axis and in its direction."""
    rows = []
    for x, axis, backward in zip(args[carried:], axes, directions, strict=False):
        x = b.op("move_axis", x, source=axis, destination=0) if axis else x
        rows.append(b.op("flip", x, axes=[0]) if backward else x)
    operands = (*args[:carried], *rows, *args[carried + len(rows) :])
    return b.ops("scan", *operands, body=body, carried=carried, scanned=len(rows), outputs=len(body.outputs))


def _scan_body(node: Node, args: Sequence[str], body: GraphProto, scanned: int) -> tuple[Program, list[str]]:
    if not 0 < scanned <= len(args):
        raise GraphrtError(f"num_scan_inputs is {scanned}, but it has {len(args)} inputs.")
    _check_body(body, len(args), len(args) - scanned)
    (program,), captures = node.subprograms(body)
    return program, captures


@lowers("Scan")
def scan_8(
    node: Node,
    lengths: str | None = None,
    *args: str,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Directions = (),
) -> tuple[str, ...]:
    """In opset 8 every tensor has a batch axis in front, so this is a scan inside a scan over that."""
    if lengths:
        raise GraphrtError("The input sequence_lens is not supported. Export the model with opset 9 or newer.")
    program, captures = _scan_body(node, args, body, num_scan_inputs)
    item = Builder()
    item.origin = node.b.origin
    inputs = [item.input(f"input {index}") for index in range(len(args) + len(captures))]
    backward = _padded(directions, num_scan_inputs, "directions")
    for value in _scan(item, inputs, program, len(args) - num_scan_inputs, (0,) * num_scan_inputs, backward):
        item.output(value, value)
    return _scan(node.b, [*args, *captures], item.build(), 0, (0,) * len(args), (0,) * len(args))


@lowers("Scan", since=9)
def scan(
    node: Node,
    *args: str,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Directions = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Directions = (),
) -> list[str]:
    b, carried = node.b, len(args) - num_scan_inputs
    program, captures = _scan_body(node, args, body, num_scan_inputs)
    axes = _padded(scan_input_axes, num_scan_inputs, "scan_input_axes")
    directions = _padded(scan_input_directions, num_scan_inputs, "scan_input_directions")
    results = list(_scan(b, [*args, *captures], program, carried, axes, directions))
    axes = _padded(scan_output_axes, len(results) - carried, "scan_output_axes")
    directions = _padded(scan_output_directions, len(results) - carried, "scan_output_directions")
    for index, (axis, backward) in enumerate(zip(axes, directions, strict=True), carried):
        y = b.op("flip", results[index], axes=[0]) if backward else results[index]
        results[index] = b.op("move_axis", y, source=0, destination=axis) if axis else y
    return results


@lowers("SequenceMap")
def sequence_map(node: Node, first: str, *others: str, body: GraphProto) -> tuple[str, ...]:
    _check_body(body, 1 + len(others), len(node.outputs))
    (program,), captures = node.subprograms(body)
    operands = (first, *others, *captures)
    return node.b.ops("sequence_map", *operands, body=program, mapped=1 + len(others), outputs=len(node.outputs))


@lowers("SequenceConstruct")
def sequence_construct(node: Node, *items: str) -> str:
    return node.b.op("sequence", *items)


@lowers("SequenceEmpty")
def sequence_empty(node: Node, *, dtype: int = 1) -> str:
    return node.b.op("sequence")


@lowers("SequenceLength")
def sequence_length(node: Node, items: str) -> str:
    return node.b.op("sequence_length", items)


@lowers("SequenceAt")
def sequence_at(node: Node, items: str, position: str) -> str:
    return node.b.op("sequence_at", items, position)


@lowers("SequenceInsert")
def sequence_insert(node: Node, items: str, item: str, position: str | None = None) -> str:
    return node.b.op("sequence_insert", items, item, position)


@lowers("SequenceErase")
def sequence_erase(node: Node, items: str, position: str | None = None) -> str:
    return node.b.op("sequence_erase", items, position)


@lowers("ConcatFromSequence")
def concat_from_sequence(node: Node, items: str, *, axis: int, new_axis: int = 0) -> str:
    return node.b.op("sequence_concat", items, axis=axis, new_axis=bool(new_axis))


@lowers("SplitToSequence")
def split_to_sequence(node: Node, x: str, sizes: str | None = None, *, axis: int = 0, keepdims: int = 1) -> str:
    return node.b.op("split_to_sequence", x, sizes, axis=axis, keepdims=bool(keepdims))


@lowers("Optional")
def optional(node: Node, x: str | None = None, *, type: Any = None) -> str:
    return x or node.b.op("none")


@lowers("OptionalHasElement")
def optional_has_element(node: Node, x: str | None = None) -> str:
    return node.b.op("has_value", x) if x else node.b.constant(False)


@lowers("OptionalGetElement")
def optional_get_element(node: Node, x: str) -> str:
    return node.b.op("unwrap", x)
