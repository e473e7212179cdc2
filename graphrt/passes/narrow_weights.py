"""For the direct executor: let products keep their weights in 16 bits."""

from collections.abc import Collection
from dataclasses import replace

from graphrt.cpu.emitted.epilogue import FLOAT_PRODUCTS
from graphrt.ir import Input, Op, Program
from graphrt.ir.facts import Shape
from graphrt.ir.inference import Inference, infer
from graphrt.ir.schema import SIGNATURES
from graphrt.passes.epilogues import fused
from graphrt.passes.halves import HALVES, has_halves
from graphrt.passes.hoist import fixed_arguments
from graphrt.passes.prune import prune
from graphrt.passes.rewrite import Rewrite

_LEAST_ROUNDED = 64  # Inputs and outputs. A narrower product waits for memory, so rounding would add only error.


def narrow_weights(program: Program, opaque: Collection[str], rounds: bool) -> Program:
    """Move the cast that widens a product's weights into its `_fused` op, where the kernel does it as it reads them.

    With `rounds`, both operands of a product with wide weights are also rounded to bfloat16 there.
    """
    if "cast" in opaque or not (rounds or has_halves(program)):
        return program
    return _Narrowing(infer(program, opaque), opaque, rounds, {param.name for param in program.params}).finish()


class _Narrowing:
    def __init__(self, inference: Inference, opaque: Collection[str], rounds: bool, fixed: set[str]) -> None:
        self.inference, self.facts, self.new = inference, inference.facts, Rewrite(inference.program, opaque)
        self.rounds, self.fixed = rounds, fixed | {""}
        self.narrow: dict[str, tuple[str, str]] = {}  # For widened weights: their 16-bit form, and its dtype.

    def finish(self) -> Program:
        for op in self.inference.program.ops:
            self.new.origin = op.origin
            self.new.keep(op if op.kind in self.new.opaque else self._visit(op))
        program = self.new.finish()
        return replace(program, ops=prune(program).ops)

    def _visit(self, op: Op) -> Op:
        if op.kind != "_fused" and SIGNATURES[op.kind].context:
            return self._with_subprograms(op)
        if self.fixed.issuperset(op.inputs):
            self.fixed.update(op.outputs)
            self._follow(op)
        elif op.kind == "gather" and op.inputs[0] in self.narrow:
            rows = self.new.add("gather", self.narrow[op.inputs[0]][0], op.inputs[1], **op.attrs)
            return Op("cast", (rows,), op.outputs, {"dtype": "float32"}, op.origin)
        elif op.kind == "_fused" or (op.kind in FLOAT_PRODUCTS and op.attrs.get("layout", "nchw") == "nchw"):
            return self._product(op)
        return op

    def _with_subprograms(self, op: Op) -> Op:
        """A gradient's sub-program runs under JAX."""
        attrs = dict(op.attrs)
        for name, inner in op.attrs.items():
            if isinstance(inner, Program) and op.kind != "run_program_grad":
                fixed = fixed_arguments(op, inner, self.fixed)
                attrs[name] = _Narrowing(self.inference.inner(op, name), self.new.opaque, self.rounds, fixed).finish()
        return replace(op, attrs=attrs)

    def _follow(self, op: Op) -> None:
        """Moving widened weights gives the same as widening moved ones."""
        if op.kind == "cast" and op.attrs["dtype"] == "float32" and (dtype := self.facts[op.inputs[0]].dtype) in HALVES:
            self.narrow[op.outputs[0]] = op.inputs[0], dtype
        elif op.kind in ("concat", "transpose", "reshape"):
            count = len(op.inputs) if op.kind == "concat" else 1
            parts = [self.narrow.get(name, ("", "")) for name in op.inputs[:count]]
            if len(dtypes := {dtype for _, dtype in parts}) == 1 and "" not in dtypes:
                moved = self.new.add(op.kind, *(name for name, _ in parts), *op.inputs[count:], **op.attrs)
                self.narrow[op.outputs[0]] = moved, dtypes.pop()

    def _product(self, op: Op) -> Op:
        head = op.attrs["body"].ops[0] if op.kind == "_fused" else op
        if head.kind not in FLOAT_PRODUCTS or head.attrs.get("transpose_a"):
            return op
        x, w = head.inputs[:2]
        shape: Shape = self.facts[w].shape or ()
        groups = head.attrs.get("groups", 1)
        if x in self.fixed or w not in self.fixed or self.facts[w].dtype != "float32" or op.inputs.count(w) > 1:
            return op
        if len(shape) < 2 or (len(shape) > 2 if head.kind == "matmul" else groups > 1 and shape[1] == 1):
            return op
        stored, form = self.narrow.get(w, (w, "float32"))
        is_wide = all(type(n) is int and n >= _LEAST_ROUNDED for n in shape[:2])
        if self.rounds and is_wide and groups == 1 and head.kind != "conv_transpose":
            form = "rounded"
        return op if form == "float32" else self._with_casts(op if head is not op else fused([op], False), stored, form)

    def _with_casts(self, op: Op, stored: str, form: str) -> Op:
        body = op.attrs["body"]
        casts: list[Op] = []

        def through(name: str, *dtypes: str) -> str:
            for dtype in dtypes:
                casts.append(Op("cast", (name,), (name := f"%cast{len(casts)}",), {"dtype": dtype}, op.origin))
            return name

        head, rounding = body.ops[0], ["bfloat16"] * (form == "rounded")
        x = through(head.inputs[0], *rounding, "float32") if rounding else head.inputs[0]
        w = through("%weights", *rounding, "float32")
        inputs = (body.inputs[0], Input("%weights", body.inputs[1].type), *body.inputs[2:])
        ops = (*casts, replace(head, inputs=(x, w, *head.inputs[2:])), *body.ops[1:])
        attrs = {**op.attrs, "body": replace(body, inputs=inputs, ops=ops), "weights": form}
        return replace(op, inputs=(op.inputs[0], stored, *op.inputs[2:]), attrs=attrs)
