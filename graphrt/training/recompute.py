"""Trace a program so that its backward pass keeps few activations, and computes the others again.

One `jax.checkpoint` around a whole program saves nothing, since all its activations come back at once. So the ops are
cut into stretches. Only what crosses a cut is kept, and one stretch at a time is recomputed.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from graphrt.ir import Program, is_inexact
from graphrt.kernels.base import Value
from graphrt.kernels.checks import collecting, report, with_checks
from graphrt.runtime.compiled.trace import TracingContext, bind, trace_ops
from graphrt.runtime.dispatch import Env

IN_ORDER = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
"""For a CPU. By default XLA drops the barriers and starts all that is ready, so it recomputes every stretch at once."""


def trace_recomputing(program: Program, args: Sequence[Value], ctx: TracingContext, wrt: Iterable[str]) -> list[Value]:
    """The same results as `trace`. `wrt` names the arguments that will be differentiated by."""
    env, varying = bind(program, args), set(wrt)
    for op in program.ops:
        if not varying.isdisjoint(op.inputs):
            varying.update(filter(None, op.outputs))
    last_use = {name: position for position, op in enumerate(program.ops) for name in op.inputs}
    last_use |= {output.value: len(program.ops) for output in program.outputs}
    cuts = choose_cuts(*_bytes_made_and_crossing(program, env, ctx, last_use))
    for start, end in itertools.pairwise(cuts):
        ops = program.ops[start:end]
        read = {name: env[name] for op in ops for name in op.inputs if name in env}
        read |= _tied({name: value for name, value in read.items() if name in varying})
        crossing = [name for op in ops for name in op.outputs if name and last_use.get(name, 0) >= end]
        env |= _stretch(program, range(start, end), read, ctx, crossing)
    return [env[output.value] for output in program.outputs]


def choose_cuts(made: Sequence[int], crossing: Sequence[int]) -> list[int]:
    """Op positions, from 0 to the end, for which the bytes kept plus those of the largest stretch are few.

    Op i makes `made[i]` bytes, and a cut before it keeps `crossing[i]`.
    """
    total = [0, *itertools.accumulate(made)]

    def within(budget: float) -> list[int]:
        cuts = [0]
        while cuts[-1] < len(made):
            start = cuts[-1]
            last = max(bisect.bisect_right(total, total[start] + budget) - 1, start + 1)
            first = min(max(bisect.bisect_left(total, total[start] + budget / 2), start + 1), last)
            cuts.append(last if last == len(made) else min(range(last, first - 1, -1), key=crossing.__getitem__))
        return cuts

    def peak(cuts: list[int]) -> int:
        kept = itertools.accumulate(crossing[cut] for cut in cuts)
        stretches = (total[end] - total[start] for start, end in itertools.pairwise(cuts))
        return max(map(sum, zip(kept, stretches, strict=False)), default=0)

    return min((within(total[-1] / parts) for parts in range(1, 2 * math.isqrt(len(made)) + 2)), key=peak)


def _run(program: Program, positions: range, env: Env, ctx: TracingContext) -> Env:
    trace_ops(program, positions, env := dict(env), ctx)
    return env


def _tied(values: Env) -> Env:
    """The same values, whose gradients will all be complete before any is used.

    Else XLA puts off the weights' gradients to the end, and keeps every recomputed activation until then.
    """
    floats = {name: v for name, v in values.items() if isinstance(v, jax.Array) and is_inexact(v.dtype)}
    return jax.lax.optimization_barrier(floats)


def _stretch(program: Program, positions: range, env: Env, ctx: TracingContext, crossing: list[str]) -> Env:
    """The values that later ops need. Constants go around `jax.checkpoint`, so that they can still decide shapes."""
    outside: list[Any] = []

    def forward() -> list[jax.Array]:
        values = _run(program, positions, env, ctx)
        leaves, structure = jax.tree.flatten({name: values[name] for name in crossing})
        outside[:] = structure, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    traced, code = jax.checkpoint(with_checks(forward))()
    report(code)
    structure, constants = outside
    remaining = iter(traced)
    return structure.unflatten([next(remaining) if leaf is None else leaf for leaf in constants])


def _bytes_made_and_crossing(
    program: Program, env: Env, ctx: TracingContext, last_use: dict[str, int]
) -> tuple[list[int], list[int]]:
    sizes: dict[str, int] = {}

    def measure() -> None:
        for name, value in _run(program, range(len(program.ops)), env, ctx).items():
            traced = (leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array))
            sizes[name] = sum(leaf.size * leaf.dtype.itemsize for leaf in traced)

    with collecting(None):
        jax.eval_shape(measure)
    made = [sum(sizes[name] for name in op.outputs if name) for op in program.ops]
    change = [0] * (len(program.ops) + 2)
    for position, op in enumerate(program.ops):
        for name in filter(None, op.outputs):
            change[position + 1] += sizes[name]
            change[last_use.get(name, position) + 1] -= sizes[name]
    return made, list(itertools.accumulate(change))
