"""A job's training run: the optimiser, the epochs and their figures, on one device or on a mesh."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from graphrt.errors import GraphrtError
from graphrt.forks import claim_jax
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.tasks import fields, migration
from graphrt.tasks.dataset import batch_size_for
from graphrt.tasks.heads import head_weights
from graphrt.tasks.options import Options, Schedule
from graphrt.tasks.samples import Samples
from graphrt.tasks.solving import solved_head
from graphrt.tasks.source import variant
from graphrt.tasks.task import Figures, Job, Report
from graphrt.training.history import HELD_OUT
from graphrt.training.loop import Epochs, Loop, Saving, matches_paths
from graphrt.training.lora import with_factors
from graphrt.training.tuning import Choice, Tuning

DEFAULTS = {"epochs": 10, "patience": 5, "batch_size": 32, "learning_rate": 1e-4}
LORA_RATE, LEAST_HEAD_RATE = 1e-3, 3e-3


@dataclass(frozen=True)
class Run:
    params: dict[str, Any]
    before: Figures  # The held-out figures of epoch 0.
    epochs: list[Figures]
    best: Figures | None


def train(
    job: Job, judge: Samples, before: Report, digest: str, options: Options, schedule: Schedule, mesh: Any, edited: bool
) -> Run:
    """`judge` holds the held-out examples, and `before` is its report on the start. `digest` is the training data's.

    `edited` says that the result differs from the source in more than its weights.
    """
    defaults: dict[str, Any] = DEFAULTS | dict(job.defaults)
    needed = prune(fetching(job.trained.program, job.fetch))
    size = batch_size_for(needed, options.batch_size, int(defaults.pop("batch_size")), len(job.batches))
    usual_rate = defaults.pop("learning_rate")
    usual_rate = LORA_RATE if schedule.lora and not defaults.get("lora") else usual_rate
    usual_rate = DEFAULTS["learning_rate"] if schedule.lora == 0 and defaults.get("lora") else usual_rate
    schedule = replace(Schedule(**defaults), **fields.changed(schedule))
    epoch = job.batches.batches_per_epoch(size)
    total, saving = (schedule.epochs or 1) * epoch, None
    if schedule.checkpoint:
        facts = _facts(judge, digest, size, options, schedule)
        notes = {"edited": edited, "recipe": not migration.is_early(schedule.checkpoint)}
        saving = Saving(schedule.checkpoint, epoch, facts, notes)
    model = job.trained if mesh is None else variant(job.trained, device=mesh, executor="auto")
    tuning = Tuning(model, list(job.fetch), _choice(job, schedule), {}, options.seed)
    tuning.split_front(job.batches.sample(size))

    def score(params: Mapping[str, Any]) -> Figures:
        if job.figures and job.held_out:
            return job.figures(variant(job.trained, tuning.program, params), job.held_out, size, tuning.front)
        return _spaced(judge.report(with_weights(job.model, params)).figures)

    def validate(weights: Mapping[str, Any]) -> Figures:
        if not job.scores_factors:
            return score(tuning.results(weights)[0])
        return _spaced(judge.report(variant(job.model, with_factors(job.model.program, weights), weights)).figures)

    first = score(tuning.params) if job.figures else _spaced(before.figures)
    monitor, better = _monitor(schedule.monitor, first, job, before)
    _describe(tuning, job, options)
    epochs = Epochs(
        epoch,
        validate,
        monitor,
        schedule.patience or None,
        lambda figures: _report(figures, options),
        better,
    )
    loop = Loop(tuning, _optimizer(job, schedule, usual_rate, tuning, total), epochs, saving, options.seed)
    if (done := loop.history.steps) and schedule.checkpoint:
        migration.score_again(schedule.checkpoint, loop.history, validate)
        options.report(f"Resuming from {schedule.checkpoint}, after epoch {done // epoch} of {schedule.epochs}.")
    batches = job.batches.shuffled(size, options.seed, range(done, total), tuning.front)
    replays = done and schedule.checkpoint and migration.can_replay(schedule.checkpoint, judge.predictor.task)
    opening = next(job.batches.shuffled(size, options.seed, [0], tuning.front)) if replays else None
    trained = loop.run(job.loss, batches, total, schedule.recompute, options.progress, first=opening)
    if len(trained.losses) < total:
        options.report(f"Stopped early: the held-out {monitor} has not improved for {schedule.patience} epochs.")
    kept, params = trained.best or trained.epochs[-1], trained.params
    options.report(f"Keeping the weights of epoch {kept['epoch']} of {trained.epochs[-1]['epoch']}.")
    if job.solvable and (solved := solved_head(job, tuning, params, size, options.seed)):
        figures = score(params | solved)
        gains = {name: (n - kept[HELD_OUT + name]) * (-1 if _is_error(name) else 1) for name, n in figures.items()}
        if (gains[monitor], gains["loss"]) > (0, 0) and (job.fresh or min(gains.values()) >= 0):
            options.report(f"Solving for the head on its features does better; held out: {_listed(figures)}")
            params = params | solved
    return Run(params, first, trained.epochs, trained.best)


def with_weights(model: Model, params: Mapping[str, Any]) -> Model:
    """The model that trains may lack weights that only other outputs read, or have other constants."""
    alike = (name for name, old in model.params.items() if name in params and params[name].shape == old.shape)
    return variant(model, params={name: params[name] for name in alike})


def mesh_and_local(model: Any, loading: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The mesh that the steps run on, if any, and how to load the model for all else: on one device of this process."""
    claim_jax()
    mesh = loading.get("device", getattr(model, "device", None))
    if not isinstance(mesh, jax.sharding.Mesh):
        return None, dict(loading)
    return mesh, {**loading, "device": "cpu" if mesh.local_devices[0].platform == "cpu" else mesh.local_devices[0]}


def is_first(mesh: Any) -> bool:
    """Whether this is the process that speaks and writes."""
    return mesh is None or mesh.devices.flat[0].process_index == jax.process_index()


@contextmanager
def first_writes(mesh: Any) -> Iterator[bool]:
    """Yields whether this process is to write. No process goes on before that is done, or as if it had worked."""
    if mesh is None or not mesh.is_multi_process:
        yield True
        return
    from jax.experimental.multihost_utils import process_allgather

    worked = False
    try:
        yield is_first(mesh)
        worked = True
    finally:
        everywhere = process_allgather(np.array(worked)).all()
    if not everywhere:
        raise GraphrtError("The first process could not write the result. Its own error says why.")


def optimizer_for(
    peak_rate: float, steps: int, head: Collection[str] = (), head_rate: float = 0, scales: Mapping[str, Any] = {}
) -> Any:
    """Adam on clipped gradients. Its rate rises for a tenth of the steps, and then falls along a cosine.

    A parameter in `scales` trains as if it were measured in that unit.
    """

    def times(factors: Mapping[str, Any]) -> Any:
        return optax.stateless(lambda tree, _: {n: (x * factors.get(n, 1)).astype(x.dtype) for n, x in tree.items()})

    rising = steps // 10
    rate = optax.warmup_cosine_decay_schedule(peak_rate / (rising + 1), peak_rate, rising, steps)
    clipped = optax.chain(times(scales), optax.clip_by_global_norm(1.0))
    return optax.chain(clipped, optax.adam(rate), times(dict.fromkeys(head, head_rate / peak_rate)), times(scales))


def _facts(judge: Samples, digest: str, size: int, options: Options, schedule: Schedule) -> dict[str, Any]:
    """What a checkpoint of this run depends on, beside what the loop knows itself."""
    shared, weights, recipe = not isinstance(schedule.validation, Path), options.class_weights, judge.predictor.recipe
    return {
        "--seed": options.seed,
        "--validation": (schedule.validation or 0.2) if shared else "DATA",
        "--batch-size": size,
        "--ignore-label": options.ignore_label,
        "--class-weights": ",".join(map(str, weights)) if isinstance(weights, tuple) else weights,
        "data to train on": digest,
        "data to hold out": judge.examples.digest,
        "preprocessing": repr((recipe.picture, recipe.text, options.flip, options.crop)),
    }


def _choice(job: Job, schedule: Schedule) -> Choice:
    only = [name for pattern in schedule.train_only for name in (_head(job) if pattern == "head" else [pattern])]
    freeze, by_path = [*schedule.freeze, *job.frozen], matches_paths(schedule.checkpoint)
    return Choice(freeze, only, schedule.lora, schedule.training_mode, (*job.head, *job.scales), by_path)


def _optimizer(job: Job, schedule: Schedule, usual_rate: float, tuning: Tuning, steps: int) -> Any:
    """A new head has far to go, so it learns faster; unless it is all that trains, and the rate is given."""
    rate = schedule.learning_rate or usual_rate
    head = _head(job) if schedule.head_learning_rate or schedule.train_only == ("head",) else job.head
    as_given = schedule.learning_rate and tuning.weights.keys() <= set(head)
    head_rate = schedule.head_learning_rate or (rate if as_given else max(rate, LEAST_HEAD_RATE))
    return optimizer_for(rate, steps, head, head_rate, job.scales)


def _head(job: Job) -> tuple[str, ...]:
    names = job.head or tuple(name for value in job.fetch for name in head_weights(job.trained, value))
    if not names:
        raise GraphrtError(
            f"{job.fetch[0]!r} does not come from a head. Choose layers by their paths, with --train-only."
        )
    return names


def _monitor(asked: str | None, figures: Figures, job: Job, before: Report) -> tuple[str, str]:
    """The figure that makes an epoch the best, and the way in which it improves. Any part of its name will do."""
    main = before.figure.replace("_", " ")
    wanted = (asked or ("loss" if job.figures else main)).replace("-", " ").replace("_", " ")
    spelled = {"mae": "absolute error", "mse": "loss", "mean squared error": "loss"}.get(wanted, wanted)
    if not (found := [name for name in figures if name == wanted] or [name for name in figures if spelled in name]):
        raise GraphrtError(f"--monitor is {asked!r}, but the figures are {', '.join(map(repr, figures))}.")
    return found[0], "lower" if _is_error(found[0]) else before.better if found[0] == main else "higher"


def _is_error(figure: str) -> bool:
    return figure == "loss" or "error" in figure


def _spaced(figures: Figures) -> Figures:
    return {name.replace("_", " "): value for name, value in figures.items()}


def _describe(tuning: Tuning, job: Job, options: Options) -> None:
    trained, total = (sum(array.size for array in each.values()) for each in (tuning.weights, tuning.used))
    once = " Its frozen front runs once." if tuning.front and not job.batches.augmented else ""
    options.report(f"Training {trained:,} numbers; the model has {total:,}.{once}")


def _report(figures: Figures, options: Options) -> None:
    held_out = {name.removeprefix(HELD_OUT): value for name, value in figures.items() if name.startswith(HELD_OUT)}
    training = {name: figures[name] for name in ("loss", *held_out) if name in figures}
    options.report(f"Epoch {figures['epoch']}: {_listed(training)}; held out: {_listed(held_out)}")


def _listed(figures: Figures) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
