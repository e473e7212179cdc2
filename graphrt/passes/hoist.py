"""Take the work that depends only on parameters out of a program, so that it can be done once."""

from collections.abc import Container

from graphrt.ir import Input, Op, Output, Program, TensorType
from graphrt.ir.schema import SIGNATURES, first_passed_on
from graphrt.passes.prune import prune

_VIEWS = frozenset({"identity", "reshape", "squeeze", "unsqueeze", "flatten", "expand"})  # Free; hoisting would copy.


def hoist(program: Program) -> tuple[Program, Program]:
    """Split into (prepare, main): `prepare` maps parameters to values that `main` takes as further inputs.

    A pure op whose operands come only from parameters and constants gives the same result on every run. Ops on
    constants and on shapes stay in both halves, where they fold.
    """
    weights = {param.name for param in program.params}
    fixed, main = set(weights), []
    hoisted: list[str] = []
    for op in program.ops:
        signature = SIGNATURES[op.kind]
        results = [name for name in op.outputs if name]
        if not (signature.context or signature.effects) and all(name in fixed for name in op.inputs if name):
            fixed.update(results)
            roles = signature.roles(len(op.inputs))
            if any(name in weights and role != "shaped" for name, role in zip(op.inputs, roles, strict=True)):
                weights.update(results)
                if op.kind not in _VIEWS:
                    hoisted += results
                    continue
        main.append(op)
    inputs = program.inputs + tuple(Input(name, TensorType()) for name in hoisted)
    rest = prune(Program(inputs, program.params, tuple(main), program.outputs))
    used = set(rest.arguments)
    pure = tuple(op for op in program.ops if not fixed.isdisjoint(op.outputs))
    outputs = tuple(Output(name, name) for name in hoisted if name in used)
    return prune(Program((), program.params, pure, outputs)), rest


def fixed_arguments(op: Op, inner: Program, fixed: Container[str]) -> set[str]:
    """The arguments of the sub-program `inner` for which `op` passes on one of the `fixed` values."""
    pairs = zip(reversed(inner.arguments), reversed(op.inputs[first_passed_on(op) :]), strict=False)
    return {argument for argument, operand in pairs if operand in fixed}
