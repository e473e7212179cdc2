"""The builder that lowerings write to. It keeps the source's names, and places the stored tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphrt.convert.onnx import weights
from graphrt.convert.onnx.nodes import Nodes
from graphrt.convert.onnx.survey import Functions
from graphrt.convert.onnx.types import input_type
from graphrt.convert.onnx.weights import Stored
from graphrt.formats.shelf import Shelf
from graphrt.ir import Builder, Input, Op, Output, Program, TensorType, verify
from graphrt.ir.schema import signature_of


@dataclass(eq=False, repr=False)
class Conversion:
    """What all the graphs of one model share. Value names are unique across them, so a capture keeps its name."""

    source_file: Path | None
    functions: Functions
    nodes: Nodes
    taken: set[str]
    shelf: Shelf
    stored: dict[str, Stored] = field(default_factory=dict)
    views: dict[str, Stored] = field(default_factory=dict)  # The stored tensors, and reshaped or cast copies of them.
    holders: dict[int, Stored] = field(default_factory=dict)  # By the identity of the message that holds the tensor.
    _repeats: Counter[str] = field(default_factory=Counter)

    def add(self, holder: Any, tensor: Stored) -> None:
        self.stored[tensor.name] = self.views[tensor.name] = self.holders[id(holder)] = tensor

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._repeats[wanted] += 1
            name = f"{wanted}#{self._repeats[wanted]}"
        self.taken.add(name)
        return name

    def fresh(self) -> str:
        return self.claim(f"%{len(self.taken)}")


class Emitter(Builder):
    """Builds one program. Stored tensors are free names until it is closed, when their uses are known."""

    def __init__(self, model: Conversion, *, nested: bool = False) -> None:
        super().__init__()
        self.model, self.nested = model, nested
        self._made: set[str] = set()  # Generated names of the current node that no source value has yet.
        self._renamed: dict[str, str] = {}
        self._mark = 0

    def fresh(self) -> str:
        self._made.add(name := self.model.fresh())
        return name

    def begin(self, origin: str) -> None:
        """Start on the ops of one source node."""
        self.origin, self._made, self._renamed, self._mark = origin, set(), {}, len(self._ops)

    def end(self) -> None:
        self._rename_since(self._mark, self._renamed)
        for op in self._ops[self._mark :]:
            self._follow_views(op)

    def name(self, value: str, name: str) -> None:
        if value in self._made:
            self._made.remove(value)
            self._renamed[value] = name
        else:
            self.op("identity", value, name=name)

    def _follow_views(self, op: Op) -> None:
        views, signature = self.model.views, signature_of(op.kind)
        if views.keys().isdisjoint(op.inputs):
            return
        if signature.views:
            if op.inputs[0] in views:
                views[op.outputs[0]] = views[op.inputs[0]]
        elif op.kind not in ("add", "sub", "mul", "div", "where", "shape") and not op.subprograms:
            for name in op.inputs:
                if name in views:
                    views[name].multiplies = True

    def close(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
        """Put the constants in front of the ops. Returns what is still read from outside."""
        stored = self.model.stored
        weights.mark_structural(self._ops, stored)
        defined = {"", *inputs, *(name for op in self._ops for name in op.outputs)}
        read = dict.fromkeys([*(name for op in self._ops for name in op.inputs), *outputs])
        free, constants = [], []
        for name in (name for name in read if name not in defined):
            if name in stored and (not self.nested or stored[name].fed is None) and _is_constant(stored[name]):
                constants.append(Op("constant", (), (name,), {"value": stored[name].constant()}))
            else:
                free.append(name)
        self._ops[:0] = constants
        return free

    def subprogram(self, inputs: Sequence[str], outputs: Sequence[Output]) -> Program:
        self._inputs = [Input(name, TensorType()) for name in inputs]
        self._outputs = list(outputs)
        return self.build()

    def program(
        self, inputs: Sequence[Input], outputs: Sequence[Output], strings: Mapping[str, Any]
    ) -> tuple[Program, dict[str, Stored]]:
        """The main program, with `strings` as its metadata, and its parameters."""
        stored, results = self.model.stored, [item.value for item in outputs]
        fed = {name: tensor.fed for name, tensor in stored.items() if tensor.fed is not None}
        free = set(self.close([item.name for item in inputs], [*results, *fed]))
        params = {name: tensor for name, tensor in stored.items() if name in free}
        live = weights.differentiated(self._ops, results)
        for name, tensor in params.items():
            tensor.read_type()
            self.param(name, tensor.shape, tensor.dtype, trainable=name in live and weights.is_trainable(tensor))
        for name, declared in fed.items():
            self.override(
                name, stored[name].shape if name in params else input_type(declared).shape, stored[name].dtype
            )
        program = Program(
            tuple(inputs), tuple(self._params), tuple(self._ops), tuple(outputs), tuple(self._overrides), **strings
        )
        verify(program)
        return program, params


def _is_constant(tensor: Stored) -> bool:
    tensor.read_type()
    return weights.is_constant(tensor)
