"""Store a model's weights as small integers, in the forms that onnxruntime's quantisers write."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphrt.edit.calibration import ranges_of
from graphrt.edit.codes import BLOCK, activation_range, in_blocks, scales_without_saturation, symmetric
from graphrt.edit.draft import Draft, require_model
from graphrt.edit.folding import with_folded_convolutions
from graphrt.edit.schemes import scheme_of
from graphrt.errors import GraphrtError
from graphrt.ir import Op
from graphrt.ir.schema import attributes_of
from graphrt.model import Model
from graphrt.passes.flow import Flow

_CONVOLUTIONS = ("conv", "conv_transpose")
_SMALLEST_TABLE_ROW = 8  # A shorter row would not be smaller with its scale.


def quantize(model: Model, kind: str = "int8", calibration: Iterable[Any] | None = None) -> Model:
    """A model whose matrices, convolution kernels and embedding tables are integers.

    "int8" multiplies matrices in integers. It finds the range of each operand as it runs, or with `calibration`, a few
    batches of typical inputs, ahead of time; then convolutions run in integers too. "int4" stores matrices in blocks
    of 32 four-bit codes, and multiplies in floats.
    """
    require_model(model)
    if not isinstance(kind, str) or kind not in ("int8", "int4"):
        raise GraphrtError(f"A model is quantised to 'int8' or 'int4', not to {kind!r}.")
    if kind == "int4" and calibration is not None:
        raise GraphrtError("int4 rounds only weights, so it takes no calibration. Leave that out, or choose int8.")
    if scheme := scheme_of(model.program):
        raise GraphrtError(f"The model is quantised already ({scheme}). Dequantize it first.")
    draft = _Integers(model if calibration is None else with_folded_convolutions(model))
    if not draft.layers:
        dtypes = sorted({str(param.type.dtype) for param in model.program.params})
        raise GraphrtError(
            "There is nothing to quantise: outside branches and loops, no product, convolution or lookup has stored "
            f"float32 weights. The model has {'weights of ' + ' and '.join(dtypes) if dtypes else 'no weights'}."
        )
    return draft.rewrite(kind) if calibration is None else draft.rewrite_calibrated(calibration)


def _weight_of(flow: Flow, op: Op) -> str | None:
    """The operand of `op` that is worth storing as integers."""
    if op.kind not in ("matmul", "gather", *_CONVOLUTIONS):
        return None
    name, other = op.inputs[1::-1] if op.kind != "gather" else op.inputs
    shape = flow.shape(name) or ()
    if name not in flow.fixed or flow.types[name].dtype != "float32" or not all(shape):
        return None
    if op.kind == "gather":
        is_table = len(shape) == 2 and not op.attrs.get("axis") and int(shape[1] or 0) >= _SMALLEST_TABLE_ROW
        return name if is_table and (other not in flow.fixed or name in flow.params) else None
    if other in flow.fixed or op.attrs.get("transpose_a"):
        return None
    return name if len(shape) == 2 or op.kind != "matmul" else None


class _Integers(Draft):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        weights = ((op, _weight_of(self.flow, op)) for op in self.flow.program.ops)
        self.layers = {id(op): op for op, name in weights if name and np.isfinite(self.data(name)).all()}
        self._stored: dict[tuple[Any, ...], tuple[str, ...]] = {}
        self._rounded: dict[str, tuple[str, ...]] = {}
        self._tables = {self._behind(op.inputs[0])[0] for op in self.layers.values() if op.kind == "gather"}
        self._factors = {self._behind(op.inputs[1])[0] for op in self.layers.values() if op.kind == "matmul"}

    def rewrite(self, kind: str) -> Model:
        for op in self.flow.program.ops:
            self.origin = op.origin
            if id(op) not in self.layers:
                self.keep(op)
            elif op.kind == "gather":
                self._lookup(op)
            elif op.kind in _CONVOLUTIONS:
                # A depthwise kernel is a small part of a model's size, and would be a large part of its error.
                self.keep(op, None if self._is_depthwise(op) else {1: self._kernel(op)})
            elif kind == "int4":
                self._block_product(op)
            else:
                self._dynamic_product(op)
        return self.finish()

    def rewrite_calibrated(self, batches: Iterable[Any]) -> Model:
        """Put a quantize and a dequantize on each side of a layer, which runtimes join into one integer op."""
        products = [op for op in self.layers.values() if op.kind in ("matmul", "conv")]
        results = {self._activated(op) for op in products if op.kind == "conv"} - self.flow.outputs
        ranges = ranges_of(self.model, list(dict.fromkeys([*(op.inputs[0] for op in products), *results])), batches)
        for op in self.flow.program.ops:
            self.origin = op.origin
            operands = {i: self._pair(name, ranges)[0] for i, name in enumerate(op.inputs) if name in results}
            if id(op) not in self.layers:
                self.keep(op, operands)
            elif op.kind == "gather":
                self._lookup(op)
            elif op.kind == "conv_transpose":
                self.keep(op, operands | {1: self._kernel(op)})
            elif op.kind == "conv":
                x, x_scale = self._pair(op.inputs[0], ranges)
                self.keep(op, operands | {0: x} | self._kernel_and_bias(op, self.arrays[x_scale]))
            else:
                weight = self.op("dequantize", *self._matrix(op), axis=1)
                self.op("matmul", self._pair(op.inputs[0], ranges)[0], weight, name=op.outputs[0])
        return self.finish()

    def _activated(self, conv: Op) -> str:
        """A convolution's result after its relu or clip, which spares the codes a range that nobody reads."""
        activation = self.flow.only_reader(conv.outputs[0], "relu", "clip")
        return (activation or conv).outputs[0]

    def _is_depthwise(self, conv: Op) -> bool:
        return conv.attrs.get("groups", 1) > 1 and self.data(conv.inputs[1]).shape[1] == 1

    def _pair(self, name: str, ranges: dict[str, tuple[float, float]]) -> tuple[str, ...]:
        """The value after it is rounded to its range, and the scale."""
        if name not in self._rounded:
            scale, zero = self._keep_all(name, ("scale", "zero_point"), activation_range(*ranges[name]))
            self._rounded[name] = self.op("dequantize", self.op("quantize", name, scale, zero), scale, zero), scale
        return self._rounded[name]

    def _keep_all(self, stem: str, suffixes: Iterable[str], arrays: Iterable[np.ndarray]) -> tuple[str, ...]:
        pairs = zip(suffixes, arrays, strict=True)
        return tuple(self.store(f"{stem}_{suffix}", array, trainable=False) for suffix, array in pairs)

    def _behind(self, name: str) -> tuple[str, bool]:
        """The value that the matrix `name` is a copy of, and whether it is a transposed one."""
        flipped = False
        while (op := self.flow.producer(name, "identity", "transpose")) and len(self.flow.shape(name) or ()) == 2:
            name, flipped = op.inputs[0], flipped ^ (op.kind == "transpose" and op.attrs.get("perm") != (0, 1))
        return name, flipped

    def _codes(self, name: str, axis: int, flipped: bool = False) -> tuple[str, ...]:
        """int8 codes, and a scale for each position of `axis`. Layers that share a weight share these."""
        if (key := (name, axis, flipped)) not in self._stored:
            array = self.data(name).T if flipped else self.data(name)
            least = scales_without_saturation(np.moveaxis(array, axis, 0)) if name in self._factors else 0.0
            self._stored[key] = self._keep_all(self.root(name), ("quantized", "scale"), symmetric(array, axis, least))
        return self._stored[key]

    def _matrix(self, product: Op) -> tuple[str, ...]:
        """The codes of a product's weight as [in, out], and a scale for each column."""
        name, flipped = self._behind(product.inputs[1])
        flipped ^= attributes_of(product)["transpose_b"]
        if flipped and name in self._tables:  # A head that is tied to the embeddings.
            codes, scales = self._codes(name, 0)
            return self.op("transpose", codes, perm=(1, 0)), scales
        return self._codes(name, 1, flipped)

    def _lookup(self, gather: Op) -> None:
        """Only the rows that are looked up become floats."""
        name, flipped = self._behind(gather.inputs[0])
        rows, scales = (self.op("gather", table, gather.inputs[1]) for table in self._codes(name, 0, flipped))
        rows, scales = self.op("cast", rows, dtype="float32"), self.op("unsqueeze", scales, [-1])
        self.op("mul", rows, scales, name=gather.outputs[0])

    def _kernel(self, conv: Op) -> str:
        axis = int(conv.kind == "conv_transpose")
        return self.op("dequantize", *self._codes(conv.inputs[1], axis), axis=axis)

    def _kernel_and_bias(self, conv: Op, x_scale: np.ndarray) -> dict[int, str]:
        """The bias is added to the integer sums, so it has their scale, which must be coarse enough to hold it."""
        kernel, name = self.data(conv.inputs[1]), (*conv.inputs, "")[2]
        bias = self.data(name).astype(np.float64) if name in self.flow.fixed else 0.0
        rows = np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1)
        least = 0.0 if self._is_depthwise(conv) else scales_without_saturation(rows)
        codes, scales = symmetric(kernel, 0, np.maximum(least, np.abs(bias) / x_scale / 2**30))
        arrays = {1: (codes, scales)}
        if name in self.flow.fixed:
            arrays[2] = np.rint(bias / (scales * x_scale)).astype(np.int32), scales * x_scale
        stored = {i: self._keep_all(self.root(conv.inputs[i]), ("quantized", "scale"), arrays[i]) for i in arrays}
        return {i: self.op("dequantize", *names, axis=0) for i, names in stored.items()}

    def _dynamic_product(self, product: Op) -> None:
        x = product.inputs[0]
        if x not in self._rounded:
            self._rounded[x] = self.ops("dynamic_quantize", x, outputs=3)
        (x_codes, x_scale, x_zero), (codes, scales) = self._rounded[x], self._matrix(product)
        sums = self.op("cast", self.op("integer_matmul", x_codes, codes, x_zero), dtype="float32")
        self.op("mul", sums, self.op("mul", x_scale, scales), name=product.outputs[0])

    def _block_product(self, product: Op) -> None:
        name, flipped = self._behind(product.inputs[1])
        flipped ^= attributes_of(product)["transpose_b"]
        matrix = self.data(name) if flipped else self.data(name).T
        if (key := (name, "blocks", flipped)) not in self._stored:
            self._stored[key] = self._keep_all(self.root(name), ("Q4", "scales", "zero_points"), in_blocks(matrix))
        rows, columns = matrix.shape
        weight = self.op("dequantize_packed", *self._stored[key], rows=rows, columns=columns, bits=4, block_size=BLOCK)
        self.op("matmul", product.inputs[0], weight, transpose_b=True, name=product.outputs[0])
