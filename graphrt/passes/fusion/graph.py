"""A program while it is being fused: ops that can be replaced in place, and a count of each value's readers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphrt.ir import DTYPES, Op, Program, Tensor
from graphrt.ir.facts import UNKNOWN, Fact, settled
from graphrt.ir.inference import Inference, results_of
from graphrt.ir.schema import SIGNATURES, has_effects


@dataclass(slots=True, eq=False)
class Node:
    """An op, which is cheaper to make and to change. `op` is what it came from, while only its operands differ."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    origin: str
    op: Op | None = None
    live: bool = True
    before: Sequence[Node] = ()  # The nodes that were put in just ahead of it.

    def attr(self, name: str) -> Any:
        return self.attrs[name] if name in self.attrs else SIGNATURES[self.kind].defaults[name]


class Graph:
    """A value keeps its name and its fact when the op that gives it is replaced."""

    def __init__(self, inference: Inference, opaque: Collection[str], weights: set[str], tally: Counter[str]) -> None:
        self.program, self.facts = inference.program, inference.facts
        self.opaque, self.weights, self.tally = opaque, weights, tally
        self.nodes: list[Node] = []
        self.results = [output.value for output in self.program.outputs]
        self.uses: Counter[str] = Counter()
        self.memo: dict[str, Any] = {}  # For what a matcher works out. Any change to the graph empties it.
        self._producers: dict[str, Node] = {}
        self._drafts: list[Node] = []
        self._count = 0

    def start(self, nodes: list[Node]) -> None:
        """Take those of `nodes` that the results or effects need."""
        live, producers = set(self.results), self._producers
        for node in reversed(nodes):
            if not live.isdisjoint(node.outputs) or _has_effects(node):
                live.update(filter(None, node.inputs))
                self.nodes.append(node)
                if node.kind not in self.opaque:
                    for name in node.outputs:
                        producers[name] = node
        producers.pop("", None)
        self.nodes.reverse()
        self.uses = Counter(self.results + [name for node in self.nodes for name in node.inputs])

    def producer(self, name: str, *kinds: str) -> Node | None:
        """The node whose first result is `name`, if it runs a built-in kernel and is of one of `kinds`, or of any."""
        node = self._producers.get(name)
        return node if node and (not kinds or node.kind in kinds) and node.outputs[0] == name else None

    def sole(self, name: str, *kinds: str) -> Node | None:
        """`producer`, if `name` has one reader and the node's other results have none."""
        node = self.producer(name, *kinds) if self.uses[name] == 1 else None
        return node if node and not any(self.uses[other] for other in node.outputs[1:] if other) else None

    def rank(self, name: str) -> int | None:
        shape = self.facts[name].shape
        return None if shape is None else len(shape)

    def is_single(self, name: str, beside: str) -> bool:
        """Whether `name` has one element, and broadcasting it against `beside` changes no shape."""
        shape = self.facts[name].shape
        return shape == () or (shape is not None and set(shape) == {1} and len(shape) <= (self.rank(beside) or 0))

    def number(self, name: str, beside: str, any_dtype: bool = False) -> Any:
        """The value of `name`, if it is a constant that acts on `beside` as a plain number does, or else None."""
        fact = self.facts[name]
        if fact.values is None or len(fact.values) != 1 or type(fact.values[0]) not in (int, float):
            return None
        fits = any_dtype or fact.dtype == self.facts[beside].dtype
        return fact.values[0] if fits and self.is_single(name, beside) else None

    def broadcasts_plainly(self, node: Node) -> bool:
        """Whether a binary op aligns its operands at their last dims, as NumPy does."""
        if (axis := node.attrs.get("axis", -1)) == -1:
            return True
        first, second = map(self.rank, node.inputs)
        return first is not None and second is not None and axis == abs(first - second)

    def fresh(self, fact: Fact) -> str:
        while (name := f"%f{self._count}") in self.facts:
            self._count += 1
        self.facts[name] = fact
        return name

    def op(self, kind: str, *inputs: str, **attrs: Any) -> str:
        """Draft an op. The drafts become part of the graph at the next `commit`."""
        results = results_of(kind, attrs, [self.facts.get(name) for name in inputs]) or [UNKNOWN]
        self.draft(kind, inputs, (name := self.fresh(settled(results[0])),), attrs)
        return name

    def constant(self, values: Any, dtype: str = "int64") -> str:
        return self.op("constant", value=Tensor.of(np.asarray(values, DTYPES[dtype])))

    def draft(self, kind: str, inputs: tuple[str, ...], outputs: tuple[str, ...], attrs: Mapping[str, Any]) -> None:
        self._drafts.append(Node(kind, inputs, outputs, attrs, ""))

    def discard(self) -> None:
        self._drafts = []

    def commit(self, node: Node, label: str, keep_names: bool = True) -> bool:
        """Put the drafts in the place of `node`, unless one has a user's kernel. The last takes over its results."""
        drafts, self._drafts = self._drafts, []
        if any(draft.kind in self.opaque for draft in drafts):
            return False
        if keep_names:
            drafts[-1].outputs = node.outputs[:1]
        for draft in drafts:
            draft.origin = node.origin
            self.uses.update(draft.inputs)
            self._producers.update(dict.fromkeys(draft.outputs, draft))
        node.before = [*node.before, *drafts]
        self.remove(node)
        if label:
            self.tally[label] += 1
        return True

    def remove(self, node: Node) -> None:
        """Drop `node`, and whatever only it needed."""
        pending, uses = [node], self.uses
        node.live = False
        self.memo.clear()
        while pending:
            for name in pending.pop().inputs:
                uses[name] -= 1
                if uses[name] or not (source := self._producers.get(name)) or not source.live:
                    continue
                is_read = len(source.outputs) > 1 and any(uses[other] for other in source.outputs if other)
                if not (is_read or _has_effects(source)):
                    source.live = False
                    pending.append(source)

    def walk(self) -> Iterator[Node]:
        return _walk(self.nodes)

    def finish(self) -> Program:
        ops = (
            node.op
            if node.op and node.op.inputs == node.inputs
            else Op(node.kind, node.inputs, node.outputs, node.attrs, node.origin)
            for node in self.walk()
        )
        outputs = (item._replace(value=name) for item, name in zip(self.program.outputs, self.results, strict=True))
        return replace(self.program, ops=tuple(ops), outputs=tuple(outputs))


def _walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.before:
            yield from _walk(node.before)
        if node.live:
            yield node


def _has_effects(node: Node) -> bool:
    signature = SIGNATURES[node.kind]
    return signature.effects or (node.op is not None and signature.has_programs and has_effects(node.op))
