"""Drop the results of branches and the state of loops that nothing needs.

Paddle carries every Python variable of a loop's body, starting from a placeholder of another shape. With that state
the loop changes shape, and cannot be compiled as one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeVar

from graphrt.ir import Op, Program
from graphrt.ir.schema import has_effects

T = TypeVar("T")

_MAX_ROUNDS = 16  # If the search for a loop's needed state takes more, all of it is kept.


def trim(program: Program) -> Program:
    """The program's own ops all stay, since callers may fetch their values."""
    if not any(op.subprograms for op in program.ops):
        return program
    read = {name for op in program.ops for name in op.inputs} | {output.value for output in program.outputs}
    return replace(program, ops=tuple(_narrowed(op, read, into_loops=True) for op in program.ops))


def _sweep(program: Program, wanted: Sequence[bool], *, into_loops: bool) -> tuple[Program, list[bool]]:
    """The program for the `wanted` outputs, and whether it reads each of its inputs."""
    outputs = _only(program.outputs, wanted)
    live, kept = {output.value for output in outputs}, []
    for op in reversed(program.ops):
        if not live.isdisjoint(op.outputs) or has_effects(op):
            kept.append(_narrowed(op, live, into_loops=into_loops))
            live.update(kept[-1].inputs)
    return replace(program, ops=tuple(reversed(kept)), outputs=outputs), [item.name in live for item in program.inputs]


def _narrowed(op: Op, live: set[str], *, into_loops: bool) -> Op:
    wanted = [name in live for name in op.outputs]
    if op.kind == "if":
        arms = {name: _sweep(op.attrs[name], wanted, into_loops=into_loops) for name in ("then", "otherwise")}
        used = _either(arms["then"][1], arms["otherwise"][1])
        attrs = {name: replace(arm, inputs=_only(arm.inputs, used)) for name, (arm, _) in arms.items()}
        return replace(op, inputs=_only(op.inputs, [True, *used]), outputs=_only(op.outputs, wanted), attrs=attrs)
    if op.kind != "loop" or not into_loops or op.attrs["carried"] != len(wanted):
        return op
    # The operands and the body's inputs line up: two that control the loop, the state, then the captured values.
    for _ in range(_MAX_ROUNDS):
        needed = _either(wanted, _sweep(op.attrs["body"], [True, *wanted], into_loops=False)[1][2 : 2 + len(wanted)])
        if needed == wanted:
            break
        wanted = needed
    else:
        wanted = [True] * len(wanted)
    body, used = _sweep(op.attrs["body"], [True, *wanted], into_loops=True)
    used[: 2 + len(wanted)] = [True, True, *wanted]
    body, inputs = replace(body, inputs=_only(body.inputs, used)), _only(op.inputs, used)
    return replace(op, inputs=inputs, outputs=_only(op.outputs, wanted), attrs={"body": body, "carried": sum(wanted)})


def _only(items: Iterable[T], chosen: Iterable[bool]) -> tuple[T, ...]:
    return tuple(compress(items, chosen))


def _either(first: Sequence[bool], second: Sequence[bool]) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]
