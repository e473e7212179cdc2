"""The command from start to end: read, train, score and write."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import graphrt
from graphrt import edit
from graphrt.cli.finetune import output
from graphrt.cli.finetune.arrays import arrays_job
from graphrt.cli.finetune.job import Job
from graphrt.cli.finetune.pictures import pictures_job
from graphrt.cli.finetune.plot import check_plot, write_plot
from graphrt.cli.finetune.resuming import check_checkpoint, notes_for
from graphrt.cli.finetune.texts import texts_job
from graphrt.cli.terminal import counted, progress, show, show_table, tell
from graphrt.edit.schemes import Scheme, scheme_of
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import kind_at, read_head
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.training import Trained
from graphrt.training.data.preprocessing import takes_pictures
from graphrt.training.dataset import batch_size_for
from graphrt.training.heads import head_weights
from graphrt.training.history import HELD_OUT, Figures
from graphrt.training.loop import Epochs, Loop, Saving, matches_paths
from graphrt.training.tasks import Objective, optimizer_for
from graphrt.training.tuning import Choice, Tuning

LORA_RATE, LEAST_HEAD_RATE = 1e-3, 3e-3
CALIBRATION_EXAMPLES = 256


def fine_tune(args: Namespace) -> None:
    require("optax", extra="train")
    destination = output.destination(args)
    if args.plot:
        check_plot(args)
    with progress("Loading the model"):
        model = source = graphrt.load(args.model, args.device)
    if scheme := scheme_of(source.program):
        if destination.suffix.lower() not in (".onnx", ".grt"):
            raise GraphrtError(f"Cannot write {destination}: a quantised model is written as .onnx or .grt.")
        tell(f"The model is quantised. It is dequantised, trained in floats, and quantised again as {scheme}.")
        model = edit.dequantize(source)
    with progress("Reading the data"):
        job = _job(model, args)
    output.require_writable(source, job.model, args, destination)
    free = job.model if _holds_arrays(Path(args.data)) else _with_free_batch(job.model)
    size = batch_size_for(prune(fetching(free.program, [job.output])), args.batch_size, len(job.training))
    objective = job.objective(free, size)
    show(
        f"{objective.description}: {counted(len(job.training), 'example')} to train on, {len(job.held_out):,} held out."
    )

    before, trained = _train(args, job, objective, size, output.is_edited(source, job.model))
    result = _with_weights(job.model, trained.params)
    kept = trained.best or trained.epochs[-1]
    columns = {"before": [*before.values()], "after": [kept[HELD_OUT + name] for name in _as_history(before)]}
    if scheme:
        with progress("Quantising"):
            result = _quantized(result, scheme, job, size, args.seed)
            if free is job.model:
                objective = job.objective(result, size)
                columns["quantised"] = [*objective.figures(objective.model, job.held_out, size).values()]
    rows = [
        (name, *(f"{value:.4g}" for value in values)) for name, *values in zip(before, *columns.values(), strict=True)
    ]
    show_table([("held out", *columns), *rows], right=(1, 2, 3))
    if not columns["after"][0] < columns["before"][0]:
        tell(f"graphrt: warning: The held-out {next(iter(before))} did not fall. Try another --learning-rate.")
    output.write(source, result, args, destination)
    if args.plot:
        write_plot(args.plot, before, trained)
        show(f"Wrote {args.plot}")


def _job(model: Model, args: Namespace) -> Job:
    for path in (Path(args.data), args.validation):
        if isinstance(path, Path) and path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".zip"):
            advice = "Unpack it" if path.suffix.lower() == ".zip" else "Save it as CSV, in UTF-8"
            if kind_at(path) != "numpy":
                raise GraphrtError(f"{path} is not a text file. {advice}.")
    if _holds_arrays(Path(args.data)):
        return arrays_job(model, args)
    return pictures_job(model, args) if takes_pictures(model.program.inputs) else texts_job(model, args)


def _holds_arrays(path: Path) -> bool:
    return not path.is_dir() and (path.suffix.lower() in (".npz", ".npy") or read_head(path).startswith(b"PK\3\4"))


def _with_free_batch(model: Model) -> Model:
    """An export for one example at a time trains on whole batches, if its weights serve for those too."""
    if any(isinstance((item.type.shape or [None])[0], int) for item in model.program.inputs):
        with suppress(GraphrtError):
            free = edit.free_batch(model)
            if {p for p in model.program.params if p.trainable} == {p for p in free.program.params if p.trainable}:
                return free
    return model


def _train(args: Namespace, job: Job, objective: Objective, size: int, edited: bool) -> tuple[Figures, Trained]:
    """The held-out figures before training, and the run's result."""
    epoch, saving = job.training.batches_per_epoch(size), None
    if args.checkpoint:
        saving = Saving(Path(args.checkpoint), epoch, notes=notes_for(args, job, size, edited))
        check_checkpoint(args, job, objective, size, dict(saving.notes))
    tuning = Tuning(objective.model, [objective.output], _choice(args, job, saving), {}, args.seed)
    optimizer = _optimizer(args, job, tuning, args.epochs * epoch)
    with progress("Scoring the model"):
        tuning.split_front(job.training.sample(size))

        def score(weights: dict[str, Any]) -> Figures:
            return objective.figures(tuning.model_with(weights), job.held_out, size, tuning.front)

        before = score(tuning.weights | tuning.statistics)
    _describe(tuning, job)
    monitor, patience = _monitor(args.monitor, before), args.patience or None
    epochs = Epochs(epoch, lambda weights: _as_history(score(weights)), monitor, patience, _report)
    loop = Loop(tuning, optimizer, epochs, saving, args.seed)
    steps = range(loop.history.steps, args.epochs * epoch)
    batches = job.training.shuffled(size, args.seed, steps, tuning.front)
    trained = loop.run(objective.loss, batches, steps.stop, args.recompute, progress=True)
    if len(trained.losses) < steps.stop:
        tell(f"Stopped early: the held-out {monitor} has not improved for {counted(args.patience, 'epoch')}.")
    if trained.best:
        show(f"Keeping the weights of epoch {trained.best['epoch']} of {trained.epochs[-1]['epoch']}.")
    return before, trained


def _choice(args: Namespace, job: Job, saving: Saving | None) -> Choice:
    only = [name for pattern in args.train_only for name in (_head(job) if pattern == "head" else [pattern])]
    by_path = matches_paths(saving.path if saving else None)
    return Choice(args.freeze, only, args.lora, args.training_mode, job.new_head, by_path)


def _optimizer(args: Namespace, job: Job, tuning: Tuning, steps: int) -> Any:
    """A new head has far to go, so it learns faster; unless it is all that trains, and the rate is given."""
    rate = args.learning_rate or (LORA_RATE if args.lora else job.learning_rate)
    head = _head(job) if args.head_learning_rate or args.train_only == ["head"] else job.new_head
    as_given = args.learning_rate and tuning.weights.keys() <= set(head)
    return optimizer_for(
        rate, steps, head, args.head_learning_rate or (rate if as_given else max(rate, LEAST_HEAD_RATE))
    )


def _head(job: Job) -> tuple[str, ...]:
    if not (names := job.new_head or head_weights(job.model, job.output)):
        raise GraphrtError(
            f"{job.output!r} does not come from a head. Choose layers by their paths, with --train-only."
        )
    return names


def _describe(tuning: Tuning, job: Job) -> None:
    trained, total = (sum(array.size for array in each.values()) for each in (tuning.weights, tuning.used))
    once = tuning.front and not job.training.augmented
    tell(f"Training {trained:,} numbers; the model has {total:,}.{' Its frozen front runs once.' if once else ''}")


def _as_history(figures: Figures) -> Figures:
    """The first figure is the loss, whatever the objective calls it."""
    return dict(zip(["loss", *list(figures)[1:]], figures.values(), strict=True))


def _monitor(asked: str | None, figures: Figures) -> str:
    """Any part of a figure's name will do, such as "recall"."""
    wanted = (asked or "loss").replace("-", " ").replace("_", " ")
    names = dict(zip(figures, _as_history(figures), strict=True)) | {"loss": "loss"}
    if not (found := [key for name, key in names.items() if wanted in name]):
        raise GraphrtError(f"--monitor is {asked!r}, but the figures are {', '.join(map(repr, figures))}.")
    return found[0]


def _report(figures: Figures) -> None:
    names = [name.removeprefix(HELD_OUT) for name in figures if name.startswith(HELD_OUT)]
    training = ", ".join(f"{name} {figures[name]:.4g}" for name in names if name in figures)
    held_out = ", ".join(f"{name} {figures[HELD_OUT + name]:.4g}" for name in names)
    tell(f"Epoch {figures['epoch']}: {training}; held out: {held_out}")


def _with_weights(model: Model, params: dict[str, Any]) -> Model:
    """The objective's model may lack weights that only other outputs read, or have other constants."""
    trained = {
        name: params[name] for name, old in model.params.items() if name in params and params[name].shape == old.shape
    }
    return Model(model.program, model.params | trained, model.device)


def _quantized(model: Model, scheme: Scheme, job: Job, size: int, seed: int) -> Model:
    size = batch_size_for(model.program, None, size)
    count = min(-(-CALIBRATION_EXAMPLES // size), job.training.batches_per_epoch(size))
    batches = (inputs for inputs, _ in job.training.shuffled(size, seed, range(count)))
    return edit.quantize(model, scheme.kind, batches if scheme.calibrated else None)
