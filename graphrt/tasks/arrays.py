"""Classification or regression of an .npz file, which holds a model's inputs as they are, and their targets."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.arrays import read_npz
from graphrt.formats.reading import kind_at
from graphrt.ir import Program, is_inexact
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.tasks.dataset import Dataset, batch_size_for
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.fields import FLAG, checked, holding, number, one_of, text
from graphrt.tasks.fits import Fit, fit_for
from graphrt.tasks.labelled import names_of
from graphrt.tasks.options import LABEL_OPTIONS, Options
from graphrt.tasks.outputs import head_behind
from graphrt.tasks.overlaps import confusion_of, overlap_report
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job, Pipeline, Report, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


@dataclass(frozen=True)
class Settings:
    kind: str | None = holding(one_of("classification", "regression"))
    target: str | None = holding(text())
    ignored: float | None = holding(number(-1e300))
    probabilities: bool = holding(FLAG, False)


class Table(NamedTuple):
    """The first dim of each array counts the examples, but a 0-d input is shared by all of them."""

    program: Program  # What computes the output that the targets are for.
    inputs: dict[str, np.ndarray]
    targets: np.ndarray

    def dataset(self, rows: np.ndarray) -> Dataset:
        return Dataset(lambda some, _: (self.inputs_of(rows[some]), self.targets[rows[some]]), len(rows))

    def inputs_of(self, rows: Any) -> dict[str, Any]:
        return {name: array[rows] if array.ndim else array for name, array in self.inputs.items()}


def recognises(_: Source, data: Path | None, __: Options) -> bool:
    return data is not None and (data.suffix.lower() in (".npz", ".npy") or kind_at(data) == "numpy")


def recipe(source: Source, options: Options) -> Recipe:
    """The flags come before what a tuned model has recorded."""
    if options.task not in (None, "classification", "regression"):
        raise GraphrtError(f"--task {options.task} does not fit arrays. Use classification or regression.")
    own = source.recipe if source.recipe.task == "arrays" else Recipe()
    given = {"kind": options.task, "target": options.target, "ignored": _number(options.ignore_label)}
    settings = {**own.settings, **{name: value for name, value in given.items() if value is not None}}
    return replace(source.recipe, output=options.fetch or own.output, settings=settings)


def read(source: Source, path: Path, options: Options) -> Iterator[Example]:
    """An item is the file, and a row in it."""
    table = table_at(source.model, recipe(source, options), path)
    for row, target in enumerate(table.targets):
        key = xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in table.inputs_of(row).values()))
        yield Example((str(path), row), xxhash.xxh3_64_intdigest(target.tobytes()), f"{path}, row {row}", key)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks import fitting, heads

    found, model = recipe(source, options), source.model
    read = functools.cache(functools.partial(table_at, model, found))
    table, other = (read(examples[0].item[0]) for examples in (training, held_out))
    headed = heads.Headed(model, output := table.program.outputs[0].name)
    if options.classes:
        old = head.classes if (head := head_behind(model, output)) else 0
        options.report((headed := heads.resized(model, output, old, [None] * options.classes)).remark)
    fit = _fit(headed.model, found, table)
    if other is not table:
        try:
            _fit(headed.model, found, other)
        except GraphrtError as error:
            raise GraphrtError(f"--validation {held_out[0].item[0]}: {error}") from error
    targets, data = table.targets[training.rows], [table.dataset(training.rows), other.dataset(held_out.rows)]
    kind = "regression" if fit.kind == "regression" else "classification"
    found = replace(found, settings={**found.settings, "kind": kind}, classes=() if options.classes else found.classes)
    fit = fit.weighted(targets, options.class_weights)
    job = fitting.fitted_job(headed, found, fit, data, targets, free=False, scaled=not source.early)
    return replace(job, defaults={"learning_rate": 3e-4})


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    read = functools.lru_cache(1)(functools.partial(table_at, model, recipe))

    def stacked(rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: np.concatenate([row[name] for row in rows]) if v.ndim else v for name, v in rows[0].items()}

    def prepare(item: tuple[str, int]) -> tuple[list[dict[str, Any]], None]:
        return [read(item[0]).inputs_of([item[1]])], None

    return Pipeline(prepare, lambda rows, _: rows[0], stack=stacked, batch_size=32, items_at_once=32)


def report(predictor: "Predictor", examples: Examples) -> Report:
    model = predictor.model
    fit = _fit(model, predictor.recipe, table := table_at(model, predictor.recipe, examples[0].item[0]))
    size = batch_size_for(table.program, predictor.options.batch_size, 32, len(examples))
    figures = fit.figures(model, table.dataset(examples.rows), size)
    if fit.kind == "regression":
        return Report(dict(zip(("mse", "mae"), figures.values(), strict=True)), "mae", better="lower")
    if fit.kind == "classes" and sum(side > 1 for side in table.targets.shape[1:]) > 1:  # A class for each pixel.
        found = overlap_report(
            _pixel_counts(model, fit, table.dataset(examples.rows), size), names_of(predictor.recipe, fit.classes)
        )
        return replace(found, figures=figures | found.figures)
    return Report(figures, "accuracy")


def _pixel_counts(model: Model, fit: Fit, data: Dataset, size: int) -> np.ndarray:
    counts = np.zeros((fit.classes,) * 2, np.int64)
    for (inputs, targets), count in data.in_order(size):
        found = model.run(inputs, [fit.output], seed=0)[fit.output][:count].argmax(fit.axis)
        true = np.where(targets == fit.ignored, -1, targets.astype(np.int64))[:count].reshape(found.shape)
        counts += confusion_of(true, found, fit.classes)
    return counts


def table_of(program: Program, arrays: Mapping[str, np.ndarray], output: str | None, target: str | None) -> Table:
    """Inputs are found by name, and a model's only input may be called "x". The one other array is the target."""
    program = _computing(program, output, list(arrays) if target is None else [target])
    held = f"The data holds {', '.join(map(repr, arrays)) or 'no arrays'}"
    keys = {item.name: item.name for item in program.inputs + program.overrides if item.name in arrays}
    missing = [name for name, type_ in program.inputs if name not in keys and not type_.optional]
    if len(program.inputs) == len(missing) == 1 and "x" in arrays:
        keys[missing.pop()] = "x"
    if missing:
        raise GraphrtError(f"The model's input {missing[0]!r} needs an array of that name. {held}.")
    others = [key for key in arrays if key not in keys.values()]
    if len(others) != 1 and target is None:
        advice = "Choose one with --target." if others else "Add one, such as 'y'."
        raise GraphrtError(f"Besides the inputs, the data needs one array of targets. {held}. {advice}")
    if (target := others[0] if target is None else target) not in arrays:
        raise GraphrtError(f"There is no array {target!r} to use as the target. {held}. Choose one with --target.")
    count = len(arrays[target]) if arrays[target].ndim else 0
    if count < 2:
        raise GraphrtError(f"{target!r} has shape {list(arrays[target].shape)}. It needs a row for each example.")
    for key in (*keys.values(), target):
        _check(key, arrays[key], count, target)
    return Table(program, {name: arrays[key] for name, key in keys.items()}, arrays[target])


def _settings(recipe: Recipe) -> Settings:
    return checked(Settings, recipe.settings, "setting of the recipe")


def table_at(model: Model, recipe: Recipe, path: Path | str) -> Table:
    arrays = read_npz(path)
    try:
        return table_of(model.program, arrays, recipe.output, _settings(recipe).target)
    except GraphrtError as error:
        raise GraphrtError(f"{path}: {error}") from error


def _fit(model: Model, recipe: Recipe, table: Table) -> Fit:
    name, size = table.program.outputs[0].name, batch_size_for(table.program, None, 2, len(table.targets))
    sample = model.run(table.inputs_of(np.arange(size) % len(table.targets)), [name])[name]
    if not (isinstance(sample, np.ndarray) and sample.shape[:1] == (size,)):
        raise GraphrtError(f"{name!r} is not an array with a row for each example, so it cannot be given targets.")
    return fit_for(model, name, sample, table.targets, _settings(recipe).kind, _settings(recipe).ignored)


def _computing(program: Program, name: str | None, arrays: list[str]) -> Program:
    """The part of `program` that computes `name`; or else its only output, or the one that an array is named after."""
    named = {item.name for item in program.outputs if item.name in arrays} - {item.name for item in program.inputs}
    if name is None and len(named) == 1:
        name = named.pop()
    if name is None and len(program.outputs) != 1:
        names = ", ".join(repr(output.name) for output in program.outputs)
        raise GraphrtError(f"The model's outputs are {names}. Choose the one that the targets are for, with --fetch.")
    return prune(program if name is None else fetching(program, [name]))


def _check(key: str, array: np.ndarray, count: int, target: str) -> None:
    if array.dtype.kind not in "biuf":
        raise GraphrtError(f"{key!r} is {array.dtype}, but must hold real numbers. Number the classes from 0.")
    if array.ndim and len(array) != count:
        raise GraphrtError(f"{key!r} has {len(array)} rows, but {target!r} has {count}. Give each one per example.")
    if is_inexact(array.dtype) and (bad := ~np.isfinite(array) if key == target else np.isnan(array)).any():
        row = np.argmax(bad.reshape(count, -1).any(axis=1)) if array.ndim else 0
        raise GraphrtError(f"{key!r} holds {array[bad].flat[0]} in row {row}. Remove or correct that example.")


def _number(label: str | None) -> float | None:
    with suppress(ValueError):
        if label is None or math.isfinite(float(label)):
            return None if label is None else float(label)
    raise GraphrtError(f"--ignore-label is {label!r}, but an array's labels are numbers, such as -100.")


TASK = Task(
    keys=(),
    options=(*LABEL_OPTIONS, "classes"),
    recognises=recognises,
    recipe=recipe,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
)
