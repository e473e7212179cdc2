"""A quantity for each picture or text."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks import labelled
from graphrt.tasks.data.labels import is_number, quantity
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import ITEM_OPTIONS, ending, holds_probabilities, probe
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


def recognises(source: Source, data: Path | None, options: Options) -> bool:
    """A single score stays one, for labels that are more than two numbers."""
    if data is not None:
        numbers = set[str]()
        for label in labelled.labels_in(source, data, options):
            if not is_number(label) and label != options.ignore_label:
                return False
            numbers |= {label} - {options.ignore_label} if len(numbers) < 3 else set()
        if len(numbers) < 3:
            return bool(numbers) and source.recipe.task == "regression"
    seen = probe(source, options, training=data is not None)
    return seen.scores and seen.sample[0].size == 1 and len(seen.recipe.classes) != 2


def read(source: Source, path: Path, options: Options) -> Iterator[Example]:
    total = 0.0
    for example in labelled.examples_in(source, path, options):
        value = quantity(example.truth, example.where)
        if str(example.item).casefold().startswith(("total", "sum")) and total and math.isclose(value, total):
            raise GraphrtError(f"{example.where} holds the total of the rows above it, and no example. Remove it.")
        total += value
        yield example._replace(truth=value)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks import fitting, heads
    from graphrt.tasks.fits import Fit

    seen, sides = probe(source, options, training=True), (training, held_out)
    targets = [np.array([example.truth for example in examples], np.float32) for examples in sides]
    single = seen.scores and seen.sample[0].size == 1
    headed = fitting.headed_for(source, seen, [0 if single else None], options)
    last = getattr(ending(source.model.program, seen.output), "kind", "") if seen.scores else ""
    if not (single and last == "sigmoid" and targets[0].min() >= 0 and targets[0].max() <= 1):
        if last.endswith(("softmax", "sigmoid")):
            headed = headed._replace(model=heads.with_ending(headed.model, headed.output, "identity"))
        elif seen.scores and holds_probabilities(source.model.program, seen.output, seen.sample):
            raise GraphrtError(
                f"{seen.output!r} holds probabilities, which cannot fit quantities. Choose features with --fetch."
            )
    recipe = replace(seen.recipe, classes=(), characters=(), settings={})
    data = fitting.datasets(source.model, recipe, sides, targets, options)
    return fitting.fitted_job(
        headed, recipe, Fit(headed.output, "regression"), data, targets[0], scaled=not source.early
    )


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    def result(scores: np.ndarray) -> Result:
        return {"value": scores.item() if scores.size == 1 else scores.tolist()}

    return labelled.pipeline_of(model, recipe, result)


def report(predictor: "Predictor", examples: Examples) -> Report:
    worst, absolute, squared = labelled.Worst(), 0.0, 0.0
    for example, result in predictor.on(examples):
        if isinstance(value := result["value"], list):
            raise GraphrtError(f"The model gives {len(value)} numbers for an example, and the data has one.")
        error = abs(value - example.truth)
        absolute, squared = absolute + error, squared + error * error
        worst.add(error, example, f"{example.truth:.6g}", f"{value:.6g}")
    figures = {"mse": squared / len(examples), "mae": absolute / len(examples)}
    return Report(figures, "mae", mistakes=worst.listed(), better="lower")


TASK = Task(
    keys=("value",),
    options=(*ITEM_OPTIONS, "target", "ignore_label"),
    recognises=recognises,
    recipe=labelled.recipe_for("regression"),
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    draw=labelled.captioned,
    expected=lambda truth, _: {"value": truth},
)
