"""Turn a quantised model into a float one, in two steps: integer products become float ones, then the codes go."""

import re
from typing import Any

import numpy as np

from graphrt.edit.graph import ModelGraph, evaluated
from graphrt.edit.integer_products import use_float_products
from graphrt.edit.schemes import paddle_steps, paddle_unrounded, scaled_codes, scaled_rows
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Program
from graphrt.ir.node import Node
from graphrt.ir.schema import SIGNATURES, moved, picked
from graphrt.model import Model


def dequantize(model: Model) -> Model:
    """A model with float weights that can be trained, and without any rounding between its ops."""
    g = _Floats(model)
    use_float_products(g)
    rules: list[Any] = [_Floats.paddle_floats, paddle_unrounded, _Floats.replacement]
    for rule in rules:
        g.apply(rule)
    result = g.to_model()
    _refuse_what_is_left(result.program)
    return result


def _refuse_what_is_left(program: Program) -> None:
    """Only the model's own integer inputs and outputs may still be converted."""
    rounded: set[str] = set()
    for op in program.ops:
        culprit, why = op, ""
        if inner := [item for sub in op.subprograms for item in sub.walk() if SIGNATURES[item.kind].quantized]:
            culprit, why = inner[0], "it is inside a branch or a loop"
        elif SIGNATURES[op.kind].quantized and op.kind not in ("quantize", "dequantize"):
            why = "its scales cannot be told"
        elif op.kind == "dequantize" and op.inputs[0] in rounded:
            why = "the model computes with its codes"
        if why:
            raise GraphrtError(
                f"Cannot dequantize the {culprit.label}: {why}. Use the float model that this came from."
            )
        if op.kind == "quantize" or not rounded.isdisjoint(op.inputs):
            rounded.update(filter(None, op.outputs))


class _Floats(ModelGraph):
    """Replaces each op that reads codes by the floats which they were made from, or stand for."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._floats: dict[tuple[Any, ...], str] = {}

    def paddle_floats(self, node: Node) -> str | None:
        if not (source := paddle_steps(self, node)):
            return None
        (steps, rounded), result = source, node.outputs[0]
        return rounded or (self._weight(steps, self.data(result)) if result in self.fixed else None)

    def replacement(self, node: Node) -> str | tuple[str, ...] | None:
        if node.kind == "dequantize":
            value = self._real(node.inputs[0], node)
            return self.op("cast", value, dtype=node.attr("dtype")) if node.attr("dtype") else value
        if node.kind in ("dequantize_packed", "dequantize_gguf") and node.outputs[0] in self.fixed:
            return self._weight(node.inputs[0], self.data(node.outputs[0]))
        if node.kind == "gather_quantized" and node.inputs[0] in self.fixed:
            everything = np.arange(self.data(node.inputs[0]).shape[node.attr("axis")])
            table = self._weight(node.inputs[0], self._computed(node, {1: everything}))
            return self.op("gather", table, node.inputs[1], axis=node.attr("axis"))
        if rows := scaled_rows(self, node):
            codes, scales, indices = rows
            return self.op("gather", self._table(codes, scales), indices)
        if stored := scaled_codes(self, node):
            if any(scaled_codes(self, reader) for reader in self.readers[node.outputs[0]]):
                return None
            if stored not in self._floats:
                self._floats[stored] = self._weight(stored[0], self.data(node.outputs[0]))
            return self._floats[stored]
        if node.kind == "lstm" and node.attr("quantized"):
            return self.again(node, quantized=False)
        if node.kind in ("shape", "argmax", "argmin") and (maker := self._quantizer(node.inputs[0])):
            return self.again(node, {0: maker.inputs[0]})
        return None

    def _quantizer(self, codes: str) -> Node | None:
        return self.producer(codes, "quantize", "dynamic_quantize")

    def _real(self, codes: str, reader: Node) -> str:
        """What `reader`, a dequantize op, would make of `codes`."""
        stored = [self.data(name).tobytes() if name and name in self.fixed else name for name in reader.inputs[1:]]
        key = (codes, *stored, *(reader.attrs.items() if not self._is_uniform(reader) else ()))
        if key not in self._floats:
            self._floats[key] = self._make_real(codes, reader)
        return self._floats[key]

    def _make_real(self, codes: str, reader: Node) -> str:
        maker = self.producers.get(codes)
        if quantizer := self._quantizer(codes):
            return self._before_rounding(quantizer, reader)
        if maker and maker.kind == "transpose" and (table := self._floats.get((maker.inputs[0], reader.inputs[1]))):
            return self.op("transpose", table, **maker.attrs)  # A head that is tied to a table.
        is_stored = self.fixed.issuperset((codes, *reader.inputs[1:]))
        if maker and self._is_uniform(reader) and (not is_stored or maker.kind == "transpose"):
            # Scaling commutes with what moves codes or picks them by their order, and with interpolation.
            places = [0] if maker.kind == "resize" else picked(maker) if codes == maker.outputs[0] else moved(maker)
            if places:
                floats = self.again(maker, {place: self._real(maker.inputs[place], reader) for place in places})
                return floats[maker.outputs.index(codes)]
        if is_stored:
            array = self._computed(reader, {0: self.data(codes)})
            return self._weight(codes, array) if array.ndim else self.constant(array)
        return self.op("dequantize", codes, *(name or None for name in reader.inputs[1:]), **reader.attrs)

    def _is_uniform(self, reader: Node) -> bool:
        shape = self.facts[reader.inputs[1]].shape
        return shape is not None and all(n == 1 for n in shape)

    def _before_rounding(self, quantizer: Node, reader: Node) -> str:
        x = quantizer.inputs[0]
        if quantizer.kind == "dynamic_quantize" or not self.fixed >= {quantizer.inputs[1], reader.inputs[1]}:
            return x
        scale, read_scale = self.data(quantizer.inputs[1]), self.data(reader.inputs[1])
        if scale.size != 1 or read_scale.size != 1:
            return x
        if x not in self.fixed:
            x = self._saturated(quantizer, float(scale.item()))
        ratio = float(read_scale.item()) / float(scale.item())
        return x if abs(ratio - 1) < 1e-6 else self.op("affine", x, scale=ratio)

    def _saturated(self, quantizer: Node, scale: float) -> str:
        """Quantisers delete a relu or a clip whose work the range of the codes does, so it has to come back.

        A range that starts at 0 stands for a relu. One whose length is a whole number, such as 6, stands for a clip.
        """
        x, zero = quantizer.inputs[0], quantizer.operand(2)
        maker = self.producers.get(x)
        dtype = self.facts[quantizer.outputs[0]].dtype
        if maker is None or maker.kind == "clip" or (maker.signature.bounds or (-1,))[0] >= 0:
            return x
        if dtype is None or not dtype.endswith(("int8", "int16")):
            return x
        limits = np.iinfo(dtype)
        offset = int(self.data(zero).item()) if zero and zero in self.fixed else 0
        length, low = (limits.max - limits.min) * scale, (limits.min - offset) * scale
        if round(length) and abs(length / round(length) - 1) < 1e-6:
            low = round(low * 2) / 2 if abs(round(low * 2) / 2 - low) <= scale else low
            return self.op("clip", x, self.scalar(low, x), self.scalar(low + round(length), x))
        return self.op("relu", x) if offset == limits.min else x

    def _table(self, codes: str, scales: str) -> str:
        if (codes, scales) not in self._floats:
            factors = self.data(scales)
            table = self.data(codes).astype(factors.dtype) * factors.reshape(-1, 1)
            self._floats[codes, scales] = self._weight(codes, table)
        return self._floats[codes, scales]

    def _computed(self, op: Node, operands: dict[int, np.ndarray]) -> np.ndarray:
        """The result of `op` on its fixed operands, with other data at some positions."""
        b = Builder()
        arrays = {str(i): operands[i] if i in operands else self.data(name) for i, name in enumerate(op.inputs) if name}
        names = {name: b.param(name, array.shape, array.dtype) for name, array in arrays.items()}
        b.output("y", b.op(op.kind, *(names.get(str(i)) for i in range(len(op.inputs))), **op.attrs))
        return evaluated(b.build(), arrays)["y"]

    def _weight(self, codes: str, array: np.ndarray) -> str:
        """Store the floats under the name that the weight had before it was quantised.

        They never take the codes' own name, under which `export_weights` would write them in place of the codes.
        """
        root = self.root(codes)
        name = re.sub(r"(_quantized|(_DQ)?_Q[248]|_Bnb4)$", "", root) or root
        return self.store(name if name != root else f"{name}_float", array, trainable=True)
