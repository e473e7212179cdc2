"""A class for each pixel of a picture. A model with a single score for a pixel tells two classes apart by its sign."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.data.preprocessing import Placement, preprocessing_for
from graphrt.tasks.drawing import with_mask
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.labelled import Worst, names_of
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import ending, takes_pictures
from graphrt.tasks.overlaps import confusion_of, ious, overlap_report
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.segmentation import legend, masks, scores
from graphrt.tasks.source import Source
from graphrt.tasks.task import Arrays, Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


def recognises(source: Source, data: Path | None, _: Options) -> bool:
    if not takes_pictures(source.model) or not scores.gives_maps(source.model, surely=data is None):
        return False
    return data is None or masks.has_masks(data)


def recipe(source: Source, options: Options) -> Recipe:
    picture = scores.whole_picture(source, options, training=False)
    found = scores.scores_of(source.model, picture, options.fetch or source.recipe.output)
    own = source.recipe.settings if source.recipe.task == "segmentation" else {}
    classes = tuple(names_of(source.recipe, found.classes))
    return replace(source.recipe, picture=picture, text=None, output=found.output, classes=classes, settings=own)


def read(_: Source, path: Path, options: Options) -> Iterator[Example]:
    return masks.read_examples(path, options)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks.segmentation.training import job

    return job(source, training, held_out, options)


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    assert recipe.picture
    how = preprocessing_for(model.program.inputs, recipe.picture)
    found = scores.scores_of(model, recipe.picture, recipe.output)
    # Class numbers that the model itself enlarges are coarser than its interpolated scores, and they are what it gives.
    numbered = found.value != found.output and getattr(ending(model.program, found.output), "kind", "") == "resize"

    def prepare(item: Any) -> tuple[list[Arrays], tuple[Placement, tuple[int, ...]]]:
        pixels, placement = how.placed(how.opened(item))
        return [{how.name: how.normalised(pixels)}], (placement, pixels.shape[:2])

    def finish(rows: list[Arrays], context: tuple[Placement, tuple[int, ...]]) -> Result:
        if numbered:
            planes = np.eye(found.classes, dtype=np.float32)[np.rint(rows[0][found.output].squeeze()).astype(int)]
        elif np.isnan(planes := found.planes(np, rows[0][found.value][None])[0]).any():
            raise GraphrtError(f"The model gives NaN as {found.output!r}.")
        return {"mask": scores.mask_of(planes, *context)}

    return Pipeline(prepare, finish, [found.output if numbered else found.value], batch_size=1, items_at_once=2)


def report(predictor: "Predictor", examples: Examples) -> Report:
    names, worst = predictor.recipe.classes, Worst()
    key, counts = legend.of_recipe(predictor.recipe, predictor.options), np.zeros((len(names),) * 2, np.int64)
    for example in examples:
        key.table(example.truth)
    for example, result in predictor.on(examples):
        counts += (own := confusion_of(key.numbered(example.truth), result["mask"], len(names)))
        if (wrong := own - np.diag(own.diagonal())).any():
            true, found = np.unravel_index(wrong.argmax(), wrong.shape)
            badness = 1 - np.nanmean(ious(own))
            worst.add(badness, example, names[true], f"{names[found]} in {wrong.max():,} pixels")
    return replace(overlap_report(counts, names), mistakes=worst.listed())


TASK = Task(
    keys=("mask",),
    options=("size", "mean", "std", "channel_order", "flip", "crop", "ignore_label"),
    recognises=recognises,
    recipe=recipe,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    draw=lambda picture, result, recipe: with_mask(picture, result["mask"], recipe.classes),
    expected=lambda truth, recipe: {"mask": legend.of_recipe(recipe, Options()).numbered(truth)},
)
