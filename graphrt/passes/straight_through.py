"""Let gradients pass through quantisation, as if its rounding were not there.

Integers have no gradient. So each tensor of codes gets a shadow: the same numbers in float32, with the gradient of the
formula without its rounding. Ops on codes are repeated on their shadows, and where codes become floats again, the
result takes its gradient from there. Every value is still computed by its own op, so none changes.
"""

from collections.abc import Collection

import numpy as np

from graphrt.ir import Op, Program, Tensor, is_inexact
from graphrt.passes.rewrite import Rewrite

QUANTIZERS = frozenset({"quantize", "dynamic_quantize"})

_FIRST, _ALL = slice(0, 1), slice(None)
_ON_CODES = {
    **dict.fromkeys(("identity", "reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose"), _FIRST),
    **dict.fromkeys(("move_axis", "expand", "tile", "slice", "split", "unstack", "flip", "roll", "triangle"), _FIRST),
    **dict.fromkeys(("gather", "gather_elements", "gather_nd", "depth_to_space", "space_to_depth", "resize"), _FIRST),
    **dict.fromkeys(("max_pool", "global_pool", "reduce_max", "reduce_min", "reduce_sum", "reduce_mean"), _FIRST),
    **dict.fromkeys(("relu", "neg", "abs", "affine", "top_k"), _FIRST),
    **dict.fromkeys(("concat", "stack", "add", "sub", "mul", "maximum", "minimum", "clip", "matmul"), _ALL),
    **dict.fromkeys(("scatter_nd", "scatter_elements", "pad"), slice(0, 3, 2)),
    "where": slice(1, 3),
}
"""Ops that take codes and floats alike, and which of their operands have the result's dtype."""


def pass_through_rounding(program: Program, opaque: Collection[str]) -> Program:
    new = _Shadows(program, opaque)
    for op in program.ops:
        new.origin = op.origin
        new.keep(op)
        if op.outputs and (op.kind in QUANTIZERS or not new.shadows.keys().isdisjoint(op.inputs)):
            new.follow(op)
    return new.finish()


class _Shadows(Rewrite):
    def __init__(self, program: Program, opaque: Collection[str]) -> None:
        super().__init__(program, opaque)
        self.shadows: dict[str, str] = {}

    def follow(self, op: Op) -> None:
        kind, result = op.kind, op.outputs[0]
        operands = [self.shadows.get(name, name) for name in op.inputs]
        if kind == "quantize" and result:
            attrs = {name: op.attrs[name] for name in ("axis", "block_size") if name in op.attrs}
            self._shadow(result, self.add("_unrounded", result, *operands, **attrs))
        elif kind == "dynamic_quantize" and result:
            # The range follows `x` and so clips nothing. It stands for a constant, as in a static model.
            _, scale, zero = self.add_many(kind, 3, self.add("stop_gradient", op.inputs[0]))
            self.alias.update(dict.fromkeys(filter(None, op.outputs[1:2]), scale))
            self._shadow(result, self.add("_unrounded", result, operands[0], scale, zero, clips=False))
        elif kind in ("integer_matmul", "integer_conv"):
            self._product(op, *(*operands, "", "", "", "")[:6])
        elif kind == "dequantize":
            self._graft(result, self.add(kind, *operands, **op.attrs))
        elif kind == "cast" and op.attrs["dtype"] != "bool":
            (self._graft if is_inexact(op.attrs["dtype"]) else self._shadow)(result, operands[0])
        elif kind in ("cast_like", "saturating_cast") and op.inputs[0] in self.shadows:
            self._graft(result, operands[0])
        elif kind in _ON_CODES and not self.shadows.keys().isdisjoint(op.inputs[_ON_CODES[kind]]):
            operands, places = list(op.inputs), _ON_CODES[kind]
            operands[places] = [name and (self.shadows.get(name) or self._float(name)) for name in op.inputs[places]]
            results = self.add_many(kind, len(op.outputs), *operands, **op.attrs)
            for name, like in zip(op.outputs[: 1 if kind == "top_k" else None], results, strict=False):
                self._shadow(name, like)

    def _product(self, op: Op, x: str, w: str, x_zero: str, w_zero: str, *rest: str) -> None:
        """An integer product is the float product of its dequantised operands. `rest` is a bias, or two scales."""
        is_conv, scaled = op.kind == "integer_conv", all(rest)
        scales = rest if scaled else [self.add("constant", value=Tensor.of(np.float32(1)))] * 2
        x = self.add("dequantize", x, scales[0], x_zero, axis=-2, dtype="float32")
        w = self.add("dequantize", w, scales[1], w_zero, axis=0 if is_conv else -1, dtype="float32")
        y = (
            self.add("conv", x, w, rest[0] and self._float(rest[0]), **op.attrs)
            if is_conv
            else self.add("matmul", x, w)
        )
        (self._graft if scaled else self._shadow)(op.outputs[0], y)

    def _float(self, name: str) -> str:
        return self.add("cast", name, dtype="float32")

    def _shadow(self, name: str, like: str) -> None:
        if name:
            self.shadows[name] = self.add("_graft", self._float(name), like)

    def _graft(self, name: str, like: str) -> None:
        if name:
            self.alias[name] = self.add("_graft", name, like)
