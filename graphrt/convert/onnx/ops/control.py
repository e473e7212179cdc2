"""Branches, loops and calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from graphrt.convert.onnx.messages import GraphProto
from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Input, Op, Program, Tensor, TensorType
from graphrt.kernels.base import Ints

Directions = tuple[Literal[0, 1], ...]


def check_body(graph: GraphProto, inputs: int, outputs: int) -> None:
    if len(graph.input) != inputs or len(graph.output) < outputs:
        raise GraphrtError(
            f"Its subgraph has {len(graph.input)} inputs and {len(graph.output)} outputs, "
            f"but needs {inputs} and at least {outputs}."
        )


@lowers("If")
def read_if(node: Node, condition: str, *, then_branch: GraphProto, else_branch: GraphProto) -> tuple[str, ...]:
    for branch in (then_branch, else_branch):
        check_body(branch, 0, len(node.outputs))
    (then, otherwise), captures = node.subprograms(then_branch, else_branch)
    return node.b.ops("if", condition, *captures, then=then, otherwise=otherwise, outputs=len(node.outputs))


@writes("if")
def write_if(g: Writer, condition: Value, *args: Value, then: Program, otherwise: Program) -> list[Value]:
    return g.branch(condition, lambda: g.call(then, args), lambda: g.call(otherwise, args))


@lowers("Loop")
def read_loop(
    node: Node, count: str | None = None, condition: str | None = None, *state: str, body: GraphProto
) -> tuple[str, ...]:
    """As in onnxruntime, the body can end the loop even if the node has no condition. Exporters rely on it."""
    check_body(body, 2 + len(state), 1 + max(len(state), len(node.outputs)))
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


@writes("loop")
def write_loop(
    g: Writer, count: Value | None = None, condition: Value | None = None, *args: Value, body: Program, carried: int
) -> list[Value]:
    if count is None and condition is None:
        raise GraphrtError("A loop without a count and without a condition never ends.")

    def step(number: Value, *state: Value) -> list[Value]:
        keep_going, *results = g.call(body, [number, g.constant(True), *state, *args[carried:]])
        return [keep_going if condition else g.constant(True), *results]

    return g.loop(count, condition or g.constant(True), args[:carried], step)


@lowers("Scan")
def read_scan_8(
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
    check_body(body, len(args), len(args) - scanned)
    (program,), captures = node.subprograms(body)
    return program, captures


@lowers("Scan", since=9)
def read_scan(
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


@writes("scan")
def write_scan(g: Writer, *args: Value, body: Program, carried: int, scanned: int) -> list[Value]:
    """As a Loop, since onnxruntime's Scan takes neither an empty tensor nor a state that changes shape."""
    state, tensors, others = args[:carried], args[carried : carried + scanned], args[carried + scanned :]

    def step(number: Value, *current: Value) -> list[Value]:
        return g.call(body, [*current, *(x.take(number) for x in tensors), *others])

    return g.repeat(tensors[0].dim(0), state, step)


@writes("run_program")
def write_run_program(g: Writer, *args: Value, program: Program) -> list[Value]:
    return g.call(program, args)
