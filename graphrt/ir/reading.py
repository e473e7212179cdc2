"""The half of the graph that answers questions: who makes and reads a value, its type, and whether it is fixed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphrt.ir.claims import Held
from graphrt.ir.facts import Fact, to_type
from graphrt.ir.inference import Inference, infer, is_held
from graphrt.ir.node import Node
from graphrt.ir.program import Op, Program, TensorType
from graphrt.ir.schema import OPAQUE, SIGNATURES, has_effects


class Reading:
    def __init__(self, program: Program, held: Held | None, inference: Inference | None) -> None:
        self.program, self.held = program, held or None
        self.weights = {param.name for param in program.params}  # The arguments that are the same in every run.
        self.end = Node(Op("", [output.value for output in program.outputs], ()), OPAQUE)  # The reader of the outputs.
        self._order = [*[Node(op, SIGNATURES[op.kind]) for op in program.ops], self.end]
        self.producers = {name: node for node in self._order for name in node.outputs}
        self.producers.pop("", None)
        self._inference, self._fixed, self._inserted = inference, set[str](), False
        self._index()
        hidden = [self.producers[item.name] for item in program.overrides if item.name in self.producers]
        for node in hidden + [node for node in self.nodes if self._is_held(node.op)] if held else hidden:
            node.signature, node.kind = OPAQUE, OPAQUE.name

    @cached_property
    def inference(self) -> Inference:
        return self._inference or infer(self.program, self.held)

    @cached_property
    def facts(self) -> dict[str, Fact]:
        return self.inference.facts

    @property
    def fixed(self) -> set[str]:
        """What follows from weights and constants alone, and so is the same in every run. "" is in it."""
        if not (fixed := self._fixed):
            fixed.update(("", *self.weights))
            for node in self._flat()[:-1]:
                if fixed.issuperset(node.inputs) and SIGNATURES[node.op.kind].is_pure:
                    fixed.update(node.outputs)
        return fixed

    @property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs or effects need, in order."""
        return [node for node in self._flat() if node.live][:-1]

    def producer(self, name: str, *kinds: str) -> Node | None:
        """The node whose first result is `name`, if it is of one of `kinds`, or of any but opaque."""
        node = self.producers.get(name)
        if node and (node.kind in kinds if kinds else node.signature is not OPAQUE) and node.outputs[0] == name:
            return node
        return None

    def sole(self, name: str, *kinds: str) -> Node | None:
        """`producer`, if `name` has one reader and the node's other results have none."""
        node = self.producers.get(name)
        if not node or (node.kind not in kinds if kinds else node.signature is OPAQUE) or node.outputs[0] != name:
            return None
        return node if len(self.readers[name]) == 1 and not any(map(self.readers.get, node.outputs[1:])) else None

    def follower(self, node: Node, *kinds: str) -> Node | None:
        """The node of one of `kinds`, with one result, that makes the only use of this node's first result."""
        readers = self.readers[node.outputs[0]]
        return readers[0] if len(readers) == 1 and readers[0].kind in kinds and len(readers[0].outputs) == 1 else None

    def only_reader(self, name: str, *kinds: str) -> Node | None:
        """The node that reads the elements of `name`, if nothing else does and it is of one of `kinds`, or of any."""
        nodes = [node for node in self.readers[name] if name in node.data_inputs()]
        if len(nodes) == 1 and (nodes[0].kind in kinds if kinds else nodes[0].signature is not OPAQUE):
            return nodes[0]
        return None

    def type(self, name: str) -> TensorType:
        return to_type(self.facts[name])

    def rank(self, name: str) -> int | None:
        shape = self.facts[name].shape
        return None if shape is None else len(shape)

    def known(self, name: str) -> np.ndarray | None:
        """The data of a constant, or of a few numbers that follow from constants and fixed dims."""
        if node := self.producer(name, "constant"):
            return node.attrs["value"].array
        return self.facts[name].array if name else None

    def literals(self, name: str) -> list[int | None] | None:
        """The elements of a shape, with None for one that is computed; or None if not even its length is known."""
        elements = self.facts[name].elements
        return None if elements is None else [int(n) if type(n) in (int, float) else None for n in elements]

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

    def _index(self) -> None:
        readers = self.readers = defaultdict[str, list[Node]](list)
        """A node is listed once for each time that it reads the value."""
        unread = readers.keys().isdisjoint
        for node in reversed(self._flat()):
            node.live = not unread(node.outputs) or node is self.end or has_effects(node.op)
            if node.live:
                for name in node.inputs:
                    if name:
                        readers[name].append(node)
        for nodes in readers.values():
            nodes.reverse()

    def _is_held(self, op: Op) -> bool:
        return self.held is not None and is_held(self.held, op, [self.facts.get(name) for name in op.inputs])

    def _flat(self) -> list[Node]:
        """All nodes in order, drafts too, and then `end`."""
        if self._inserted:
            self._order, self._inserted = list(_flattened(self._order)), False
        return self._order


def _flattened(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.before is not None:
            before, node.before = node.before, None
            yield from _flattened(before)
        yield node
