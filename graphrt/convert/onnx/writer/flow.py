"""The whole writer, which also writes a branch or a loop whose subgraphs are Python functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graphrt.convert.onnx.types import code_of
from graphrt.convert.onnx.writer.nodes import NodeWriter, refuse_complex
from graphrt.convert.onnx.writer.values import Body, Value, either
from graphrt.ir import TensorType

STEP, CONDITION = TensorType((), "int64"), TensorType((), "bool")
_MOST_NESTED = 4  # Each loop multiplies the work by its rounds, so deeper ones start with open sizes.


class Writer(NodeWriter):
    def conformed(self, value: Value, type_: TensorType) -> Value:
        """`value` as the optional or the sequence that `type_` is. An empty one gets its dtype here."""
        plain = replace(type_, dtype=type_.dtype or "float32", optional=False)
        if type_.optional:
            self.require(16, "An optional value")
        if not value.dtype and value.type.optional:
            return self.add("Optional", [], [replace(plain, optional=True)], {"type": plain})[0]
        if not value.dtype:
            (value,) = self.add("SequenceEmpty", [], [plain], {"dtype": code_of(str(plain.dtype))})
        if type_.optional and not value.type.optional:
            (value,) = self.add("Optional", [value], [replace(value.type, optional=True)], {})
        return value

    def _subgraph(self, types: Sequence[TensorType], function: Callable[..., Sequence[Value]]) -> Body:
        with self.inside(Body([self.value(type_) for type_ in types])) as body:
            body.outputs = list(function(*body.inputs))
        return body

    def _close(self, body: Body, types: Sequence[TensorType]) -> None:
        """Give the body's outputs these types. Each must be a result of the body's own, and of no other output."""
        refuse_complex(body.outputs)
        with self.inside(body):
            outputs = [self.conformed(y, type_) for y, type_ in zip(body.outputs, types, strict=True)]
            own, body.outputs = {y for node in body.nodes for y in node.outputs}, []
            for y in outputs:
                if y.type.sequence:
                    self.require(14, "A subgraph that gives a sequence")
                body.outputs.append(y if y in own else self.add("Identity", [y], [y.type], {})[0])
                own.discard(y)

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> Any:
        if condition.data is not None:
            return then() if condition.data.item() else otherwise()
        first, second = self._subgraph([], then), self._subgraph([], otherwise)
        types = [_settled(either(a.type, b.type)) for a, b in zip(first.outputs, second.outputs, strict=True)]
        self._close(first, types)
        self._close(second, types)
        return self.add("If", [condition.cast("bool")], types, {"then_branch": first, "else_branch": second})

    def loop(
        self, count: Value | None, condition: Value | None, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """`step` maps (number, *state) to (condition, *state, *more). Gives the last state, and `more` stacked."""

        def function(number: Value, _: Value, *current: Value) -> list[Value]:
            keep_going, *results = step(number, *current)
            return [keep_going.scalar().cast("bool"), *results]

        body, types = self._settled_body(state, function)
        limits = [count and count.scalar().cast("int64"), condition and condition.scalar().cast("bool")]
        state = [self.conformed(x, type_) for x, type_ in zip(state, types, strict=True)]
        stacked = [_stacked(y.type) for y in body.outputs[1 + len(state) :]]
        return self.add("Loop", [*limits, *state], [*types, *stacked], {"body": body})

    def repeat(self, count: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]) -> list[Value]:
        """A loop without a condition: `step` maps (number, *state) to (*state, *more)."""
        return self.loop(count, self.constant(True), state, lambda *args: [self.constant(True), *step(*args)])

    def _settled_body(
        self, state: Sequence[Value], function: Callable[..., Sequence[Value]]
    ) -> tuple[Body, list[TensorType]]:
        """A loop's body and the types of its state. It is written again until those types hold for every step."""
        types = [x.type if self.depth < _MOST_NESTED else _without_sizes(x.type) for x in state]
        while True:
            body = self._subgraph([STEP, CONDITION, *types], function)
            looser = [either(type_, y.type) for type_, y in zip(types, body.outputs[1:], strict=False)]
            looser = list(map(_settled, types)) if looser == types else looser
            if looser == types:
                self._close(body, [CONDITION, *types, *(y.type for y in body.outputs[1 + len(types) :])])
                return body, types
            types = looser


def _without_sizes(type_: TensorType) -> TensorType:
    return replace(type_, shape=type_.shape and (None,) * len(type_.shape))


def _stacked(item: TensorType) -> TensorType:
    return replace(item, shape=None if item.shape is None else (None, *item.shape))


def _settled(type_: TensorType) -> TensorType:
    """What stays empty on every path may have any dtype."""
    return type_ if type_.dtype else replace(type_, dtype="float32")
