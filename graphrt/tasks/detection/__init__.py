"""Finding objects in pictures, each with a box, a class and a score."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.data.preprocessing import Placement, picture_for, picture_input, preprocessing_for
from graphrt.tasks.dataset import fixed_batch
from graphrt.tasks.detection.batches import input_row
from graphrt.tasks.detection.boxes import Truth
from graphrt.tasks.detection.choosing import detections
from graphrt.tasks.detection.layout import Layout, Size
from graphrt.tasks.detection.precision import FAINTEST, Found
from graphrt.tasks.drawing import with_boxes
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Arrays, Job, Pipeline, Report, Result, Task, rows_of

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor

_PIXELS_AT_ONCE = 1 << 19


def recognises(source: Source, data: Path | None, _: Options) -> bool:
    """By the model's structure. Boxes are for a detector in any case, so another model is then refused as one."""
    from graphrt.tasks.detection.models import is_detector
    from graphrt.tasks.detection.reading import may_be_classes, surely_has_boxes

    if not picture_input(source.model.program.inputs):
        return False
    if is_detector(source):
        return not (data and may_be_classes(data))
    return bool(data and surely_has_boxes(data))


def recipe(source: Source, options: Options) -> Recipe:
    if source.recipe.task == "detection" and source.recipe.settings and source.recipe.classes and not options.size:
        return replace(source.recipe, picture=picture_for(source, options, training=False))
    from graphrt.tasks.detection.models import measured_recipe

    return measured_recipe(source, options)


def read(_: Source, path: Path, __: Options) -> Iterator[Example]:
    from graphrt.tasks.detection.reading import read_examples

    return read_examples(path)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks.detection.training import job

    return job(source, training, held_out, options)


def pipeline(model: Model, recipe: Recipe, options: Options) -> Pipeline:
    assert recipe.picture
    layout, inputs = Layout.read(recipe.settings), model.program.inputs
    how, threshold = preprocessing_for(inputs, recipe.picture), _threshold(layout, options)

    def prepare(item: Any) -> tuple[list[Arrays], tuple[Placement, Size]]:
        pixels, placement = how.placed(how.opened(item))
        return [input_row(how, inputs, pixels)], (placement, pixels.shape[:2])

    def separate(outputs: Arrays, count: int) -> list[Arrays]:
        if not (layout.suppressed and layout.boxes) or outputs[layout.boxes.value].ndim == 3:
            return rows_of(outputs, count)
        if max(count, fixed_batch(model.program) or 1) > 1:
            raise GraphrtError("The model gives one list of detections for a whole batch, so its batch size must be 1.")
        return [outputs]

    def finish(rows: list[Arrays], context: tuple[Placement, Size]) -> Result:
        found = zip(*(part.tolist() for part in _found(layout, recipe, threshold, rows, context)), strict=True)
        return {"boxes": [{"label": recipe.classes[n], "score": score, "xyxy": box} for n, score, box in found]}

    batch_size = 1 if layout.suppressed else min(max(_PIXELS_AT_ONCE // (how.size[0] * how.size[1]), 1), 8)
    return Pipeline(prepare, finish, layout.fetch, separate=separate, batch_size=batch_size)


def report(predictor: "Predictor", examples: Examples) -> Report:
    from graphrt.tasks.detection.scoring import class_numbers, scored

    recipe, options = predictor.recipe, predictor.options
    layout, numbers = Layout.read(recipe.settings), class_numbers(examples, recipe.classes)
    finish = functools.partial(_found, layout, recipe, FAINTEST if options.threshold is None else options.threshold)
    return scored(predictor.on(examples, finish), numbers, recipe.classes, _threshold(layout, options))


def _threshold(layout: Layout, options: Options) -> float:
    """By default that of transformers for queries, and else that of Ultralytics."""
    return (0.5 if layout.queries else 0.25) if options.threshold is None else options.threshold


def _found(
    layout: Layout, recipe: Recipe, threshold: float, rows: list[Arrays], context: tuple[Placement, Size]
) -> Found:
    """In the picture's own pixels. The boxes of queries are not clipped to it, as they are not in transformers."""
    placement, size = context
    found = detections(layout, rows[0], size, threshold)
    if ((found.labels < 0) | (found.labels >= len(recipe.classes))).any():
        raise GraphrtError(f"The model gives a class that is none of the {len(recipe.classes)} which its recipe names.")
    boxes = placement.to_own(found.boxes)
    return found._replace(boxes=boxes if layout.queries else boxes.clip(0, placement.size * 2))


def _expected(truth: Truth, recipe: Recipe) -> Result:
    pairs = zip(np.array(truth.labels)[~truth.ignored].tolist(), truth.boxes[~truth.ignored].tolist(), strict=True)
    return {"boxes": [{"label": label, "xyxy": box} for label, box in pairs]}


TASK = Task(
    keys=("boxes",),
    options=("size", "mean", "std", "channel_order", "threshold", "flip", "crop"),
    recognises=recognises,
    recipe=recipe,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    draw=lambda picture, result, recipe: with_boxes(picture, result["boxes"], recipe.classes),
    expected=_expected,
)
