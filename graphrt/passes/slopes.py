"""Make a program ready to be differentiated. No value changes: these rewrites only mend gradients.

Exporters take an op apart into steps whose gradients may be 0 or NaN where that of the whole is neither.
"""

from collections.abc import Collection
from dataclasses import replace

from graphrt.ir import Op, Program
from graphrt.ir.schema import SIGNATURES
from graphrt.passes.prune import prune
from graphrt.passes.rewrite import Rewrite
from graphrt.passes.straight_through import QUANTIZERS, pass_through_rounding

_SINGULAR = {
    *("div", "pow", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10"),
    *("asin", "acos", "acosh", "atanh", "sinh", "cosh", "erfinv", "lgamma", "digamma"),
}
"""Their slope can be infinite or NaN at a finite operand."""
_REGULAR = {"add", "sub", "mul", "neg", "abs", "affine", "identity", "cast", "sin", "cos", "tanh", "maximum", "minimum"}
_LONGEST_BRANCH = 6  # Ops, from a singular one to the `where`.


def mend_gradients(program: Program, opaque: Collection[str], differentiated: bool) -> Program:
    """Mend `program` if it is `differentiated`, and in any case the programs of its `run_program_grad` ops."""
    if not differentiated and all(op.kind != "run_program_grad" for op in program.walk()):
        return program
    if any(op.subprograms for op in program.ops):
        ops = (_with_mended(op, opaque, differentiated or op.kind == "run_program_grad") for op in program.ops)
        program = replace(program, ops=tuple(ops))
    if not differentiated:
        return program
    for kinds, rewrite in ((QUANTIZERS, pass_through_rounding), ({"atan"}, _mend_angles), ({"where"}, _guard_branches)):
        if any(op.kind in kinds for op in program.ops):
            new = rewrite(program, opaque)
            program = replace(new, ops=prune(new).ops)
    return program


def _with_mended(op: Op, opaque: Collection[str], differentiated: bool) -> Op:
    inner = {name: value for name, value in op.attrs.items() if isinstance(value, Program)}
    mended = {name: mend_gradients(value, opaque, differentiated) for name, value in inner.items()}
    return replace(op, attrs={**op.attrs, **mended}) if mended else op


def _mend_angles(program: Program, opaque: Collection[str]) -> Program:
    """atan(y / x) differs from atan2(y, x) by a constant. Only the second has a gradient where x is 0."""
    new = Rewrite(program, opaque)
    for op in program.ops:
        new.origin = op.origin
        new.keep(op)
        if op.kind == "atan" and op.kind not in opaque and (ratio := new.producer(op.inputs[0], "div")):
            new.alias[op.outputs[0]] = new.add("_graft", op.outputs[0], new.add("atan2", *ratio.inputs, **ratio.attrs))
    return new.finish()


def _guard_branches(program: Program, opaque: Collection[str]) -> Program:
    """Keep the branch that a `where` does not take out of the gradient, as in where(x == 0, 1, sin(x) / x).

    That branch gets a cotangent of 0, but 0 times an infinite slope is NaN. So its elementwise ops are repeated on
    operands whose gradient is cut off, element by element, where the branch is not taken.
    """
    new, varying = Rewrite(program, opaque), _varying(program)

    def is_singular(name: str, depth: int) -> bool:
        op = new.producer(name, *_SINGULAR, *_REGULAR) if depth and name in varying else None
        if op is None or op.attrs.get("axis", -1) != -1:
            return False
        if op.kind in _SINGULAR and (op.kind != "div" or op.inputs[1] in varying):
            return True
        return any(is_singular(operand, depth - 1) for operand in op.inputs)

    def guarded(name: str, depth: int, condition: str, taken_if: bool) -> str:
        if name not in varying:
            return name
        if is_singular(name, depth) and (op := new.producer(name, *_SINGULAR, *_REGULAR)):
            return new.add(op.kind, *(guarded(item, depth - 1, condition, taken_if) for item in op.inputs), **op.attrs)
        pair = name, new.add("stop_gradient", name)
        return new.add("where", condition, *(pair if taken_if else pair[::-1]))

    for op in program.ops:
        new.origin = op.origin
        if op.kind == "where" and op.kind not in opaque:
            condition, *branches = op.inputs
            for index, name in enumerate(branches):
                if is_singular(name, _LONGEST_BRANCH):
                    branches[index] = guarded(name, _LONGEST_BRANCH, condition, index == 0)
            op = replace(op, inputs=(condition, *branches))
        new.keep(op)
    return new.finish()


def _varying(program: Program) -> set[str]:
    """The values that depend on the data of an input or a parameter."""
    varying = set(program.arguments)
    for op in program.ops:
        roles = SIGNATURES[op.kind].roles(len(op.inputs))
        if any(role == "array" and name in varying for name, role in zip(op.inputs, roles, strict=True)):
            varying.update(op.outputs)
    return varying
