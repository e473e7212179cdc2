"""Turn a quantised model into a float one, in two steps: integer products become float ones, then the codes go."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.edit.draft import Draft, evaluated
from graphrt.edit.integer_products import with_float_products
from graphrt.edit.schemes import QUANTIZED_OPS, paddle_steps, paddle_unrounded, scaled_rows
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Op
from graphrt.ir.schema import attributes_of
from graphrt.model import Model
from graphrt.passes.flow import data_inputs

_MOVES = frozenset(
    {"identity", "reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose", "slice", "split", "concat"}
    | {"expand", "tile", "max_pool", "resize", "depth_to_space", "space_to_depth", "pad", "where", "gather"}
)
"""Ops that do to codes what they would do to the floats."""
_NEVER_NEGATIVE = frozenset({"relu", "clip", "sigmoid", "hard_sigmoid", "softmax"})


def dequantize(model: Model) -> Model:
    """A model with float weights that can be trained, and without any rounding between its ops."""
    result = _Floats(with_float_products(model)).rewrite()
    program = result.program
    left = [op for op in program.walk() if op.kind in QUANTIZED_OPS - {"quantize", "dequantize"}]
    left += [
        inner for op in program.ops for sub in op.subprograms for inner in sub.walk() if inner.kind in QUANTIZED_OPS
    ]
    if left:
        where = "its scales cannot be told" if left[0] in program.ops else "it is inside a branch or a loop"
        raise GraphrtError(f"Cannot dequantize the {left[0].label}: {where}. Use the float model that this came from.")
    return result


class _Floats(Draft):
    """Replaces each op that reads codes by the floats which they were made from, or stand for."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._floats: dict[tuple[Any, ...], str] = {}

    def rewrite(self) -> Model:
        for op in self.flow.program.ops:
            self.origin = op.origin
            if value := self._replacement(op):
                self.op("identity", value, name=op.outputs[0])
            elif op.kind == "lstm" and op.attrs.get("quantized"):
                self.keep(replace(op, attrs={**op.attrs, "quantized": False}))
            elif op.kind in ("shape", "argmax") and (maker := self._quantizer(op.inputs[0])):
                self.keep(op, {0: maker.inputs[0]})
            else:
                self.keep(op)
        self._drop_copies()
        return self.finish()

    def _replacement(self, op: Op) -> str | None:
        fixed = self.flow.fixed
        if source := paddle_steps(self.flow, op):
            steps, rounded = source
            return rounded or (self._weight(steps, self.data(op.outputs[0])) if op.outputs[0] in fixed else None)
        if op.kind == "dequantize":
            value = self._real(op.inputs[0], op)
            wanted = attributes_of(op)["dtype"]
            return self.op("cast", value, dtype=wanted) if wanted else value
        if op.kind in ("dequantize_packed", "dequantize_gguf") and op.outputs[0] in fixed:
            return self._weight(op.inputs[0], self.data(op.outputs[0]))
        if op.kind == "gather_quantized" and op.inputs[0] in fixed:
            axis = attributes_of(op)["axis"]
            everything = np.arange(self.data(op.inputs[0]).shape[axis])
            table = self._weight(op.inputs[0], self._computed(op, {1: everything}))
            return self.op("gather", table, op.inputs[1], axis=axis)
        if rows := scaled_rows(self.flow, op):
            codes, scales, indices = rows
            return self.op("gather", self._table(codes, scales), indices)
        return paddle_unrounded(self.flow, op)

    def _quantizer(self, codes: str) -> Op | None:
        op = self.flow.producer(codes, "quantize", "dynamic_quantize")
        return op if op and op.outputs[0] == codes else None

    def _real(self, codes: str, reader: Op) -> str:
        """What `reader`, a dequantize op, would make of `codes`."""
        stored = [self.data(name).tobytes() if name in self.flow.fixed else name for name in reader.inputs[1:]]
        key = (codes, *stored, *(reader.attrs.items() if not self._is_uniform(reader) else ()))
        if key not in self._floats:
            self._floats[key] = self._make_real(codes, reader)
        return self._floats[key]

    def _make_real(self, codes: str, reader: Op) -> str:
        flow, maker = self.flow, self.flow.producers.get(codes)
        if quantizer := self._quantizer(codes):
            return self._before_rounding(quantizer, reader)
        if maker and maker.kind == "transpose" and (table := self._transposed_table(maker, reader)):
            return self.op("transpose", table, **maker.attrs)
        is_stored = flow.fixed.issuperset(filter(None, (codes, *reader.inputs[1:])))
        if maker and maker.kind in _MOVES and self._is_uniform(reader) and (not is_stored or maker.kind == "transpose"):
            moved = data_inputs(maker)[maker.kind == "where" :][: 1 if maker.kind == "gather" else None]
            operands = [self._real(name, reader) if name in moved else name or None for name in maker.inputs]
            return self.ops(maker.kind, *operands, outputs=len(maker.outputs), **maker.attrs)[
                maker.outputs.index(codes)
            ]
        if is_stored:
            array = self._computed(reader, {0: self.data(codes)})
            return self._weight(codes, array) if array.ndim else self.constant(array)
        return self.op("dequantize", codes, *(name or None for name in reader.inputs[1:]), **reader.attrs)

    def _is_uniform(self, reader: Op) -> bool:
        shape = self.flow.shape(reader.inputs[1])
        return shape is not None and all(n == 1 for n in shape)

    def _before_rounding(self, quantizer: Op, reader: Op) -> str:
        x = quantizer.inputs[0]
        if quantizer.kind == "dynamic_quantize" or not self.flow.fixed >= {quantizer.inputs[1], reader.inputs[1]}:
            return x
        scale, read_scale = self.data(quantizer.inputs[1]), self.data(reader.inputs[1])
        if scale.size != 1 or read_scale.size != 1:
            return x
        if x not in self.flow.fixed:
            x = self._saturated(quantizer, float(scale.item()))
        ratio = float(read_scale.item()) / float(scale.item())
        return x if abs(ratio - 1) < 1e-6 else self.op("affine", x, scale=ratio)

    def _saturated(self, quantizer: Op, scale: float) -> str:
        """Quantisers delete a relu or a clip whose work the range of the codes does, so it has to come back.

        A range that starts at 0 stands for a relu. One whose length is a whole number, such as 6, stands for a clip.
        """
        x, zero = quantizer.inputs[0], (*quantizer.inputs, "")[2]
        maker = self.flow.producers.get(x)
        dtype = self.flow.types[quantizer.outputs[0]].dtype
        if maker is None or maker.kind in _NEVER_NEGATIVE or dtype is None or not dtype.endswith(("int8", "int16")):
            return x
        limits = np.iinfo(dtype)
        offset = int(self.data(zero).item()) if zero in self.flow.fixed else 0
        length, low = (limits.max - limits.min) * scale, (limits.min - offset) * scale
        if round(length) and abs(length / round(length) - 1) < 1e-6:
            low = round(low * 2) / 2 if abs(round(low * 2) / 2 - low) <= scale else low
            return self.op("clip", x, self.scalar(low, x), self.scalar(low + round(length), x))
        return self.op("relu", x) if offset == limits.min else x

    def _transposed_table(self, transpose: Op, reader: Op) -> str | None:
        """The table behind a tied weight, which has a scale for each of the table's rows."""
        codes, scales = transpose.inputs[0], reader.inputs[1]
        is_read = any(
            (rows := scaled_rows(self.flow, op)) and rows[:2] == (codes, scales) for op in self.flow.program.ops
        )
        return self._table(codes, scales) if is_read else None

    def _table(self, codes: str, scales: str) -> str:
        if (codes, scales) not in self._floats:
            factors = self.data(scales)
            self._floats[codes, scales] = self._weight(codes, self.data(codes).astype(factors.dtype) * factors[:, None])
        return self._floats[codes, scales]

    def _computed(self, op: Op, operands: dict[int, np.ndarray]) -> np.ndarray:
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

    def _drop_copies(self) -> None:
        """Let the readers of a replaced value read its replacement, unless the value is an output."""
        old, ops = set(map(id, self.flow.program.ops)), []
        alias: dict[str, str] = {}
        for op in self._ops:
            is_copy = op.kind == "identity" and id(op) not in old and op.outputs[0] not in self.flow.outputs
            op = replace(op, inputs=tuple(alias.get(name, name) for name in op.inputs))
            if is_copy:
                alias[op.outputs[0]] = op.inputs[0]
            else:
                ops.append(op)
        self._ops = ops
