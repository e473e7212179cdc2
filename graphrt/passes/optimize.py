"""The optimiser: a pure rewrite, linear in the number of ops, that does not depend on the shapes of the inputs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program, verify
from graphrt.ir.inference import infer
from graphrt.passes.epilogues import attach_epilogues
from graphrt.passes.fuse import fuse
from graphrt.passes.layout import keep_channels_last
from graphrt.passes.narrow_weights import narrow_weights
from graphrt.passes.products import lower_products, use_twins
from graphrt.passes.prune import prune


def optimize(
    program: Program, *, target: str, precision: str = "float32", opaque: Collection[str] = (), packs: bool = True
) -> Program:
    """A program with the same arguments and outputs that runs faster on `target`. Inner values lose their names.

    Ops of the kinds in `opaque` have a user's kernel, and get exactly the operands that they had. `packs` says that
    what depends only on the parameters will be computed ahead, on one CPU.
    """
    if target != "cpu":
        if precision == "bfloat16":
            raise GraphrtError(f"precision='bfloat16' is for the CPU, not for {target!r}. On a GPU, use 'tf32'.")
        return program
    stages = {"fuse": (program := fuse(program, opaque))}
    stages["lower_products"] = program = lower_products(infer(program, opaque), opaque, precision == "bfloat16", packs)
    stages["keep_channels_last"] = program = _channels_last(program, opaque)
    if _fault(program):  # Verifying takes as long as a pass, so the others are checked only now.
        name = next(name for name, stage in stages.items() if _fault(stage))
        raise GraphrtError(f"The pass {name} broke the program, so please report this: {_fault(stages[name])}")
    return program


def _channels_last(program: Program, opaque: Collection[str]) -> Program:
    again = partial(_channels_last, opaque=opaque)
    new = keep_channels_last(replace(program, ops=tuple(_with_subprograms(op, again) for op in program.ops)), opaque)
    return use_twins(replace(new, ops=prune(new).ops), opaque)


def optimize_for_direct(program: Program, opaque: Collection[str] = (), precision: str = "float32") -> Program:
    """`optimize` for the direct executor, whose kernels see to layouts and packing themselves."""
    fused = attach_epilogues(fuse(program, opaque, direct=True), opaque)
    return narrow_weights(fused, opaque, precision == "bfloat16")


def _fault(program: Program) -> GraphrtError | None:
    try:
        verify(program)
    except GraphrtError as error:
        return error
    return None


def _with_subprograms(op: Op, change: Callable[[Program], Program]) -> Op:
    changed = {name: change(value) for name, value in op.attrs.items() if isinstance(value, Program)}
    return replace(op, attrs={**op.attrs, **changed}) if changed else op
