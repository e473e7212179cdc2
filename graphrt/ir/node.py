"""An op while it is in a graph."""

from __future__ import annotations

from typing import Any

from graphrt.ir.program import Op
from graphrt.ir.schema import Signature, operands_in


class Node:
    """An op in a graph. `op` is the op as it came in, with the names that its values had then."""

    __slots__ = ("attrs", "before", "inputs", "kind", "live", "op", "outputs", "signature")

    def __init__(self, op: Op, signature: Signature) -> None:
        self.op, self.signature, self.kind = op, signature, signature.name
        self.inputs, self.outputs, self.attrs = op.inputs, op.outputs, op.attrs
        self.live = False
        self.before: list[Node] | None = None  # The nodes that were put in just ahead of it.

    @property
    def origin(self) -> str:
        return self.op.origin

    @property
    def label(self) -> str:
        return self.op.label

    def attr(self, name: str) -> Any:
        """An attribute, or its default."""
        return self.attrs[name] if name in self.attrs else self.signature.defaults[name]

    def operand(self, index: int) -> str:
        """An operand, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def data_inputs(self) -> list[str]:
        """The operands whose elements it reads, without those that only give it a shape."""
        return operands_in(self, "array", "host")

    def finish(self) -> Op:
        op = self.op
        return op if op.inputs is self.inputs and op.outputs is self.outputs else op.rewired(self.inputs, self.outputs)
