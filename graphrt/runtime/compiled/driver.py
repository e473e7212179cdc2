"""Run a program as compiled segments with host steps between, compiling each segment when it is first needed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program, Tensor
from graphrt.ir.schema import is_random
from graphrt.ir.strings import holds_text
from graphrt.kernels.base import FOLD_LIMIT, Value
from graphrt.kernels.checks import collecting
from graphrt.runtime.compiled import Compiler, disk_cache
from graphrt.runtime.compiled.segments import Cut, Given, Stage, segment_function
from graphrt.runtime.compiled.trace import TracingContext, bind, semantics, trace_ops
from graphrt.runtime.devices import Device, to_host
from graphrt.runtime.dispatch import Env
from graphrt.runtime.lru import LRU

SHAPES_PER_SEGMENT = 64
COMPILER_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}  # Else a cast to 16 bits may not round.
_ONLY_DATA = Given()
_serial = itertools.count()


class Segment(NamedTuple):
    cut: Cut
    call: Callable[..., list[Any]] | None  # None if it computes nothing.


class Driver:
    """A program with its segments. Call it where x64 is on.

    `in_loop` is for the body of a loop that the host drives, where counters and lists change with every step. Ops that
    need their values then run on the host, so that the rest is compiled once.
    """

    def __init__(self, program: Program, compiler: Compiler, in_loop: bool = False) -> None:
        self.program, self.compiler, self.in_loop = program, compiler, in_loop
        self.output_names = [output.name for output in program.outputs]
        self.random = any(map(is_random, program.ops))
        self.builds = 0  # How many segments were compiled or loaded.
        self._output_values = [output.value for output in program.outputs]
        self._signature = _signature if compiler.device.batch_sharding is None else _placed_signature
        self._first = Stage.of(program, range(len(program.ops)), {})
        self._segments: dict[int, LRU[Segment]] = {}  # By how many segments come before.
        self._inner: dict[tuple[Program, bool], Driver] = {}

    def run(self, env: Env, seed: Any = None, folder: Path | None = None, traced: bool = False) -> list[Value]:
        """The outputs. `env` holds the arguments, and is used up; `traced` says that some are being differentiated."""
        stage: Stage | None = self._first
        depth = 0
        while stage is not None:
            data, given = [*map(env.__getitem__, stage.data)], _ONLY_DATA
            if self.in_loop:
                held = (name for name in stage.data if isinstance(env[name], list) or holds_text(env[name]))
                given = Given(held=tuple(held), in_loop=True)
            elif stage.static or any(map(holds_text, data)):
                static = tuple((name, self._static(name, env[name])) for name in stage.static)
                given = Given(static, tuple(name for name in stage.data if holds_text(env[name])))
            if given.held:
                data = [None if name in given.held else env[name] for name in stage.data]
            key = stage.key, traced, given, *map(_signature if traced else self._signature, data)
            if depth not in self._segments:
                self._segments.setdefault(depth, LRU(SHAPES_PER_SEGMENT))
            cut, call = self._segments[depth].get(key, self._build, key, stage, [seed, *data], given, traced)
            depth += 1
            if call is not None:
                results = call(seed, *data)
                if cut.messages and (code := int(self._context().known(results[-1]))):  # type: ignore[arg-type]
                    raise GraphrtError(cut.messages[code - 1])
                for i, name in enumerate(cut.results):
                    env[name] = results[i]
            env |= cut.constants
            if cut.host:
                self._run_on_host(cut.host, env, self._context(seed, folder))
            if (stage := cut.rest) is not None:
                env = {name: value for name, value in env.items() if name in stage.live}
        return [*map(env.__getitem__, self._output_values)]

    def _context(self, seed: Any = None, folder: Path | None = None) -> TracingContext:
        return TracingContext(self.compiler.device.targets, "host", seed, folder, self._call)

    def _static(self, name: str, value: Value) -> Tensor | None:
        if value is not None and (isinstance(value, list) or value.size > FOLD_LIMIT):
            raise GraphrtError(f"{name!r} decides a shape, so it must be a tensor of at most {FOLD_LIMIT:,} numbers.")
        return None if value is None else Tensor.of(self._context().known(value))

    def _run_on_host(self, positions: Sequence[int], env: Env, ctx: TracingContext) -> None:
        with self.compiler.device.as_default(), semantics(self.compiler.precision), collecting(None):
            trace_ops(self.program, positions, env, ctx)

    def _call(self, program: Program, args: Sequence[Value], ctx: TracingContext) -> list[Value]:
        """Run a sub-program for an op on the host."""
        key = program, self.in_loop or (ctx.current is not None and ctx.current.kind in ("loop", "scan"))
        inner = self._inner.get(key) or self._inner.setdefault(key, Driver(program, self.compiler, key[1]))
        seed = to_host(jax.random.key_data(ctx.base_key())) if inner.random else None
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        return inner.run(bind(program, args), seed, ctx.folder, traced)

    def _build(self, key: Any, stage: Stage, args: list[Value], given: Given, traced: bool) -> Segment:
        self.builds += 1
        device, precision, on_compile = self.compiler.device, self.compiler.precision, self.compiler.on_compile
        cut, entry = Cut(), None
        if self.compiler.persistent and not traced and device.sharding.is_fully_addressable:
            entry = disk_cache.entry(device, repr((key, precision)))  # XLA's options follow from the versions.
            if entry and (stored := disk_cache.load(entry, device)):
                return Segment(*stored)
        function = segment_function(self.program, stage, given, device.targets, cut, on_compile is not None)

        def segment(*args: Value) -> list[Any]:
            with device.as_default(), semantics(precision):
                return function(*args)

        if on_compile:
            segment.__name__ += f"_{next(_serial)}"  # The profiler tells executables apart by name.
        placement: dict[str, Any] = {} if device.batch_sharding else {"out_shardings": device.sharding}
        jitted = jax.jit(segment, **placement)
        shapes = jax.tree.map(lambda leaf: _abstract(leaf, device), args)
        staged = jitted.trace(*shapes)
        if not (cut.results or cut.messages):
            return Segment(cut, None)
        if traced:  # An executable cannot be differentiated; JAX compiles both passes of a jitted function.
            return Segment(replace(cut), jitted)
        if any(map(_is_sub_byte, jax.tree.leaves(shapes))):  # In jax 0.10, an executable refuses such device arrays.
            return Segment(replace(cut), jax.jit(jitted, compiler_options=COMPILER_OPTIONS))
        executable = staged.lower().compile(COMPILER_OPTIONS)
        if on_compile:
            on_compile(self.program, executable)
        if entry:
            disk_cache.store(entry, cut, executable)
        return Segment(cut, executable)


def _is_sub_byte(leaf: Any) -> bool:
    return jax.dtypes.itemsize_bits(leaf.dtype) < 8


def _signature(value: Value) -> Any:
    if type(value) is list:
        return "list", *map(_signature, value)
    return None if value is None else (value.shape, value.dtype)


def _placed_signature(value: Value) -> Any:
    return _signature(value), *(getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(value))


def _abstract(leaf: Any, device: Device) -> jax.ShapeDtypeStruct:
    spread = device.batch_sharding and not isinstance(leaf, np.ndarray | jax.core.Tracer)
    sharding = leaf.sharding if spread and len(leaf.sharding.device_set) > 1 else device.sharding
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
