"""The order of the passes, for each executor and target. None needs an input's shape, and each is linear in the ops."""

from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program, verify
from graphrt.ir.claims import Held
from graphrt.ir.driver import rewrite
from graphrt.ir.dtypes import HALVES
from graphrt.ir.graph import Graph


class Goal(NamedTuple):
    """How a program will be run."""

    executor: str = "compiled"
    target: str = "cpu"
    optimize: bool = True
    precision: str = "float32"
    differentiated: bool = False
    packs: bool = True  # What depends only on the parameters will be computed ahead, on one CPU.


class Pass(NamedTuple):
    """A function of a graph in this package. Its module is imported only for a program with one of the ops `needs`."""

    name: str
    needs: Collection[str] = ()
    options: Mapping[str, Any] = {}

    def run(self, g: Graph) -> None:
        module, _, function = self.name.rpartition(".")
        getattr(import_module(f"{__package__}.{module}"), function)(g, **self.options)


Watch = Callable[[Pass, Graph], None]

_SLOPES = [
    Pass("straight_through.pass_through_rounding", ("quantize", "dynamic_quantize")),
    Pass("slopes.mend_angles", ("atan",)),
    Pass("slopes.guard_branches", ("where",)),
]
_PHASES = [Pass("phases.mend_phases", ("stft", "dft"))]
FUSE = [Pass("tidy.tidy"), Pass("fusion.formulas.fuse")]
_FUSE_ELSEWHERE = [Pass("tidy.tidy"), Pass("fusion.formulas.fuse", options={"halves": True})]
FUSE_DIRECT = [
    Pass("tidy.tidy", options={"direct": True}),
    Pass("fusion.integers.use_integer_products", ("dequantize", "integer_matmul", "integer_conv")),
    Pass("fusion.blocks.use_block_products", ("dequantize_packed", "dequantize_gguf")),
    Pass("fusion.einsums.use_products", ("einsum",)),
    Pass("fusion.formulas.fuse", options={"direct": True}),
    Pass("fusion.decoders.share_heads", ("expand",)),
    Pass("fusion.siblings.merge_siblings", ("matmul",)),
]
"""With what pays only where ops run one by one."""


def mends(goal: Goal, inside: Collection[str]) -> list[Pass]:
    """What right results and gradients need. `inside` are the kinds of the ops around a sub-program."""
    return (_SLOPES if goal.differentiated or "run_program_grad" in inside else []) + _PHASES


def preparations(goal: Goal, kinds: set[str], dtypes: set[str]) -> list[Pass]:
    """What must be done around a sub-program before that is optimised. `kinds` are those of the whole program."""
    if (goal.executor, goal.target, goal.optimize) != ("direct", "cpu", True):
        return []
    loops = [Pass("tidy.tidy"), Pass("captures.free_loops", ("loop",))] * ("loop" in kinds)
    return loops + [Pass("captures.pass_codes")] * ("int8" in dtypes and not kinds.isdisjoint(("if", "loop", "scan")))


def optimisations(goal: Goal, inside: Collection[str], dtypes: set[str]) -> list[Pass]:
    """`dtypes` are those that the program declares or makes."""
    halves = not dtypes.isdisjoint(HALVES)
    if goal.target != "cpu":
        return _FUSE_ELSEWHERE * goal.optimize + [Pass("halves.widen_halves", options={"sums_only": True})] * halves
    # Fusions allow for how a formula's numbers were rounded, so they also come before the widening.
    first = [*FUSE * goal.optimize, Pass("halves.widen_halves")] if halves else []
    rounds = goal.precision == "bfloat16"
    if not goal.optimize:
        return first
    if goal.executor == "compiled":
        products = Pass("products.lower_products", options={"half": rounds, "packs": goal.packs and not inside})
        hidden = [Pass("products.narrow_hidden_layers")] * rounds
        return [*first, *FUSE, products, Pass("layout.keep_channels_last"), *hidden, Pass("products.use_twins")]
    if "run_program_grad" in inside:  # That runs under JAX.
        return [*first, *FUSE]
    codes = [Pass("fusion.int8_weights.factor_out_scales")] * ("int8" in dtypes)
    narrow = [Pass("narrow_weights.narrow_weights", options={"rounds": rounds})] if rounds or halves or codes else []
    joins = [Pass("separable.join_separable", ("conv", "integer_conv")), Pass("concats.join_concats", ("conv",))]
    stored = [Pass("narrow_activations.narrow_activations")] * rounds
    return [*first, *FUSE_DIRECT, *codes, Pass("epilogues.attach_epilogues"), *narrow, *joins, *stored]


def optimize(program: Program, goal: Goal, held: Held | None = None, watch: Watch | None = None) -> Program:
    """A program with the same arguments and outputs, for `goal`. Inner values may lose their names.

    The ops that are `held` for a user's kernel get exactly the operands that they had. `watch` sees each pass's result.
    """
    if goal.precision == "bfloat16" and goal.target != "cpu":
        raise GraphrtError(f"precision='bfloat16' is for the CPU, not for {goal.target!r}. On a GPU, use 'tf32'.")
    ops = [*program.walk()]
    result, kinds, dtypes = program, {op.kind for op in ops}, _dtypes(program, ops)
    if any(not kinds.isdisjoint(item.needs) for item in mends(goal, kinds)):  # A user's kernel needs them too.
        result = run(result, lambda g: mends(goal, g.inside), None, watch)
    if prepare := preparations(goal, kinds, dtypes):
        result = run(result, lambda _: prepare, held, watch)
    if optimisations(goal, (), dtypes):
        result = run(result, lambda g: optimisations(goal, g.inside, dtypes), held, watch)
    if goal.executor == "compiled" and not watch:  # Verifying takes as long as a pass, so the direct executor does not.
        try:
            verify(result)
        except GraphrtError:
            optimize(program, goal, held, verifying)
            raise
    return result


def run(
    program: Program, passes: Callable[[Graph], list[Pass]], held: Held | None = None, watch: Watch | None = None
) -> Program:
    """Take the program, and each sub-program, through the passes that `passes` lists for its graph."""

    def change(g: Graph) -> None:
        kinds = {op.kind for op in g.program.ops}
        for item in passes(g):
            if not item.needs or not kinds.isdisjoint(item.needs):
                item.run(g)
                if watch:
                    watch(item, g)

    return rewrite(program, change, held)


def verifying(item: Pass, g: Graph) -> None:
    try:
        g.build()
    except GraphrtError as error:
        raise GraphrtError(f"The pass {item.name} broke the program, so please report this: {error}") from error


def _dtypes(program: Program, ops: list[Op]) -> set[Any]:
    declared = {item.type.dtype for items in (program.inputs, program.params) for item in items}
    made = {op.attrs["value"].dtype if op.kind == "constant" else op.attrs.get("dtype") for op in ops}
    return declared | made
