"""The training loop."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import PathLike, as_path
from graphrt.kernels.base import dtype_for
from graphrt.model import Model
from graphrt.runtime.devices import to_host
from graphrt.runtime.plan import plan_for, seed_data
from graphrt.training import state as states
from graphrt.training.batches import Batches, narrowed, numbered
from graphrt.training.step import Step
from graphrt.training.weights import checked_extra, frozen_names, in_own_dtypes, master_copy


@dataclass(frozen=True, eq=False)
class Trained:
    """What `train` returns."""

    params: dict[str, np.ndarray] = field(repr=False)  # All of the model's, for `Model` or `export_weights`.
    extra: dict[str, np.ndarray] = field(repr=False)
    losses: list[float]  # One for each step, those before a resume included.


def train(
    model: Model,
    loss: Callable[..., Any],
    batches: Batches,
    optimizer: Any,
    *,
    steps: int | None = None,
    fetch: Sequence[str] | None = None,
    freeze: str | Iterable[str] = (),
    extra: Mapping[str, Any] | None = None,
    recompute: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_every: int = 100,
    seed: int = 0,
    progress: bool = True,
) -> Trained:
    """Train a copy of the model's weights with an optax optimiser, on the model's device. The model is not changed.

    A batch is a pair (inputs, targets). `batches` is a collection of them, repeated until `steps`; an iterator; or a
    function from the step to one. `loss(outputs, targets)` gets the outputs, or the values named in `fetch`. If it has
    arguments named `extra`, `params` or `key`, it gets the extra parameters, the trained ones, or a fresh random key.

    `freeze` holds patterns of parameter names, with * for any text. `recompute` trades time for memory. The file
    `checkpoint` is written every `checkpoint_every` steps and at the end; if it exists, the run resumes from it.

    Batch norm and dropout stay as the model file has them: in inference mode.
    """
    _check_arguments(model, loss, optimizer, steps, checkpoint_every)
    program, options, device = model.program, model._options, model._options.device
    path = None if checkpoint is None else as_path(checkpoint)
    params, extra = model._current_weights().values, checked_extra(program, {} if extra is None else extra)
    used, frozen = plan_for(program, {}, fetch, options, training=True).source.params, frozen_names(program, freeze)
    initial = {name: params[name] for name, _, trainable in used if trainable and name not in frozen} | extra
    if not initial:
        raise GraphrtError("There is nothing to train: no trainable parameter that is not frozen affects the outputs.")
    for param in used:
        dtype_for(param.type.dtype)  # Refuses float64 while x64 is off.
    fixed = {name: narrowed(f"Parameter {name!r}", params[name]) for name, _, _ in used if name not in initial}
    origin = states.Origin(states.digest({param.name: params[param.name] for param in used}), sorted(extra))
    fixed = device.place(fixed)

    losses: list[float] = []
    state = states.initial(jax.tree.map(master_copy, initial), optimizer, seed_data(seed), device)
    saved_at = None
    if path and os.path.lexists(path):
        state, losses = states.restore(state, path, origin, device)
        saved_at = len(losses)
        if steps is not None and saved_at > steps:
            raise GraphrtError(f"{path} has done {saved_at} steps, and `steps` is {steps}. Raise it, or start afresh.")
    states.require_same_everywhere(state, losses, origin, device)

    def save(snapshot: states.Snapshot) -> int:
        in_own_dtypes(snapshot, initial)
        states.save(snapshot, path or "", origin, device)
        return int(snapshot[states.STEP])

    step = Step(program, options, fetch, loss, optimizer, frozenset(extra), recompute)
    total = len(batches) if steps is None and isinstance(batches, Sized) else steps
    remaining = numbered(batches, len(losses), steps)
    try:
        with _Progress(len(losses), total, progress) as bar:
            for number, batch in remaining:
                # A state is saved only once it has given a finite loss. The step uses it up, so it is copied first.
                due = path and number % checkpoint_every == 0 and number != saved_at
                before = states.snapshot(state, losses) if due else None
                state, value = step(state, fixed, batch)
                if not math.isfinite(value):
                    raise GraphrtError(f"The loss is {value}. Check the batch for NaN, or lower the learning rate.")
                saved_at = save(before) if before else saved_at
                losses.append(value)
                bar.advance(value)
            if path and saved_at != len(losses):
                saved_at = save(states.snapshot(state, losses))
            trained = in_own_dtypes({name: to_host(array).copy() for name, array in state.weights.items()}, initial)
    except (GraphrtError, jax.errors.JaxRuntimeError) as error:
        kept = "" if saved_at is None else f" {path} still holds the state after {saved_at} steps."
        raise GraphrtError(f"Training stopped at step {len(losses)}: {error}{kept}") from error
    if steps is not None and len(losses) < steps:
        warnings.warn(f"The batches ran out after {len(losses)} of {steps} steps.", stacklevel=2)
    return Trained(
        {name: trained[name] if name in trained else to_host(params[name]) for name in params},
        {name: trained[name] for name in extra},
        losses,
    )


def _check_arguments(model: Any, loss: Any, optimizer: Any, steps: Any, checkpoint_every: Any) -> None:
    require("optax", extra="train")
    if not isinstance(model, Model):
        raise GraphrtError(f"`model` must be a Model, such as graphrt.load(path), but is a {type(model).__name__}.")
    if not callable(loss):
        raise GraphrtError(f"`loss` must be a function of (outputs, targets), but is a {type(loss).__name__}.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise GraphrtError(f"`optimizer` must be an optax optimiser, such as optax.adam(1e-4), but is {optimizer!r}.")
    for name, count in (("steps", 1 if steps is None else steps), ("checkpoint_every", checkpoint_every)):
        if not isinstance(count, int | np.integer) or count < 1:
            raise GraphrtError(f"`{name}` must be a positive integer, but is {count!r}.")


class _Progress:
    """A bar on the first process's stderr. It shows a moving average, since one batch's loss is noisy."""

    def __init__(self, done: int, total: int | None, shown: bool) -> None:
        self._recent: list[float] = []
        self._bar = require("tqdm", extra="train").tqdm(
            initial=done, total=total, unit="step", disable=not shown or jax.process_index() != 0, mininterval=0.5
        )

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, loss: float) -> None:
        self._recent = [*self._recent[-19:], loss]
        self._bar.set_postfix_str(f"loss={np.mean(self._recent):.4g}", refresh=False)
        self._bar.update()
