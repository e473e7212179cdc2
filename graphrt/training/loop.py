"""The training loop: steps, epochs and the checkpoint."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.runtime.inputs import seed_data
from graphrt.training import state as states
from graphrt.training.batches import Batch, narrowed
from graphrt.training.history import Figures, History
from graphrt.training.losses import weighted_means
from graphrt.training.step import Step
from graphrt.training.tuning import Tuning
from graphrt.training.weights import in_own_dtypes, master_copy


@dataclass(frozen=True, eq=False)
class Trained:
    """What `train` returns. With validation, the weights are those of the best epoch."""

    params: dict[str, np.ndarray] = field(repr=False)  # All of the model's, for `Model` or `export_weights`.
    extra: dict[str, np.ndarray] = field(repr=False)
    losses: list[float]  # One for each step, those before a resume included.
    epochs: list[Figures] = field(default_factory=list, repr=False)
    best: Figures | None = None  # That of `epochs` whose weights these are.


@dataclass(frozen=True)
class Epochs:
    """What happens after every `steps` steps, and after the last."""

    steps: int
    validate: Callable[[states.Snapshot], Figures] | None = None  # Gets the trained weights and statistics.
    monitor: str = "loss"
    patience: int | None = None
    callback: Callable[[Figures], Any] | None = None


@dataclass(frozen=True)
class Saving:
    path: Path
    every: int
    notes: Mapping[str, Any] = field(default_factory=dict)


def matches_paths(checkpoint: Path | None) -> bool:
    """Whether patterns fit layers' paths. A run that began when they fitted only names keeps its choice."""
    return not (checkpoint and os.path.lexists(checkpoint)) or bool(states.notes_in(checkpoint).get("by_path"))


class Loop:
    """A run, at its start or where its checkpoint left off."""

    def __init__(self, tuning: Tuning, optimizer: Any, epochs: Epochs, saving: Saving | None, seed: int) -> None:
        self.tuning, self.optimizer, self.epochs, self.saving = tuning, optimizer, epochs, saving
        self.device, self.history = tuning.model._options.device, History(epochs.monitor, epochs.patience)
        notes = {**(saving.notes if saving else {}), "by_path": tuning.choice.by_path}
        self.origin = states.Origin(states.digest(tuning.used), sorted(tuning.extra), notes)
        weights, statistics = jax.tree.map(master_copy, (tuning.weights, tuning.statistics))
        self.state = states.initial(weights, statistics, optimizer, seed_data(seed), self.device)
        self.saved_at: int | None = None
        self.stopped = False  # Early: for lack of progress, or by the callback.
        if saving and os.path.lexists(saving.path):
            self.state = states.restore(self.state, self.history, saving.path, self.origin, self.device)
            self.saved_at = self.history.steps
            if epochs.validate is None:
                self.history.best, self.history.best_step = {}, None
            self.stopped = self.history.out_of_patience
        states.require_same_everywhere(self.state, self.history, self.origin, self.device)

    def run(
        self, loss: Callable[..., Any], batches: Iterable[Batch], total: int | None, recompute: bool, progress: bool
    ) -> Trained:
        """Take a step on each of the remaining `batches`. `total` counts those that are done too."""
        tuning, history, saving = self.tuning, self.history, self.saving
        program = tuning.training_program()
        step = Step(program, tuning.model._options, loss, self.optimizer, frozenset(tuning.extra), recompute)
        untrained = tuning.used.keys() - tuning.weights.keys() - tuning.statistics.keys()
        read = (name for name, _, _ in program.params if name in untrained)
        fixed = self.device.place({name: narrowed(f"Parameter {name!r}", tuning.used[name]) for name in read})
        recent: list[Figures] = []
        with self._explained(), _Progress(history.steps, total, progress) as bar:
            for batch in () if self.stopped else batches:
                # A state is saved only once it has given a finite loss. The step uses it up, so it is copied first.
                due = saving and history.steps % saving.every == 0 and history.steps != self.saved_at
                before = states.snapshot(self.state, history) if due else None
                self.state, figures = step(self.state, fixed, batch)
                if not math.isfinite(value := figures["loss"]):
                    raise GraphrtError(f"The loss is {value}. Check the batch for NaN, or lower the learning rate.")
                if before:
                    self._save(before)
                history.losses.append(value)
                recent.append(figures)
                bar.advance(value)
                if history.steps % self.epochs.steps == 0:
                    self._end_epoch(recent, bar)
                if self.stopped:
                    break
            if history.unreported:
                self._end_epoch(recent or [{"loss": history.losses[-1]}], bar)
            if saving and self.saved_at != history.steps:
                self._save(states.snapshot(self.state, history))
            params, extra = tuning.results(history.best or states.host_weights(self.state))
        return Trained(params, extra, history.losses, history.epochs, history.best_epoch)

    def _end_epoch(self, recent: list[Figures], bar: "_Progress") -> None:
        epochs, history = self.epochs, self.history
        place = {"epoch": math.ceil(history.steps / epochs.steps), "step": history.steps}
        means = weighted_means((figures, 1) for figures in recent)
        recent.clear()
        weights = states.host_weights(self.state) if epochs.validate else {}
        held_out = epochs.validate(weights) if epochs.validate else {}
        figures = history.add_epoch(place | means, held_out, weights)
        if epochs.callback:
            with bar.hidden():
                self.stopped = bool(epochs.callback(dict(figures)))
        self.stopped |= history.out_of_patience

    def _save(self, snapshot: states.Snapshot) -> None:
        assert self.saving
        in_own_dtypes(snapshot, self.tuning.weights | self.tuning.statistics)
        states.save(snapshot, self.saving.path, self.origin, self.device)
        self.saved_at = int(snapshot[states.STEP])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (GraphrtError, jax.errors.JaxRuntimeError) as error:
            kept = ""
            if self.saving and self.saved_at is not None:
                kept = f" {self.saving.path} still holds the state after {self.saved_at} steps."
            raise GraphrtError(f"Training stopped at step {self.history.steps}: {error}{kept}") from error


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

    def hidden(self) -> Any:
        """A block in which others may print."""
        return self._bar.external_write_mode()
