"""How values flow through a program: who makes each, who reads it, and which never change."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from graphrt.ir import Dim, Op, Program, TensorType
from graphrt.ir.inference import infer_types
from graphrt.ir.schema import SIGNATURES, has_effects, is_random

_SAME_ELEMENTS = frozenset({"identity", "cast", "cast_like", "reshape", "squeeze", "unsqueeze"})
_LONGEST_SHAPE = 32


def data_inputs(op: Op) -> list[str]:
    """The operands whose elements the op reads, without those that only give it a shape."""
    roles = SIGNATURES[op.kind].roles(len(op.inputs))
    return [name for name, role in zip(op.inputs, roles, strict=True) if name and role in ("array", "host")]


class Flow:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.params = {param.name: param for param in program.params}
        self.producers = {name: op for op in program.ops for name in op.outputs if name}
        self.outputs = {output.value for output in program.outputs}
        self.readers: defaultdict[str, list[Op]] = defaultdict(list)
        self.fixed = set(self.params)  # What follows from parameters and constants alone.
        for op in program.ops:
            for name in data_inputs(op):
                self.readers[name].append(op)
            if self.fixed.issuperset(filter(None, op.inputs)) and not (has_effects(op) or is_random(op)):
                self.fixed.update(filter(None, op.outputs))

    @cached_property
    def types(self) -> dict[str, TensorType]:
        return defaultdict(TensorType, infer_types(self.program))

    def shape(self, name: str) -> tuple[Dim, ...] | None:
        return self.types[name].shape

    def producer(self, name: str, *kinds: str) -> Op | None:
        op = self.producers.get(name)
        return op if op and op.kind in kinds else None

    def only_reader(self, name: str, *kinds: str) -> Op | None:
        """The op of one of `kinds` that reads `name`, if nothing else does, not even the caller."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and readers[0].kind in kinds and name not in self.outputs else None

    def constant(self, name: str) -> np.ndarray | None:
        op = self.producer(name, "constant")
        return op.attrs["value"].array if op else None

    def literals(self, name: str, depth: int = 16) -> list[int | None] | None:
        """The elements of a shape, with None for one that is computed; or None if not even its length is known."""
        if (value := self.constant(name)) is not None:
            return [int(n) for n in value.flat] if value.size <= _LONGEST_SHAPE else None
        if depth and (op := self.producer(name, *_SAME_ELEMENTS)):
            return self.literals(op.inputs[0], depth - 1)
        if depth and (op := self.producer(name, "concat", "stack")):
            parts = [self.literals(part, depth - 1) for part in op.inputs]
            if None not in parts:
                return [n for part in parts for n in part or ()]
        shape = self.shape(name)
        if shape is None or len(shape) > 1:
            return None
        length = shape[0] if shape else 1
        return [None] * length if isinstance(length, int) and length <= _LONGEST_SHAPE else None
