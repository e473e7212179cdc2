"""Run a program, and differentiate it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import jax
from graphrt.forks import claim_jax
from graphrt.ir import Builder, Program
from graphrt.ir.strings import holds_text
from graphrt.kernels.base import NeedsValue, Value
from graphrt.kernels.checks import collecting
from graphrt.kernels.flow.calls import default_wrt, has_gradient
from graphrt.kernels.operands import on_device
from graphrt.passes.prune import feeding
from graphrt.runtime.devices import DeviceLike, resolve
from graphrt.runtime.dispatch import Env
from graphrt.runtime.exact import exact
from graphrt.runtime.inputs import (
    as_array,
    check_inputs,
    check_params,
    names_in,
    refuse_unknown,
    require_mapping,
    seed_data,
    untraced,
)
from graphrt.runtime.plan import Folder, Plan, delivered, options_for, plan_for

if TYPE_CHECKING:
    from graphrt.runtime.compiled.driver import Driver


def run_program(
    program: Program,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    device: DeviceLike = None,
    *,
    fetch: Sequence[str] | None = None,
    seed: int | None = None,
    folder: Folder = None,
    optimize: bool = True,
    precision: str = "float32",
    executor: str = "compiled",
) -> dict[str, Any]:
    """The outputs, or the values named in `fetch`, as NumPy arrays.

    The parameters are moved and prepared on every call. A `Model` does that once.
    """
    plan = plan_for(program, inputs, fetch, options_for(resolve(device), optimize, precision, executor), training=False)
    values = check_inputs(plan.source.inputs, inputs)
    if plan.direct:
        return plan.bind(_checked_params(plan, params)).run(values, seed, folder, None)
    return _run_compiled(plan, values, params, seed, folder)


@exact
def _run_compiled(plan: Plan, inputs: Env, params: Mapping[str, Any] | None, seed: int | None, folder: Folder) -> Env:
    weights = plan.prepare(_placed_params(plan, params))
    return delivered(plan.run(plan.drivers[1], inputs, weights, seed, folder), plan.options.device, False)


@exact
def run_program_grad(
    program: Program,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None,
    cotangents: Mapping[str, Any],
    wrt: Sequence[str] | None = None,
    device: DeviceLike = None,
    *,
    seed: int | None = None,
    folder: Folder = None,
    optimize: bool = True,
    precision: str = "float32",
) -> dict[str, Any]:
    """The gradient of sum(value * cotangent) for each name in `wrt`: by default float inputs and trainable parameters.

    A cotangent belongs to an output, or to any other named value. One that is absent is zero.
    """
    require_mapping(cotangents, "cotangents")
    options = options_for(resolve(device), optimize, precision)
    seeded = sorted((name for name, value in cotangents.items() if value is not None), key=str)
    plan = plan_for(program, inputs, seeded, options, training=True)
    whole = feeding(program, inputs.keys() & {item.name for item in program.overrides})
    used = set(plan.source.arguments)
    values = check_inputs([item for item in whole.inputs if item.name in inputs or item.name in used], inputs)
    weights = _placed_params(plan, params)
    templates = values | {name: np.broadcast_to(np.zeros((), t.dtype), t.shape) for name, t, _ in whole.params}  # type: ignore[arg-type]
    chosen = _chosen(whole, templates, wrt)
    varied = tuple(name for name in chosen if name in used)
    gradients: Env = {}
    if seeded and varied:
        driver, slots = plan.derived.get(varied, lambda: _gradient_driver(plan, varied))
        values |= {slot: _cotangent(name, cotangents[name]) for name, slot in zip(seeded, slots, strict=True)}
        gradients = delivered(plan.run(driver, values, weights, seed, folder), options.device, False)
    return {name: gradients[name] if name in gradients else _zeros(templates[name]) for name in chosen}


def apply_plan(plan: Plan, params: Env, inputs: Env, seed: Any) -> dict[str, Any]:
    """The plan as a pure JAX function of checked arguments, under the caller's x64 flag and transforms."""
    claim_jax()
    from graphrt.runtime.compiled.meshes import placed_by_xla
    from graphrt.runtime.compiled.trace import TracingContext, semantics, trace

    args = [(inputs if name in inputs else params)[name] for name in plan.program.arguments]
    if isinstance(seed, jax.Array):
        seed = jax.random.key_data(seed) if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) else seed
        seed = seed if seed.ndim else jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
    else:
        seed = seed_data(seed)

    def traced(values: Sequence[Value]) -> list[Value]:
        with plan.options.device.as_default(), semantics(plan.options.precision), collecting(None):
            results = trace(plan.program, values[1:], TracingContext(plan.options.device.targets, "apply", values[0]))
            return [result if holds_text(result) else on_device(result) for result in results]

    def function(*values: Value) -> list[Value]:
        return placed_by_xla(traced, values, range(1, 1 + len(plan.program.inputs)))

    def jitted() -> Any:
        return jax.jit(lambda *args: on_device(function(*args)))  # It gives up where a result is text.

    try:
        results = plan.derived.get("apply", jitted)(seed, *on_device(args))
    except NeedsValue:
        try:  # Arguments that the caller is not tracing can still decide shapes.
            results = function(seed, *args)
        except NeedsValue as error:
            raise GraphrtError(
                f"{error} That cannot work under jit or vmap. Use `run` and `run_program_grad`, "
                "fetch a value that comes before this op, or pass the deciding input as a NumPy array."
            ) from None
    return {output.name: result for output, result in zip(plan.program.outputs, results, strict=True)}


def _checked_params(plan: Plan, params: Mapping[str, Any] | None) -> Env:
    require_mapping(params := {} if params is None else params, "params")
    return check_params(plan.source.params, params)


def _placed_params(plan: Plan, params: Mapping[str, Any] | None) -> Env:
    checked = _checked_params(plan, params)  # An executable moves a NumPy argument itself, and faster.
    return {
        name: v if type(v) is np.ndarray else plan.options.device.place(untraced(name, v))
        for name, v in checked.items()
    }


def _chosen(program: Program, values: Env, wrt: Sequence[str] | None) -> tuple[str, ...]:
    if wrt is None:
        return default_wrt(program, values)
    names = dict.fromkeys(names_in(wrt, "wrt"))
    refuse_unknown("input or parameter", names, list(values))
    for name in names:
        if not has_gradient(values[name]):
            raise GraphrtError(f"{name!r} is not a float, so it has no gradient. Leave it out of `wrt`.")
    return tuple(names)


def _cotangent(name: str, value: Any) -> Value:
    if isinstance(value, list) and value and all(getattr(item, "ndim", 0) for item in value):
        return [_cotangent(name, item) for item in value]  # For a sequence.
    return as_array(f"The cotangent of {name!r}", value)


def _zeros(template: Value) -> Value:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)


def _gradient_driver(plan: Plan, wrt: tuple[str, ...]) -> tuple["Driver", list[str]]:
    """A program of one `run_program_grad` op, which compiles and caches like any other, and its cotangents' names."""
    from graphrt.runtime.compiled.driver import Driver

    program = plan.program
    b = Builder(program.arguments)
    args = [b.input(name) for name in program.arguments]
    slots = [b.input(b.fresh()) for _ in program.outputs]
    b.origin = "gradient"
    gradients = b.ops("run_program_grad", *args, *slots, outputs=len(wrt), program=program, wrt=wrt)
    for name, gradient in zip(wrt, gradients, strict=True):
        b.output(name, gradient)
    return Driver(b.build(), plan.compiler), slots
