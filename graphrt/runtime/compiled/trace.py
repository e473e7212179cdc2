"""The interpreter. It is an ordinary JAX function, so jit, grad and vmap all work on it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program
from graphrt.ir.schema import SIGNATURES, Role
from graphrt.kernels.base import Array, Value
from graphrt.runtime.compiled.evaluate import evaluate
from graphrt.runtime.devices import to_host
from graphrt.runtime.dispatch import Env, site_number


def trace(program: Program, args: Sequence[Value], ctx: "TracingContext") -> list[Value]:
    """Run the whole of `program` on its inputs and parameters."""
    env = bind(program, args)
    trace_ops(program, range(len(program.ops)), env, ctx)
    return [env[output.value] for output in program.outputs]


def trace_ops(
    program: Program,
    positions: Iterable[int],
    env: Env,
    ctx: "TracingContext",
    static: Env | None = None,
    failed: Callable[[int, GraphrtError], None] | None = None,
) -> None:
    """Evaluate the ops at `positions`, from and into `env`. This is the compiled executor's only loop over ops.

    `static` has the data of values that are traced in `env`, for the operands that decide a shape. With `failed`, an op
    that fails is reported to it, and the others go on.
    """
    needed = decisive(program, ctx.current is not None and ctx.current.kind == "if")
    for position in positions:
        op = program.ops[position]
        args = [static[n] if static and role == "static" and n in static else env.get(n) for n, role in operands(op)]
        inner = replace(ctx, current=op) if SIGNATURES[op.kind].context else ctx
        try:
            with jax.named_scope(f"op{position}_") if ctx.labels else nullcontext():
                results = evaluate(op, args, inner, ctx.targets, not needed.isdisjoint(op.outputs))
        except GraphrtError as error:
            if failed is None:
                raise
            failed(position, error)
        else:
            env.update((name, result) for name, result in zip(op.outputs, results, strict=False) if name)


def operands(op: Op) -> list[tuple[str, Role]]:
    return list(zip(op.inputs, SIGNATURES[op.kind].roles(len(op.inputs)), strict=True))


def bind(program: Program, args: Sequence[Value]) -> Env:
    if len(args) != len(program.arguments):
        raise GraphrtError(f"The sub-program takes {len(program.arguments)} values, but got {len(args)}.")
    return dict(zip(program.arguments, args, strict=True))


@dataclass(frozen=True)
class TracingContext:
    """The Context that kernels get."""

    targets: tuple[str, ...]
    mode: Literal["segment", "host", "apply"]
    seed: Any = None  # The data of a random key.
    folder: Path | None = None
    runner: Callable[[Program, Sequence[Value], "TracingContext"], list[Value]] = trace
    current: Op | None = None
    path: tuple[Any, ...] = ()  # The enclosing ops and their steps, which random keys depend on.
    labels: bool = False  # Name each top-level op in the compiled code, for the profiler.

    def call(self, program: Program, args: Sequence[Value], step: Any = 0) -> list[Value]:
        path = self.path if step is None else (*self.path, self._site(), step)
        return self.runner(program, args, replace(self, path=path, labels=False))

    def known(self, value: Value) -> np.ndarray | None:
        if isinstance(value, jax.core.Tracer) and self.mode != "segment":
            value = jax.lax.stop_gradient(value)  # Outside jit, a value being differentiated still has its data.
        return None if isinstance(value, jax.core.Tracer) else to_host(value)

    def key(self) -> Array:
        return jax.random.fold_in(self.base_key(), self._site())

    def base_key(self) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(self.seed), impl="threefry2x32")
        return functools.reduce(lambda key, n: jax.random.fold_in(key, jnp.asarray(n).astype("uint32")), self.path, key)

    def _site(self) -> np.uint32:
        return site_number(self.current)


@functools.lru_cache(256)
def decisive(program: Program, with_outputs: bool = False) -> frozenset[str]:
    """The values that a shape may depend on. Where they are constants they are folded, whatever the op."""
    needed = {output.value for output in program.outputs if with_outputs}
    for op in reversed(program.ops):
        feeds = bool(op.subprograms) or not needed.isdisjoint(op.outputs)
        needed.update(name for name, role in operands(op) if role in ("static", "host") or (feeds and role == "array"))
    return frozenset(needed - {""})


@contextmanager
def semantics(precision: str) -> Iterator[None]:
    """Trace with the program's own rules, whatever the application has configured."""
    with (
        jax.default_matmul_precision("default" if precision == "tf32" else "highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
