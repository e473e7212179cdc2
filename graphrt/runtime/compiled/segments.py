"""Cut a program into compiled segments.

Tracing goes through the ops that are left, and passes over each one that needs data which it does not have, with all
that depends on that op. What was traced is a segment. Most programs are one segment. In the others, the passed-over ops
either run on the host next, or join the next segment, which is then compiled for the values that they need.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from graphrt.errors import GraphrtError
from graphrt.ir import Program, Tensor
from graphrt.ir.schema import has_effects
from graphrt.kernels.base import NeedsValue, Value
from graphrt.kernels.checks import Checks, collecting
from graphrt.kernels.operands import on_device
from graphrt.runtime.compiled.evaluate import is_constant
from graphrt.runtime.compiled.trace import TracingContext, operands, trace_ops
from graphrt.runtime.dispatch import Env


@dataclass(frozen=True)
class Stage:
    """The part of a program that has not run yet."""

    ops: tuple[int, ...]  # Positions in the program.
    constants: Mapping[str, Value]  # Folded by earlier segments.
    data: tuple[str, ...]  # What the ops read from earlier segments, or from the caller.
    static: tuple[str, ...]  # Those of `data` whose values decide shapes.
    live: frozenset[str]  # All that these ops and the outputs need.
    key: str

    @staticmethod
    def of(program: Program, ops: Sequence[int], constants: Env) -> Stage:
        own = {name for i in ops for name in program.ops[i].outputs} | {""}
        reads = [pair for i in ops for pair in operands(program.ops[i]) if pair[0] not in own]
        live = frozenset(name for name, _ in reads) | {output.value for output in program.outputs}
        constants = {name: value for name, value in constants.items() if name in live}
        data = tuple(dict.fromkeys(name for name, _ in reads if name not in constants))
        static = tuple(dict.fromkeys(name for name, role in reads if role == "static" and name not in constants))
        content = repr((program.digest, tuple(ops), jax.tree.map(Tensor.of, constants)))
        return Stage(tuple(ops), constants, data, static, live, hashlib.sha256(content.encode()).hexdigest())


class Given(NamedTuple):
    """What a segment is compiled for, besides the shapes and dtypes of its data."""

    static: tuple[tuple[str, Tensor | None], ...] = ()  # Values that decide shapes.
    held: tuple[str, ...] = ()  # Data that stays on the host, with the ops that read it: strings, and a loop's lists.
    in_loop: bool = False  # An op that needs a value runs on the host, not in a segment compiled for that value.


@dataclass
class Cut:
    """What tracing a stage found out. It is stored beside the executable."""

    results: tuple[str, ...] = ()  # What the executable returns, before the code of its checks.
    messages: list[str] = field(default_factory=list)  # Of those checks.
    constants: Env = field(default_factory=dict)  # Folded values that are still needed.
    host: tuple[int, ...] = ()  # Ops to run on the host next.
    rest: Stage | None = None  # None once all ops have run.


def segment_function(
    program: Program, stage: Stage, given: Given, targets: tuple[str, ...], cut: Cut, labels: bool = False
) -> Callable[..., list[Any]]:
    """The stage's next segment, as a function of a seed and `stage.data`. Tracing it fills in `cut`."""

    def segment(seed: Any, *data: Value) -> list[Any]:
        env = {**stage.constants, **dict(zip(stage.data, data, strict=True))}
        checks, ctx = Checks(), TracingContext(targets, "segment", seed, labels=labels)
        with collecting(checks):
            host, rest = _trace_what_is_ready(program, stage, env, given, ctx)
        live = {name for i in host + rest for name in program.ops[i].inputs} | {out.value for out in program.outputs}
        old = set(stage.data)
        new = {name: value for name, value in env.items() if name in live and name not in old}
        cut.constants = {name: value for name, value in new.items() if is_constant(value)}
        cut.results = tuple(name for name in new if name not in cut.constants)
        cut.messages, cut.host = checks.messages, tuple(host)
        cut.rest = Stage.of(program, rest, cut.constants) if rest else None
        return [on_device(new[name]) for name in cut.results] + ([checks.code()] if checks.messages else [])

    return segment


def _trace_what_is_ready(
    program: Program, stage: Stage, env: Env, given: Given, ctx: TracingContext
) -> tuple[list[int], list[int]]:
    """Fill `env`. Returns the positions of the ops for the host, and of those for later segments."""
    host: list[int] = []
    rest: list[int] = []
    static = {name: value and value.array for name, value in given.static}

    def ready() -> Iterator[int]:
        effect_waits = False
        for i in stage.ops:
            op, effects = program.ops[i], has_effects(program.ops[i])
            if any(name and name not in env for name in op.inputs) or (effects and effect_waits):
                effect_waits |= effects
                rest.append(i)
            elif effects or any(name in given.held for name in op.inputs):
                host.append(i)
            else:
                yield i

    def pass_over(i: int, error: GraphrtError) -> None:
        if not isinstance(error, NeedsValue):
            raise error
        unknown = [(name, role) for name, role in operands(program.ops[i]) if not is_constant(env.get(name))]
        lacks = {role for name, role in unknown if role != "static" or name not in static}
        (rest if "static" in lacks and "host" not in lacks and not given.in_loop else host).append(i)

    trace_ops(program, ready(), env, ctx, static, pass_over)
    return host, rest
