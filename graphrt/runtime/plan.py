"""A plan is a program made ready for one device: pruned to what is fetched, optimised, and split for compiling."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import jax
from graphrt.forks import claim_jax
from graphrt.garbage import collection_paused
from graphrt.ir import Program, Tensor, verify
from graphrt.ir.claims import Claims
from graphrt.ir.strings import holds_text
from graphrt.kernels.base import Value
from graphrt.kernels.table import KERNELS, Kernel, generation
from graphrt.passes.pipeline import Goal, optimize
from graphrt.passes.prune import feeding, fetching, prune
from graphrt.passes.scalars import scalar_names, with_constants
from graphrt.runtime.compiled import Compiler
from graphrt.runtime.devices import Device, to_host
from graphrt.runtime.direct import BoundProgram, Settings
from graphrt.runtime.dispatch import Env
from graphrt.runtime.inputs import names_in, refuse_unknown, require_mapping, seed_data, untraced
from graphrt.runtime.lru import LRU
from graphrt.runtime.sharing import Sharing

if TYPE_CHECKING:
    from graphrt.runtime.compiled.driver import Driver
    from graphrt.runtime.compiled.recompiles import RecompileWatch

Folder = str | os.PathLike[str] | None
MOST_THREADS = 256
PLANS = 64
PRECISIONS = ("float32", "tf32", "bfloat16")
EXECUTORS = ("auto", "direct", "compiled")


@dataclass(frozen=True, eq=False, repr=False)
class Options:
    device: Device
    optimize: bool = True
    precision: str = "float32"
    executor: str = "compiled"

    def __post_init__(self) -> None:
        if self.executor not in EXECUTORS[1:]:
            raise GraphrtError(f"executor={self.executor!r} is not supported. Use one of {EXECUTORS}.")
        if self.executor == "direct" and not self.device.is_host:
            raise GraphrtError(
                f"executor='direct' runs only on the CPU, not on {self.device.name}. "
                "Pass device='cpu', or executor='compiled'."
            )
        if self.precision not in PRECISIONS:
            raise GraphrtError(f"precision={self.precision!r} is not supported. Use one of {PRECISIONS}.")
        if self.precision == "bfloat16" and not self.optimize:
            raise GraphrtError("precision='bfloat16' is applied by the passes, so it needs optimize=True.")

    @functools.cached_property
    def key(self) -> str:
        return repr((self.device.key, self.optimize, self.precision, self.executor))


@functools.lru_cache(64)
def options_for(device: Device, optimize: bool, precision: str, executor: str = "compiled") -> Options:
    """The executor "auto" becomes the one that suits the device."""
    if executor == "auto":
        executor = "direct" if device.is_host else "compiled"
    return Options(device, optimize, precision, executor)


def checked_threads(threads: Any) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, numbers.Integral) or isinstance(threads, bool) or not 1 <= int(threads) <= MOST_THREADS:
        raise GraphrtError(f"threads={threads!r} is not supported. Give 1 to {MOST_THREADS}, or None for every core.")
    return int(threads)


class Plan:
    """`fed` are the overrides that the caller feeds. `training` says that the plan will be differentiated."""

    def __init__(
        self, program: Program, fetch: Sequence[str] | None, fed: Collection[str], training: bool, options: Options
    ) -> None:
        verify(program)
        self.options, self.generation = options, generation()
        self._given = program  # While the plan lives, no other program has its id.
        self.direct = options.executor == "direct" and not training
        if not self.direct:
            claim_jax()
        self.input_names = frozenset(item.name for item in program.inputs + program.overrides)
        self.source = feeding(program, fed)
        self.source = prune(self.source if fetch is None else fetching(self.source, fetch))
        custom = custom_kernels(options.device)
        self._held = Claims((kernel.op, *kernel.key[1:]) for kernel in custom)
        self.program = self.source if self.direct else _optimized(self.source, options, self._held, training, False)
        self.kinds = {op.kind for version in (self.source, self.program) for op in version.walk()}
        self.custom = [kernel for kernel in custom if kernel.op in self.kinds]
        self.compiler = Compiler(options.device, options.precision, persistent=not (self.custom or program.is_private))
        self.derived: LRU[Any] = LRU(16)  # Gradient programs and jitted functions made from this plan.

    def is_current(self) -> bool:
        """Whether no kernel that this plan would use has been registered since it was made."""
        if self.generation != (now := generation()):
            if self.custom != [kernel for kernel in custom_kernels(self.options.device) if kernel.op in self.kinds]:
                return False
            self.generation = now
        return True

    @collection_paused()
    def bind(self, params: Env, observer: Any = None, shared: dict[str, Any] | None = None) -> BoundProgram:
        """The program with these parameters, for the direct executor. It is optimised for the scalars among them.

        `shared` keeps what is packed and folded, for the other plans that are bound to the same parameters.
        """
        scalars = {name: Tensor.of(untraced(name, params[name])) for name in self._scalars}
        program = self.derived.get(tuple(scalars.values()), self._optimized_for, scalars)
        return BoundProgram(program, params, self._settings(observer), shared)

    def _settings(self, observer: Any = None) -> Settings:
        return Settings(self.compiler, frozenset(kernel.op for kernel in self.custom), observer)

    @functools.cached_property
    def _scalars(self) -> list[str]:
        return scalar_names(self.source) if self.options.optimize and not self._held("constant") else []

    def _optimized_for(self, scalars: Mapping[str, Tensor]) -> Program:
        return _optimized(with_constants(self.source, scalars), self.options, self._held, False, True)

    @functools.cached_property
    def watch(self) -> RecompileWatch:
        from graphrt.runtime.compiled.recompiles import RecompileWatch

        return RecompileWatch(self.source.inputs)

    @functools.cached_property
    def drivers(self) -> tuple[Driver, Driver]:
        from graphrt.passes.hoist import hoist
        from graphrt.runtime.compiled.driver import Driver

        prepare, main = hoist(self.program)
        return Driver(prepare, self.compiler), Driver(main, self.compiler)

    def prepare(self, params: Env, shared: dict[str, Any] | None = None) -> Env:
        """What `run` needs of the parameters: some as they are, some folded and packed."""
        prepare, main = self.drivers
        values = {param.name: params[param.name] for param in main.program.params}
        if prepare.program.outputs:
            if self.options.device.platform == "cpu":  # Compiling this work would take longer than doing it.
                results = [*BoundProgram(prepare.program, params, self._settings()).run({}, None, None, None).values()]
            else:
                results = prepare.run(dict(params))
            sharing = Sharing(prepare.program, shared)
            for name, placed in zip(prepare.output_names, self.options.device.place(results), strict=True):
                values[name] = sharing.value(name, placed)
        return values

    def run(self, driver: Driver, inputs: Env, weights: Env, seed: int | None, folder: Any, watch: bool = True) -> Env:
        """Run one of this plan's drivers on checked inputs, where x64 is on."""
        device, builds = self.options.device, driver.builds
        for name, value in inputs.items():
            if device.batch_sharding is not None or type(value) is not np.ndarray:
                inputs[name] = jax.tree.map(functools.partial(_placed, name, device), value)
        results = driver.run(inputs | weights, seed_data(seed) if driver.random else None, folder and Path(folder))
        if watch and driver.builds != builds:
            self.watch.note(inputs)
        return dict(zip(driver.output_names, results, strict=False))


_plans: LRU[Plan] = LRU(PLANS)


def plan_for(
    program: Program,
    inputs: Mapping[str, Any],
    fetch: Sequence[str] | str | None,
    options: Options,
    training: bool,
    kept: dict[Any, Plan] | None = None,
) -> Plan:
    """The shared plan for a call with these inputs, whose names it checks.

    The last `PLANS` are kept in any case. `kept` is where a model keeps its own for as long as it lives.
    """
    if type(inputs) is not dict or type(program) is not Program:
        require_mapping(inputs, "inputs")
        verify(program)
    fed = frozenset(item.name for item in program.overrides if item.name in inputs) if program.overrides else ()
    names = None if fetch is None else names_in(fetch, "fetch")
    kept = {} if kept is None else kept
    if (plan := kept.get(call := (names, fed, training))) is None or not plan.is_current():
        plan = kept[call] = _shared_plan(program, call, options)
    if not plan.input_names.issuperset(inputs):
        refuse_unknown("input", inputs, [item.name for item in program.inputs + program.overrides])
    return plan


def _shared_plan(program: Program, call: tuple[Any, Any, bool], options: Options) -> Plan:
    is_direct = options.executor == "direct" and not call[2]  # Hashing a program pays only if it saves compiling.
    key = id(program) if is_direct else program.digest, program.is_private, call, options.key
    while not (plan := _plans.get(key, Plan, program, *call, options)).is_current():
        _plans.drop(key)
    return plan


def delivered(results: Env, device: Device, keep_on_device: bool) -> dict[str, Any]:
    """Results as the caller gets them: NumPy arrays of its own, or JAX arrays."""
    if keep_on_device:
        kept = {
            name: value if holds_text(value) else jax.tree.map(functools.partial(_kept, device), value)
            for name, value in results.items()
        }
        return jax.block_until_ready(kept) if device.platform == "cpu" else kept  # A CPU reads the inputs in place.
    return {name: _host_copy(value) for name, value in results.items()}


def _kept(device: Device, leaf: Any) -> jax.Array:
    return device.place(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf


def _host_copy(value: Value) -> Value:
    if isinstance(value, list):
        return [_host_copy(item) for item in value]
    return None if value is None else (value if type(value) is dict else to_host(value)).copy()


def _placed(name: str, device: Device, leaf: Any) -> Any:
    return device.place_batch(untraced(name, leaf))


def custom_kernels(device: Device) -> list[Kernel]:
    kernels = [kernel for table in list(KERNELS.values()) for kernel in table.values()]
    return [kernel for kernel in kernels if not kernel.builtin and kernel.key.target in (*device.targets, "any")]


def _optimized(program: Program, options: Options, held: Claims, training: bool, direct: bool) -> Program:
    targets = options.device.targets
    if len(targets) == 1:  # A device without a fallback has no kernels for what passes add.
        return program
    packs = not training and options.device.batch_sharding is None
    goal = Goal("direct" if direct else "compiled", targets[-2], options.optimize, options.precision, training, packs)
    return optimize(program, goal, held)
