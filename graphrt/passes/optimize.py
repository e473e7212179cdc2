"""The optimiser: a pure rewrite, linear in the number of ops, that does not depend on the shapes of the inputs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program, verify
from graphrt.passes.epilogues import attach_epilogues
from graphrt.passes.fences import place_fences
from graphrt.passes.fuse import fuse
from graphrt.passes.layout import keep_channels_last
from graphrt.passes.products import lower_products
from graphrt.passes.prune import prune


def optimize(
    program: Program, *, target: str, precision: str = "float32", opaque: Collection[str] = (), training: bool = False
) -> Program:
    """A program with the same arguments and outputs that runs faster on `target`. Inner values lose their names.

    Ops of the kinds in `opaque` have a user's kernel, and get exactly the operands that they had.
    """
    if target != "cpu":
        if precision == "bfloat16":
            raise GraphrtError(f"precision='bfloat16' is for the CPU, not for {target!r}. On a GPU, use 'tf32'.")
        return program
    return _for_cpu(fuse(program, opaque), precision, opaque, training)


def _for_cpu(program: Program, precision: str, opaque: Collection[str], training: bool) -> Program:
    again = partial(_for_cpu, precision=precision, opaque=opaque, training=training)
    program = replace(program, ops=tuple(_with_subprograms(op, again) for op in program.ops))
    passes = (
        partial(lower_products, half=precision == "bfloat16", training=training),
        keep_channels_last,
        place_fences,
    )
    stages = {"fuse": program}
    for rewrite in passes:
        program = replace(program, ops=prune(new := rewrite(program, opaque)).ops, outputs=new.outputs)
        stages[(rewrite.func if isinstance(rewrite, partial) else rewrite).__name__] = program
    if _fault(program):  # Verifying takes as long as a pass, so the others are checked only now.
        name = next(name for name, stage in stages.items() if _fault(stage))
        raise GraphrtError(f"The pass {name} broke the program, so please report this: {_fault(stages[name])}")
    return program


def optimize_for_direct(program: Program, opaque: Collection[str] = ()) -> Program:
    """`optimize` for the direct executor, whose kernels see to layouts and packing themselves."""
    return _with_epilogues(fuse(program, opaque, direct=True), opaque)


def _with_epilogues(program: Program, opaque: Collection[str]) -> Program:
    again = partial(_with_epilogues, opaque=opaque)
    return attach_epilogues(replace(program, ops=tuple(_with_subprograms(op, again) for op in program.ops)), opaque)


def _fault(program: Program) -> GraphrtError | None:
    try:
        verify(program)
    except GraphrtError as error:
        return error
    return None


def _with_subprograms(op: Op, change: Callable[[Program], Program]) -> Op:
    changed = {name: change(value) for name, value in op.attrs.items() if isinstance(value, Program)}
    return replace(op, attrs={**op.attrs, **changed}) if changed else op
