"""What the optimising passes share: a program that is written op by op, and what is known about its values."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.ir import Op, Program, Tensor, TensorType


class Rewrite:
    """The new ops of `program`. Old names stay valid: `alias` says what an old value is called now."""

    def __init__(self, program: Program, opaque: Collection[str] = ()) -> None:
        self.program, self.opaque = program, opaque
        self.ops: list[Op] = []
        self.alias: dict[str, str] = {}
        self.origin = ""
        self.uses = Counter(name for op in program.ops for name in op.inputs)
        self.uses.update(output.value for output in program.outputs)
        self._producers = {name: op for op in program.ops for name in op.outputs if name}
        self._types = {param.name: param.type for param in program.params}
        self._taken = {*self._producers, *program.arguments}
        self._count = 0

    def producer(self, name: str, *kinds: str) -> Op | None:
        """The old op that gives `name`, if it is of one of `kinds` and runs a built-in kernel."""
        op = self._producers.get(name)
        return op if op and op.kind in kinds and op.kind not in self.opaque else None

    def constant(self, name: str) -> np.ndarray | None:
        op = self.producer(name, "constant")
        return op.attrs["value"].array if op else None

    def type(self, name: str) -> TensorType:
        """The type of a parameter or a constant. That of any other value is open."""
        value = self.constant(name)
        return self._types.get(name, TensorType()) if value is None else TensorType(value.shape, value.dtype.name)

    def keep(self, op: Op) -> None:
        inputs = tuple(self.alias.get(name, name) for name in op.inputs)
        self.ops.append(op if inputs == op.inputs else replace(op, inputs=inputs))

    def add(self, kind: str, *inputs: str, **attrs: Any) -> str:
        return self.add_many(kind, 1, *inputs, **attrs)[0]

    def add_many(self, kind: str, count: int, /, *inputs: str, **attrs: Any) -> tuple[str, ...]:
        outputs = tuple(self.fresh() for _ in range(count))
        self.keep(Op(kind, inputs, outputs, attrs, self.origin))
        return outputs

    def add_ints(self, values: Any) -> str:
        return self.add("constant", value=Tensor.of(np.array(values, np.int64)))

    def finish(self) -> Program:
        outputs = (item._replace(value=self.alias.get(item.value, item.value)) for item in self.program.outputs)
        return replace(self.program, ops=tuple(self.ops), outputs=tuple(outputs))

    def fresh(self) -> str:
        while (name := f"%o{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name
