"""Branches, loops, calls, sequences and optionals."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from graphrt.convert.onnx.writer import flow
from graphrt.convert.onnx.writer.graph import Graph
from graphrt.convert.onnx.writer.table import writes
from graphrt.convert.onnx.writer.values import Value, either
from graphrt.errors import GraphrtError
from graphrt.ir import Program, TensorType


@writes("run_program")
def run_program(g: Graph, *args: Value, program: Program) -> list[Value]:
    return g.call(program, args)


@writes("if")
def if_(g: Graph, condition: Value, *args: Value, then: Program, otherwise: Program) -> list[Value]:
    return flow.branch(condition, lambda: g.call(then, args), lambda: g.call(otherwise, args))


@writes("loop")
def loop(
    g: Graph, count: Value | None = None, condition: Value | None = None, *args: Value, body: Program, carried: int
) -> list[Value]:
    if count is None and condition is None:
        raise GraphrtError("A loop without a count and without a condition never ends.")

    def step(number: Value, *state: Value) -> list[Value]:
        keep_going, *results = g.call(body, [number, g.constant(True), *state, *args[carried:]])
        return [keep_going if condition else g.constant(True), *results]

    return flow.loop(g, count, condition or g.constant(True), args[:carried], step)


@writes("scan")
def scan(g: Graph, *args: Value, body: Program, carried: int, scanned: int) -> list[Value]:
    """As a Loop, since onnxruntime's Scan takes neither an empty tensor nor a state that changes shape."""
    state, tensors, others = args[:carried], args[carried : carried + scanned], args[carried + scanned :]

    def step(number: Value, *current: Value) -> list[Value]:
        return g.call(body, [*current, *(x.take(number) for x in tensors), *others])

    return flow.repeat(tensors[0].dim(0), state, step)


@writes("sequence_map")
def sequence_map(g: Graph, *args: Value, body: Program, mapped: int) -> list[Value]:
    args = tuple(_typed(x) if x.type.sequence else x for x in args)

    def step(number: Value, *results: Value) -> list[Value]:
        items = [g.op("sequence_at", x, number) if i < mapped and x.type.sequence else x for i, x in enumerate(args)]
        return [g.op("sequence_insert", *pair) for pair in zip(results, g.call(body, items), strict=True)]

    return flow.repeat(g.op("sequence_length", args[0]), [g.op("sequence") for _ in body.outputs], step)


def _typed(items: Value) -> Value:
    return flow.conformed(items, items.type)


def _holding(items: Value, types: Sequence[TensorType]) -> Value:
    """`items`, known to hold tensors of these types only."""
    items.type = functools.reduce(either, (replace(type_, sequence=True) for type_ in types))
    return items


def _position(position: Value | None) -> Value | None:
    return position and position.scalar().cast("int64")


@writes("sequence")
def sequence(g: Graph, *items: Value) -> Value:
    return g.node("SequenceConstruct", *items) if items else g.value(TensorType(sequence=True))


@writes("sequence_length")
def sequence_length(g: Graph, items: Value) -> Value:
    return g.node("SequenceLength", items) if items.dtype else g.constant(0)


@writes("sequence_at")
def sequence_at(g: Graph, items: Value, position: Value) -> Value:
    return g.node("SequenceAt", _typed(items), _position(position))


@writes("sequence_insert")
def sequence_insert(g: Graph, items: Value, item: Value, position: Value | None = None) -> Value:
    if not items.dtype:
        return g.op("sequence", item)
    return _holding(g.node("SequenceInsert", items, item, _position(position)), [items.type, item.type])


@writes("sequence_erase")
def sequence_erase(g: Graph, items: Value, position: Value | None = None) -> Value:
    return g.node("SequenceErase", _typed(items), _position(position))


@writes("sequence_put")
def sequence_put(g: Graph, items: Value, item: Value, position: Value) -> Value:
    position = position.scalar().cast("int64")
    longer = g.op("sequence_insert", items, item, position)
    if not items.dtype:
        return longer
    replaces = position < g.op("sequence_length", items)
    return flow.branch(replaces, lambda: [g.op("sequence_erase", longer, position + 1)], lambda: [longer])[0]


@writes("sequence_slice")
def sequence_slice(g: Graph, items: Value, start: Value, end: Value, step: Value | None = None) -> Value:
    places = g.op("slice", g.count(g.op("sequence_length", items)), start, end, [0], step)

    def take(number: Value, chosen: Value) -> list[Value]:
        return [g.op("sequence_insert", chosen, g.op("sequence_at", items, places.take(number)))]

    return flow.repeat(places.dim(0), [g.op("sequence")], take)[0]


@writes("sequence_concat")
def sequence_concat(g: Graph, items: Value, *, axis: int, new_axis: bool) -> Value:
    return g.node("ConcatFromSequence", _typed(items), axis=axis, new_axis=int(new_axis))


@writes("split_to_sequence")
def split_to_sequence(g: Graph, x: Value, sizes: Value | None = None, *, axis: int, keepdims: bool) -> Value:
    return g.node("SplitToSequence", x, sizes, axis=axis, keepdims=int(keepdims or sizes is not None))


@writes("none")
def none(g: Graph) -> Value:
    return g.value(TensorType(optional=True))


@writes("has_value")
def has_value(g: Graph, optional: Value) -> Value:
    if optional.type.optional and optional.dtype:
        return g.node("OptionalHasElement", optional)
    return g.constant(not optional.type.optional)


@writes("unwrap")
def unwrap(g: Graph, optional: Value) -> Value:
    return g.node("OptionalGetElement", _typed(optional)) if optional.type.optional else optional
