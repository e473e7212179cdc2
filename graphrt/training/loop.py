"""The training loop: steps, epochs and the checkpoint."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.schema import is_random
from graphrt.runtime.dispatch import Env
from graphrt.runtime.inputs import seed_data
from graphrt.training import origin as origins
from graphrt.training import state as states
from graphrt.training.batches import Batch, narrowed
from graphrt.training.history import Figures, History, direction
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
    better: str | None = None  # "lower" or "higher", unless the name of `monitor` says which.


@dataclass(frozen=True)
class Saving:
    path: Path
    every: int
    facts: Mapping[str, Any] = field(default_factory=dict)  # What decides the run and only the caller knows.
    notes: Mapping[str, Any] = field(default_factory=dict)  # What is recorded, and not compared.


def matches_paths(checkpoint: Path | None) -> bool:
    """Whether patterns fit layers' paths. A run that began when they fitted only names keeps its choice."""
    return origins.follows(checkpoint, "by_path")


class Loop:
    """A run. If its checkpoint exists, `history` is that of the steps done, and `run` goes on from there."""

    def __init__(self, tuning: Tuning, optimizer: Any, epochs: Epochs, saving: Saving | None, seed: int) -> None:
        self.tuning, self.optimizer, self.epochs, self.saving = tuning, optimizer, epochs, saving
        self.device = tuning.model._options.device
        self.history = History(epochs.monitor, epochs.patience, direction(epochs.monitor, epochs.better))
        weights, statistics = jax.tree.map(master_copy, (tuning.weights, tuning.statistics))
        self.state = states.initial(weights, statistics, optimizer, seed_data(seed), self.device)
        self._untrained = tuning.used.keys() - tuning.weights.keys() - tuning.statistics.keys()
        self.origin = self._origin(seed)
        self.saved_at: int | None = None
        self.stopped = False  # Early: for lack of progress, or by the callback.
        self.changed: str | None = None  # What differs from the checkpoint's run, and may for the steps that are left.
        self._same_start = True
        if saving and os.path.lexists(saving.path):
            self._recall(saving.path)

    def run(
        self,
        loss: Callable[..., Any],
        batches: Iterable[Batch],
        total: int | None,
        recompute: bool,
        progress: bool,
        first: Batch | None = None,
    ) -> Trained:
        """Take a step on each of the remaining `batches`. `total` counts those that are done too.

        `first` is the batch of the run's first step, which a resumed run takes again to see that it is the same run.
        """
        tuning, history, saving = self.tuning, self.history, self.saving
        program = tuning.training_program()
        step = Step(program, tuning.model._options, loss, self.optimizer, frozenset(tuning.extra), recompute)
        read = (name for name, _, _ in program.params if name in self._untrained)
        fixed = self.device.place({name: narrowed(f"Parameter {name!r}", tuning.used[name]) for name in read})
        if saving and self.saved_at is not None:
            batches = self._remaining(saving.path, batches, total)
            self._resume(saving.path, step, fixed, first)
        states.require_same_everywhere(self.state, history, self.origin, self.device)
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

    def _origin(self, seed: int) -> origins.Origin:
        tuning, saving, history = self.tuning, self.saving, self.history
        if not saving:
            return origins.Origin(origins.digest(tuning.used), [], {}, {}, None, None, {})
        facts = {**saving.facts, "`training_mode`": bool(tuning.choice.training_mode)}
        facts |= {"`monitor`": history.monitor, "`better`": history.better} if self.epochs.validate else {}
        settings = {
            "settings of the optimiser": origins.optimizer_digest(self.optimizer, self.state.weights),
            "`validation`": bool(self.epochs.validate) or None,
            "`epoch_steps`": int(self.epochs.steps) if self.epochs.validate else None,
        }
        start = origins.digest(tuning.weights | {"": seed_data(seed)})
        frozen = {name: tuning.used[name] for name in sorted(self._untrained)}
        notes = {**saving.notes, "by_path": tuning.choice.by_path}
        params, by_name = origins.digest(tuning.used), origins.digests_by_name(frozen)
        return origins.Origin(params, sorted(tuning.extra), facts, settings, start, by_name, notes)

    def _recall(self, path: Path) -> None:
        """Take up the history of the checkpoint, unless what it records shows that it is another run's."""
        then, now, history = origins.origin_in(path), self.origin, self.history
        if found := origins.difference(then.facts, now.facts):
            raise origins.another_run(path, found)
        states.require_alike(self.state, path)
        if then.params != now.params:
            raise origins.another_run(path, "another model or output: the parameters that it read had other values")
        self.changed = origins.difference(then.settings, now.settings)
        if then.start is None:  # What was drawn at random may have been drawn in another way.
            self._same_start = not (self.tuning.extra or any(map(is_random, self.tuning.training_program().walk())))
        elif then.start != now.start:
            self._same_start, self.changed = False, "another seed, or other first values of the new weights"
        self.origin = replace(now, start=then.start)
        states.read_history(history, path)
        self.saved_at = history.steps
        if self.epochs.validate is None:
            history.best, history.best_step = {}, None

    def _remaining(self, path: Path, batches: Iterable[Batch], total: int | None) -> Iterable[Batch]:
        done, batches = self.history.steps, iter(batches)
        if total is not None and done > total:
            raise GraphrtError(f"{path} has done {done} steps, and this run has {total}. Ask for more, or remove it.")
        following = list(itertools.islice(batches, 1))
        if self.changed and (self.history.out_of_patience or not following):
            raise GraphrtError(
                f"{path} holds a finished run with {self.changed}, so nothing would be trained. "
                "To go on, ask for more steps. To start afresh, remove it or choose another path."
            )
        return itertools.chain(following, batches)

    def _resume(self, path: Path, step: Step, fixed: Env, first: Batch | None) -> None:
        """The first loss depends on what no digest can cover: the model's ops, and the code of the loss."""
        history = self.history
        if first is not None and history.losses and self._same_start:
            self.state, figures = step(self.state, fixed, first)
            narrow = any(array.dtype.itemsize < 4 for array in self.tuning.used.values())
            tolerance = 2e-2 if narrow or step.options.precision != "float32" else 1e-4
            if not math.isclose(now := figures["loss"], then := history.losses[0], rel_tol=tolerance, abs_tol=1e-6):
                found = f"another loss, model or first batch (its first loss was {then:.6g}, and is now {now:.6g})"
                raise origins.another_run(path, found)
        self.state = states.restore(self.state, path, self.device)
        if history.best and not history.unreported and history.is_best(history.epochs[-1]):
            # Old runs took some figures for best when they were worst.
            history.best, history.best_step, self.saved_at = states.host_weights(self.state), history.steps, None
        self.stopped = history.out_of_patience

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
