"""The interpreter. It is an ordinary JAX function, so jit, grad and vmap all work on it."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op, Program
from graphrt.ir.schema import SIGNATURES
from graphrt.kernels.base import Array, Value
from graphrt.runtime.devices import to_host
from graphrt.runtime.evaluate import evaluate

Env = dict[str, Value]


def trace(program: Program, args: Sequence[Value], scope: "Scope") -> list[Value]:
    """Run the whole of `program` on its inputs and parameters."""
    env, needed = bind(program, args), decisive(program, scope.current is not None and scope.current.kind == "if")
    for op in program.ops:
        step(op, [env[name] if name else None for name in op.inputs], env, scope, needed)
    return [env[output.value] for output in program.outputs]


def step(op: Op, args: Sequence[Value], env: Env, scope: "Scope", needed: frozenset[str]) -> None:
    ctx = replace(scope, current=op) if SIGNATURES[op.kind].context else scope
    results = evaluate(op, args, ctx, scope.targets, not needed.isdisjoint(op.outputs))
    env.update((name, result) for name, result in zip(op.outputs, results, strict=False) if name)


def bind(program: Program, args: Sequence[Value]) -> Env:
    if len(args) != len(program.arguments):
        raise GraphrtError(f"The sub-program takes {len(program.arguments)} values, but got {len(args)}.")
    return dict(zip(program.arguments, args, strict=True))


@dataclass(frozen=True)
class Scope:
    """The Context that kernels get."""

    targets: tuple[str, ...]
    mode: Literal["segment", "host", "apply"]
    seed: Any = None  # The data of a random key.
    folder: Path | None = None
    runner: Callable[[Program, Sequence[Value], "Scope"], list[Value]] = trace
    current: Op | None = None
    path: tuple[Any, ...] = ()  # The enclosing ops and their steps, which random keys depend on.

    def call(self, program: Program, args: Sequence[Value], step: Any = 0) -> list[Value]:
        path = self.path if step is None else (*self.path, self._site(), step)
        return self.runner(program, args, replace(self, path=path))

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


def site_number(op: Op | None) -> np.uint32:
    """What sets an op's random numbers apart from those of the others."""
    return np.uint32(zlib.crc32(ascii(op and op.outputs).encode()))


@functools.lru_cache(256)
def decisive(program: Program, with_outputs: bool = False) -> frozenset[str]:
    """The values that a shape may depend on. Where they are constants they are folded, whatever the op."""
    needed = {output.value for output in program.outputs if with_outputs}
    for op in reversed(program.ops):
        feeds = bool(op.subprograms) or not needed.isdisjoint(op.outputs)
        roles = SIGNATURES[op.kind].roles(len(op.inputs))
        needed.update(
            name
            for name, role in zip(op.inputs, roles, strict=True)
            if role in ("static", "host") or (feeds and role == "array")
        )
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
