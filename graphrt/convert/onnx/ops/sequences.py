"""Sequences and optionals."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphrt.convert.onnx.messages import GraphProto
from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.ops.control import check_body
from graphrt.ir import Program, TensorType


@lowers("SequenceMap")
def read_sequence_map(node: Node, first: str, *others: str, body: GraphProto) -> tuple[str, ...]:
    check_body(body, 1 + len(others), len(node.outputs))
    (program,), captures = node.subprograms(body)
    operands = (first, *others, *captures)
    return node.b.ops("sequence_map", *operands, body=program, mapped=1 + len(others), outputs=len(node.outputs))


@writes("sequence_map")
def write_sequence_map(g: Writer, *args: Value, body: Program, mapped: int) -> list[Value]:
    args = tuple(_typed(x) if x.type.sequence else x for x in args)

    def step(number: Value, *results: Value) -> list[Value]:
        items = [g.op("sequence_at", x, number) if i < mapped and x.type.sequence else x for i, x in enumerate(args)]
        return [g.op("sequence_insert", *pair) for pair in zip(results, g.call(body, items), strict=True)]

    return g.repeat(g.op("sequence_length", args[0]), [g.op("sequence") for _ in body.outputs], step)


def _typed(items: Value) -> Value:
    return items.g.conformed(items, items.type)


@lowers("SequenceConstruct")
def read_sequence_construct(node: Node, *items: str) -> str:
    return node.b.op("sequence", *items)


@lowers("SequenceEmpty")
def read_sequence_empty(node: Node, *, dtype: int = 1) -> str:
    return node.b.op("sequence")


@writes("sequence")
def write_sequence(g: Writer, *items: Value) -> Value:
    return g.node("SequenceConstruct", *items) if items else g.value(TensorType(sequence=True))


@lowers("SequenceLength")
def read_sequence_length(node: Node, items: str) -> str:
    return node.b.op("sequence_length", items)


@writes("sequence_length")
def write_sequence_length(g: Writer, items: Value) -> Value:
    return g.node("SequenceLength", items) if items.dtype else g.constant(0)


@lowers("SequenceAt")
def read_sequence_at(node: Node, items: str, position: str) -> str:
    return node.b.op("sequence_at", items, position)


@writes("sequence_at")
def write_sequence_at(g: Writer, items: Value, position: Value) -> Value:
    return g.node("SequenceAt", _typed(items), _position(position))


def _position(position: Value | None) -> Value | None:
    return position and position.scalar().cast("int64")


@lowers("SequenceInsert")
def read_sequence_insert(node: Node, items: str, item: str, position: str | None = None) -> str:
    return node.b.op("sequence_insert", items, item, position)


@writes("sequence_insert")
def write_sequence_insert(g: Writer, items: Value, item: Value, position: Value | None = None) -> Value:
    if not items.dtype:
        return g.op("sequence", item)
    return _holding(g.node("SequenceInsert", items, item, _position(position)), [items.type, item.type])


def _holding(items: Value, types: Sequence[TensorType]) -> Value:
    """`items`, known to hold tensors of these types only."""
    from graphrt.convert.onnx.writer.values import either

    items.type = functools.reduce(either, (replace(type_, sequence=True) for type_ in types))
    return items


@lowers("SequenceErase")
def read_sequence_erase(node: Node, items: str, position: str | None = None) -> str:
    return node.b.op("sequence_erase", items, position)


@writes("sequence_erase")
def write_sequence_erase(g: Writer, items: Value, position: Value | None = None) -> Value:
    return g.node("SequenceErase", _typed(items), _position(position))


@lowers("ConcatFromSequence")
def read_concat_from_sequence(node: Node, items: str, *, axis: int, new_axis: int = 0) -> str:
    return node.b.op("sequence_concat", items, axis=axis, new_axis=bool(new_axis))


@writes("sequence_concat")
def write_sequence_concat(g: Writer, items: Value, *, axis: int, new_axis: bool) -> Value:
    return g.node("ConcatFromSequence", _typed(items), axis=axis, new_axis=int(new_axis))


@lowers("SplitToSequence")
def read_split_to_sequence(node: Node, x: str, sizes: str | None = None, *, axis: int = 0, keepdims: int = 1) -> str:
    return node.b.op("split_to_sequence", x, sizes, axis=axis, keepdims=bool(keepdims))


@writes("split_to_sequence")
def write_split_to_sequence(g: Writer, x: Value, sizes: Value | None = None, *, axis: int, keepdims: bool) -> Value:
    return g.node("SplitToSequence", x, sizes, axis=axis, keepdims=int(keepdims or sizes is not None))


@lowers("Optional")
def read_optional(node: Node, x: str | None = None, *, type: Any = None) -> str:
    return x or node.b.op("none")


@writes("none")
def write_none(g: Writer) -> Value:
    return g.value(TensorType(optional=True))


@lowers("OptionalHasElement")
def read_optional_has_element(node: Node, x: str | None = None) -> str:
    return node.b.op("has_value", x) if x else node.b.constant(False)


@writes("has_value")
def write_has_value(g: Writer, optional: Value) -> Value:
    if optional.type.optional and optional.dtype:
        return g.node("OptionalHasElement", optional)
    return g.constant(not optional.type.optional)


@lowers("OptionalGetElement")
def read_optional_get_element(node: Node, x: str) -> str:
    return node.b.op("unwrap", x)


@writes("unwrap")
def write_unwrap(g: Writer, optional: Value) -> Value:
    return g.node("OptionalGetElement", _typed(optional)) if optional.type.optional else optional


@writes("sequence_put")
def write_sequence_put(g: Writer, items: Value, item: Value, position: Value) -> Value:
    position = position.scalar().cast("int64")
    longer = g.op("sequence_insert", items, item, position)
    if not items.dtype:
        return longer
    replaces = position < g.op("sequence_length", items)
    return g.branch(replaces, lambda: [g.op("sequence_erase", longer, position + 1)], lambda: [longer])[0]


@writes("sequence_slice")
def write_sequence_slice(g: Writer, items: Value, start: Value, end: Value, step: Value | None = None) -> Value:
    places = g.op("slice", g.count(g.op("sequence_length", items)), start, end, [0], step)

    def take(number: Value, chosen: Value) -> list[Value]:
        return [g.op("sequence_insert", chosen, g.op("sequence_at", items, places.take(number)))]

    return g.repeat(places.dim(0), [g.op("sequence")], take)[0]
