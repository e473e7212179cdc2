"""On a CPU, arithmetic in float16 and bfloat16 is done in float32. Only casts, and leaving a program, round."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from graphrt.ir import Op, Program
from graphrt.ir.facts import Fact
from graphrt.ir.inference import Inference, infer, results_of
from graphrt.ir.schema import SIGNATURES
from graphrt.passes.rewrite import Rewrite

HALVES = ("float16", "bfloat16")

_MOVES = {
    *("identity", "stop_gradient", "reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose", "move_axis"),
    *("expand", "tile", "slice", "split", "unstack", "concat", "stack", "flip", "gather", "gather_nd", "shape", "size"),
    *("gather_elements", "split_heads"),
}
"""These give the same in either width, so they take their operands as they are. So a table of weights stays narrow."""
_CONVERSIONS = {
    "cast",
    "cast_like",
    "saturating_cast",
    "bitcast",
    "quantize",
    "dynamic_quantize",
    "pack",
    "finite_limit",
}
_MIX_FLOATS = {"pow", "batch_norm", "group_norm", "layer_norm", "rms_norm", "linear_attention"}
"""Any other op is left to judge for itself whether floats of two dtypes are an error."""


def has_halves(program: Program) -> bool:
    declared = (item.type.dtype for items in (program.inputs, program.params) for item in items)
    made = (op.attrs["value"].dtype if op.kind == "constant" else op.attrs.get("dtype") for op in program.walk())
    return any(dtype in HALVES for dtypes in (declared, made) for dtype in dtypes)


def widen_halves(program: Program, opaque: Collection[str] = ()) -> Program:
    """Run each op on float32 copies of its 16-bit operands, if its rule says that it then gives float32 for 16 bits.

    A result is rounded only for the readers that need its declared dtype: an output, a cast to anything but float32,
    control flow, a sequence, and a user's kernel.
    """
    return program if "cast" in opaque else _Widening(infer(program, opaque), opaque).finish()


class _Widening:
    def __init__(self, inference: Inference, opaque: Collection[str]) -> None:
        self.inference, self.facts, self.new = inference, inference.facts, Rewrite(inference.program, opaque)
        self.wide: dict[str, str] = {}  # The float32 form of a 16-bit value.
        self.computed_wide: set[str] = set()
        self.rounded: set[str] = set()  # Those of them that have been defined in their own dtype too.

    def finish(self) -> Program:
        for op in self.inference.program.ops:
            self.new.origin = op.origin
            if self._takes_wide(op):
                self._widen(op)
            else:
                self._keep(op)
        for output in self.inference.program.outputs:
            self._round(output.value)
        return self.new.finish()

    def _is_half(self, name: str) -> bool:
        return bool(name) and self.facts[name].dtype in HALVES

    def _takes_wide(self, op: Op) -> bool:
        signature, halves = SIGNATURES[op.kind], list(filter(self._is_half, op.inputs))
        if not halves or op.kind in self.new.opaque or signature.context or signature.effects or signature.random:
            return False
        if op.kind in _CONVERSIONS:
            return op.kind in ("cast", "cast_like") and all(self._dtype(name) == "float32" for name in op.outputs)
        if op.kind in _MOVES and self.computed_wide.isdisjoint(halves):
            return False
        roles = dict(zip(op.inputs, signature.roles(len(op.inputs)), strict=True))
        if any(roles[name] == "host" for name in halves):
            return False
        dtypes = {self._dtype(name) for name, role in roles.items() if name and role == "array"}
        if None in dtypes or (sum("float" in str(dtype) for dtype in dtypes) > 1 and op.kind not in _MIX_FLOATS):
            return False
        return self._follows(op, results_of(op.kind, op.attrs, [self._wide_fact(name) for name in op.inputs]))

    def _follows(self, op: Op, results: Sequence[Fact]) -> bool:
        wanted = [(at, "float32" if self._is_half(n) else self._dtype(n)) for at, n in enumerate(op.outputs) if n]
        return all(dtype and at < len(results) and results[at].dtype == dtype for at, dtype in wanted)

    def _dtype(self, name: str) -> str | None:
        return self.facts[name].dtype if name else None

    def _wide_fact(self, name: str) -> Any:
        return replace(self.facts[name], dtype="float32") if self._is_half(name) else self.facts.get(name)

    def _widen(self, op: Op) -> None:
        for name in filter(self._is_half, op.inputs):
            if name not in self.wide:
                self.wide[name] = self.new.add("cast", name, dtype="float32")
        results = {name: self.new.fresh() for name in filter(self._is_half, op.outputs)}
        self.wide.update(results)
        self.computed_wide.update(results)
        inputs, outputs = (tuple(self.wide.get(name, name) for name in names) for names in (op.inputs, op.outputs))
        self.new.keep(replace(op, inputs=inputs, outputs=outputs))

    def _keep(self, op: Op) -> None:
        for name in op.inputs:
            self._round(name)
        names = [name for name, value in op.attrs.items() if isinstance(value, Program)]
        if names and op.kind not in self.new.opaque:
            inner = {name: _Widening(self.inference.inner(op, name), self.new.opaque).finish() for name in names}
            op = replace(op, attrs={**op.attrs, **inner})
        self.new.keep(op)

    def _round(self, name: str) -> None:
        if name in self.computed_wide and name not in self.rounded:
            self.rounded.add(name)
            self.new.keep(Op("cast", (self.wide[name],), (name,), {"dtype": self._dtype(name)}, self.new.origin))
