"""One compiled training step: forward, loss, backward and update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Program
from graphrt.kernels.base import NeedsValue
from graphrt.kernels.checks import Checks, collecting
from graphrt.kernels.operands import on_device
from graphrt.runtime.compiled.driver import COMPILER_OPTIONS, SHAPES_PER_SEGMENT
from graphrt.runtime.compiled.trace import TracingContext, semantics, trace
from graphrt.runtime.dispatch import Env
from graphrt.runtime.inputs import check_inputs
from graphrt.runtime.lru import LRU
from graphrt.runtime.plan import Options, Plan, plan_for
from graphrt.training.batches import Batch, narrowed_tree
from graphrt.training.history import Figures
from graphrt.training.losses import figures_of
from graphrt.training.mode import UPDATED
from graphrt.training.recompute import IN_ORDER, trace_recomputing
from graphrt.training.state import State


@dataclass(frozen=True, eq=False)
class Step:
    """`step(state, fixed, batch)` uses up `state`, and returns the next one with the figures before the update."""

    program: Program
    options: Options
    loss: Callable[..., Any]
    optimizer: Any
    extra: frozenset[str]  # The weights that are not the model's.
    recompute: bool
    _failures: list[str] = field(default_factory=list)  # The messages of the run-time checks traced so far.
    _executables: LRU[Any] = field(default_factory=lambda: LRU(SHAPES_PER_SEGMENT))

    def __call__(self, state: State, fixed: Env, batch: Batch) -> tuple[State, Figures]:
        plan, inputs, targets = self.arguments(batch)
        leaves, structure = jax.tree.flatten((state, inputs, targets))
        key = plan, structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        executable = self._executables.get(key, self.compile, state, fixed, plan, inputs, targets)
        state, figures, code = executable(state, fixed, inputs, targets)
        if code:
            raise GraphrtError(self._failures[int(code) - 1])
        return state, {name: float(value) for name, value in figures.items()}

    def arguments(self, batch: Batch) -> tuple[Plan, Env, Any]:
        """The plan for a batch, and its inputs and targets, checked and on the device."""
        inputs, targets = batch
        plan = plan_for(self.program, inputs, None, self.options, training=True)
        checked = check_inputs(plan.source.inputs, inputs)
        placed = {name: self._placed(f"Input {name!r}", value) for name, value in checked.items()}
        return plan, placed, self._placed("A target", targets)

    def compile(self, state: State, fixed: Env, plan: Plan, inputs: Env, targets: Any) -> Any:
        device = self.options.device
        jitted = jax.jit(self._update, static_argnums=2, donate_argnums=0, out_shardings=device.sharding)
        order = IN_ORDER if self.recompute and device.platform == "cpu" else {}
        return jitted.lower(state, fixed, plan, inputs, targets).compile(COMPILER_OPTIONS | order)

    def _placed(self, label: str, value: Any) -> Any:
        return jax.tree.map(self.options.device.place_batch, narrowed_tree(label, value))

    def _update(self, state: State, fixed: Env, plan: Plan, inputs: Env, targets: Any) -> tuple[State, Any, Any]:
        optax = require("optax", extra="train")
        key, model_key, loss_key = jax.random.split(jax.random.wrap_key_data(state.key, impl="threefry2x32"), 3)

        def objective(weights: Env) -> tuple[Any, Any]:
            outputs, code = self._forward(plan, weights | state.statistics, fixed | inputs, model_key)
            statistics = {name: outputs.pop(UPDATED + name).astype(old.dtype) for name, old in state.statistics.items()}
            figures = figures_of(self.loss, outputs, targets, weights, self.extra, loss_key)
            return figures["loss"], (figures, statistics, code)

        with self.options.device.as_default(), semantics(self.options.precision):
            (loss, results), gradients = jax.value_and_grad(objective, has_aux=True)(state.weights)
            gradients = jax.tree.map(jnp.conj, gradients)  # For a complex weight, descent is against the conjugate.
            for_line_search = {"value": loss, "grad": gradients, "value_fn": lambda weights: objective(weights)[0]}
            optimizer = optax.with_extra_args_support(self.optimizer)
            updates, moments = optimizer.update(gradients, state.optimizer, state.weights, **for_line_search)
        figures, statistics, code = results
        weights = optax.apply_updates(state.weights, updates)
        return State(weights, moments, jax.random.key_data(key), statistics), figures, code

    def _forward(self, plan: Plan, weights: Env, others: Env, key: Any) -> tuple[dict[str, Any], Any]:
        """The outputs, and the code of the first run-time check that failed."""
        program, checks = plan.program, Checks(self._failures)
        cast = {name: weights[name].astype(type_.dtype) for name, type_, _ in program.params if name in weights}
        args = [(cast if name in cast else others)[name] for name in program.arguments]
        run = partial(trace_recomputing, wrt=cast) if self.recompute else trace
        scope = TracingContext(self.options.device.targets, "apply", jax.random.key_data(key))
        try:
            with collecting(checks):
                results = on_device(run(program, args, scope))
        except NeedsValue as error:
            raise GraphrtError(
                f"{error} A training step is compiled as a whole, so it cannot hold this op. "
                "Pass `fetch` with a value that comes before it."
            ) from None
        return {output.name: result for output, result in zip(program.outputs, results, strict=True)}, checks.code()
