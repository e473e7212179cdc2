"""Give each product the elementwise ops that follow it, and join other elementwise ops into chains."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from graphrt.cpu.emitted.epilogue import INTEGER_PRODUCTS, MOST_STEPS, PRODUCTS, STEPS, STEPS_WITH_CONSTANTS
from graphrt.ir import Input, Op, Output, Program, TensorType
from graphrt.ir.schema import SIGNATURES
from graphrt.passes.exposure import inner_convolutions
from graphrt.passes.hoist import fixed_arguments

_OPEN = TensorType()


def attach_epilogues(program: Program, opaque: Collection[str]) -> Program:
    """Wrap each run of ops, in which every result has the next op as its only reader, into one `_fused` op.

    That op stands where the run's last one stood, so all that it reads is defined. Work on weights and on shapes is
    left alone, as it is not done in every run.
    """
    return _attached(program, opaque, {param.name for param in program.params})


def _attached(program: Program, opaque: Collection[str], weights: set[str]) -> Program:
    uses = Counter(name for op in program.ops for name in op.inputs)
    uses.update(output.value for output in program.outputs)
    fixed = {"", *weights}
    steady, twos = set(fixed), set[str]()
    runs: dict[str, tuple[int, list[Op]]] = {}  # By their last result, with where that is made.
    kept: list[Op | None] = list(program.ops)
    for position, op in enumerate(program.ops):
        if not SIGNATURES[op.kind].context and (op.kind in ("shape", "size") or steady.issuperset(op.inputs)):
            steady.update(op.outputs)
            fixed.update(op.outputs if fixed.issuperset(op.inputs) else ())
            if op.kind == "constant" and not op.attrs["value"].shape and op.attrs["value"].array == 2:
                twos.update(op.outputs)
        elif op.kind not in opaque and op.subprograms:
            kept[position] = _with_subprograms(op, opaque, fixed)
        elif op.kind in opaque or len(op.outputs) != 1 or not op.outputs[0]:
            continue
        elif op.kind in PRODUCTS and op.attrs.get("layout", "nchw") == "nchw":
            runs[op.outputs[0]] = position, [op]
        elif _is_step(op, fixed, twos) or _casts_sums(op, runs):
            ends = [name for name in op.inputs if name in runs and _extends(runs[name][1], op, uses[name])]
            run: list[Op] = []
            if ends:  # A product's result is the dearest to visit again, and else the latest is still in the cache.
                end, run = runs.pop(max(ends, key=lambda name: (runs[name][1][0].kind in PRODUCTS, runs[name][0])))
                kept[end] = None
            runs[op.outputs[0]] = position, [*run, op]
    inner = inner_convolutions(program, opaque)
    for position, run in runs.values():
        if len(run) > 1 or run[0].outputs[0] in inner:
            kept[position] = fused(run, run[0].outputs[0] in inner)
    return replace(program, ops=tuple(op for op in kept if op))


def _with_subprograms(op: Op, opaque: Collection[str], fixed: set[str]) -> Op:
    inner = {name: value for name, value in op.attrs.items() if isinstance(value, Program)}
    changed = {name: _attached(value, opaque, fixed_arguments(op, value, fixed)) for name, value in inner.items()}
    return replace(op, attrs={**op.attrs, **changed})


def _is_step(op: Op, fixed: set[str], twos: set[str]) -> bool:
    if op.kind in STEPS_WITH_CONSTANTS:
        return fixed.issuperset(op.inputs[1:]) and (op.kind != "pow" or op.inputs[1] in twos)
    return op.kind in STEPS


def _casts_sums(op: Op, runs: dict[str, tuple[int, list[Op]]]) -> bool:
    run = runs[op.inputs[0]][1] if op.kind == "cast" and op.inputs[0] in runs else None
    return run is not None and run[0].kind in INTEGER_PRODUCTS and all(item.kind == "add" for item in run[1:])


def _extends(run: list[Op], op: Op, uses: int) -> bool:
    reads = op.inputs.count(run[-1].outputs[0])
    steps = sum(3 if item.kind == "batch_norm" else item.kind in STEPS for item in (*run, op))
    commutes = op.inputs[0] == run[-1].outputs[0] or (
        op.kind not in ("prelu", "_add_codes") and op.attrs.get("axis", -1) == -1
    )
    return uses == reads and (reads == 1 or op.kind == "mul") and commutes and steps <= MOST_STEPS


def fused(run: list[Op], inner: bool) -> Op:
    """A value that is read twice is passed twice, and the body uses its first name."""
    results = {op.outputs[0] for op in run}
    operands = [name for op in run for name in op.inputs if name not in results]
    names = [name if name and name not in operands[:i] else f"%again{i}" for i, name in enumerate(operands)]
    (result,) = run[-1].outputs
    body = Program(tuple(Input(name, _OPEN) for name in names), (), tuple(run), (Output(result, result),))
    return Op("_fused", tuple(operands), (result,), {"body": body, "inner": inner}, run[0].origin)
