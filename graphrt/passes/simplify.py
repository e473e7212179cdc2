"""Remove ops that change nothing, so that later passes see what each value really is."""

from collections.abc import Collection

from graphrt.ir import Program
from graphrt.passes.rewrite import Rewrite


def drop_identities(program: Program, opaque: Collection[str]) -> Program:
    """Readers of an `identity` read its operand."""
    new = Rewrite(program, opaque)
    for op in program.ops:
        if op.kind == "identity" and op.kind not in opaque and op.outputs and op.outputs[0]:
            new.alias[op.outputs[0]] = new.alias.get(op.inputs[0], op.inputs[0])
        else:
            new.keep(op)
    return new.finish()
