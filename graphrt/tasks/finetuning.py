"""`finetune` from start to end: read, train, write, read back and score."""

import functools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.metadata import CLASS_METADATA
from graphrt.model import Model
from graphrt.tasks import fields, plots, writing
from graphrt.tasks.data.preprocessing import preprocessing_for
from graphrt.tasks.ecosystems.ultralytics import TASK_NAMES
from graphrt.tasks.evaluation import examples_to_score
from graphrt.tasks.examples import Examples, gathered
from graphrt.tasks.options import Options, Schedule, data_path, options_from
from graphrt.tasks.prediction import Predictor
from graphrt.tasks.recipe import Recipe, with_recipe
from graphrt.tasks.samples import Samples
from graphrt.tasks.source import Source, open_source, variant
from graphrt.tasks.table import task_for
from graphrt.tasks.task import Job, Report, Task

HELD_OUT_SHARE = 0.2


class Tuned(NamedTuple):
    model: Model
    before: Report  # On the held-out examples.
    after: Report
    written: list[Path]


def finetune(source: Any, data: Any, **options: Any) -> Model:
    """Train a copy of `source`, a path or a Model, on the folder or file `data`. The result carries its recipe.

    `options` are the flags of `graphrt finetune`, as keywords. A file is written only with `output`. `device` may be a
    mesh, also over several processes, which all make this call. Remarks go to stderr unless `progress` is false, or to
    the function `report`. A result that is worse than the source on the held-out examples is an error.
    """
    options.setdefault("progress", True)
    if options["progress"]:
        options.setdefault("report", functools.partial(print, file=sys.stderr))
    tuned = tune(source, data, **options)
    for name, value in tuned.after.figures.items() if options.get("report") else ():
        options["report"](f"Held-out {name}: {tuned.before.figures[name]:.4g} before, and {value:.4g} after.")
    return tuned.model


def tune(model: Any, data: Any, **given: Any) -> Tuned:
    require("optax", extra="train")
    import jax

    from graphrt.edit import dequantize, quantize
    from graphrt.edit.schemes import scheme_of
    from graphrt.tasks import migration, running

    own = fields.names_of(Schedule)
    options, loading = options_from(given, *own)
    schedule = fields.checked(Schedule, {name: given[name] for name in own if name in given}, "option")
    inputs: tuple[Any, ...] = (data, schedule.validation, options.tokenizer, options.dictionary, options.old_dictionary)
    writing.check_destinations(model, schedule, [Path(item) for item in inputs if fields.PATH.accepts(item)])
    mesh, loading = running.mesh_and_local(model, loading)
    if not running.is_first(mesh):
        options = replace(options, progress=False, report=lambda _: None)
    original = source = open_source(model, loading)
    scheme = scheme_of(source.model.program)
    if kind := schedule.quantize or (scheme and scheme.kind):
        writing.require_any_model(schedule.output, "a quantised model is written as .onnx or .grt")
    elif schedule.max_drop is not None or schedule.keep:
        raise GraphrtError("--max-drop and --keep are for --quantize. Add that, or leave them out.")
    if scheme:
        options.report(f"The model is quantised. It is dequantised, trained in floats, and quantised again as {kind}.")
        source = replace(source, model=dequantize(source.model), probes={})
    source, path = replace(source, early=migration.is_early(schedule.checkpoint)), data_path(data)
    options = migration.with_its_task(source, path, options) if source.early else options
    task = task_for(source, path, options, training=True)
    training, held_out = _examples(source, task, path, options, schedule)
    if source.early:
        source, held_out = (
            migration.with_its_recipe(source, task, training),
            migration.unseen(held_out, training, options),
        )
    with jax.enable_x64(True):  # 64-bit inputs and weights stay exact, as in `run`.
        job = task.job(source, training, held_out, options)
        if source.early and schedule.checkpoint:
            migration.require_its_data(schedule.checkpoint, task, job, training, held_out, options)
        recipe = _recipe(original, task, job)
        start = variant(job.model, job.model.program.with_metadata(_metadata(original.model, job.model, recipe)))
        writing.require_writable(original, start, schedule.output)
        if schedule.quantize:  # What it would refuse shows before the training.
            quantize(start, "float16", keep=schedule.keep)
        _describe(source, job, len(training), len(held_out), options)
        quiet = replace(options, batch_size=None, progress=False)
        judge = Samples(Predictor(start, task, replace(job.recipe, task=task.name), quiet), held_out, labelled=True)
        before = judge.report(_in_float32(start if job.head else original.model))
        trained = running.train(
            job, judge, before, training.digest, options, schedule, mesh, _is_edited(original.model, start)
        )
    result = running.with_weights(start, trained.params)
    if kind:
        result = _quantized(result, kind, training, judge, schedule, options.report)
    with writing.read_back(original, result, schedule.output) as copy:
        _require_no_worse(before, after := judge.report(_in_float32(copy)), job, schedule, options)
    written = []
    with running.first_writes(mesh) as writes:
        if writes and schedule.output:
            written += writing.write(original, result, schedule.output)
        if writes and schedule.plot:
            plots.write_run(schedule.plot, trained, replace(judge.predictor, model=result), held_out)
            written.append(schedule.plot)
    return Tuned(result, before, after, written)


def _examples(
    source: Source, task: Task, path: Path, options: Options, schedule: Schedule
) -> tuple[Examples, Examples]:
    """Those to train on, and those that are held out."""
    training, held_out = gathered(task.read(source, path, options), path, task.stratum).own_split()
    if isinstance(schedule.validation, Path):
        held_out = examples_to_score(source, task, data_path(schedule.validation), options)
    elif schedule.validation or not len(held_out):
        return training.split(schedule.validation or HELD_OUT_SHARE, options.seed, by_copies=not source.early)
    if not len(training):
        raise GraphrtError(f"{path} has only held-out examples, and none to train on.")
    if source.early:
        return training, held_out
    copies = training.copies_in(held_out)
    if 2 * copies.sum() > len(training):  # Then it is meant.
        options.report("Most training examples are held-out ones too, so the figures say nothing about new examples.")
    elif copies.any():
        options.report(f"{copies.sum():,} training examples are copies of held-out ones, and are left out.")
        training = training.only(~copies)
    return training, held_out


def _recipe(source: Source, task: Task, job: Job) -> Recipe:
    """Arrays say nothing about raw items, so a model that keeps its layers keeps its task."""
    if (
        task.name == "arrays"
        and source.recipe.task not in (None, "arrays")
        and job.model.program == source.model.program
    ):
        return source.recipe
    return replace(job.recipe, task=task.name)


def _metadata(source: Model, result: Model, recipe: Recipe) -> dict[str, str]:
    """What a new head has dropped is written anew. Ultralytics goes by its own name for the task."""
    listed = {key: source.metadata[key] for key in CLASS_METADATA if key in source.metadata and recipe.classes}
    metadata = result.metadata | listed
    names = {task: name for name, task in TASK_NAMES.items() if metadata.get("task") in TASK_NAMES}
    return with_recipe(metadata, recipe) | ({"task": names[recipe.task]} if recipe.task in names else {})


def _is_edited(source: Model, result: Model) -> bool:
    """Whether the source with the result's weights would compute something else, or say something untrue."""
    stated = (*CLASS_METADATA, *source.metadata)
    return result.program != source.program or any(source.metadata.get(k) != result.metadata.get(k) for k in stated)


def _in_float32(model: Model) -> Model:
    """`--precision` is for the training. The figures are those that the file gives without it."""
    return model if model._settings["precision"] == "float32" else variant(model, precision="float32")


def _describe(source: Source, job: Job, training: int, held_out: int, options: Options) -> None:
    if job.recipe.picture and job.recipe.picture.mean and job.recipe.picture.size:
        origin = f" (see {source.found.origins['picture']})" if source.recipe.picture else ""
        options.report(f"Pictures are {preprocessing_for(job.model.program.inputs, job.recipe.picture)}{origin}.")
    options.report(
        f"{job.description}: {training:,} example{'s' * (training != 1)} to train on, {held_out:,} held out."
    )


def _quantized(model: Model, kind: str, training: Examples, judge: Samples, schedule: Schedule, say: Any) -> Model:
    """If the bound cannot be met, the training is not thrown away."""
    from graphrt.tasks.quantizing import quantized

    held_out, bounds = (
        replace(judge, predictor=replace(judge.predictor, model=model)),
        (schedule.max_drop, schedule.keep),
    )
    try:
        return quantized(model, replace(held_out, examples=training), held_out, kind, *bounds, lambda r: say(str(r)))
    except GraphrtError as error:
        say(f"The result stays in floats. {error}")
        return model


def _require_no_worse(before: Report, after: Report, job: Job, schedule: Schedule, options: Options) -> None:
    name = after.figure.replace("_", " ")
    change = f"the held-out {name} was {before.figures[after.figure]:.4g}, and is {after.figures[after.figure]:.4g}"
    if after.is_worse_than(before) and not (job.fresh or schedule.keep_worse):
        raise GraphrtError(
            f"The result is worse than the source: {change}. Nothing is written. Try a lower --learning-rate, "
            f"--monitor '{name}' or more data; or give --keep-worse to have it all the same."
        )
    first = next(iter(after.figures))
    if not before.is_worse_than(after) and (first == after.figure or not after.figures[first] < before.figures[first]):
        options.report(f"Training brought no gain: {change}. Try another --learning-rate.")
