"""Any number of labels for each picture or text, each with a yes or no of its own."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks import labelled
from graphrt.tasks.data.labels import Labels, holds_several, several
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import ending, probe, sigmoid
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


def recognises(source: Source, data: Path | None, options: Options) -> bool:
    if data is not None:
        return any(map(holds_several, labelled.labels_in(source, data, options)))
    seen = probe(source, options)
    last = ending(source.model.program, seen.output)
    return seen.scores and seen.sample[0].size > 1 and last is not None and last.kind == "sigmoid"


def read(source: Source, path: Path, options: Options) -> Iterator[Example]:
    for example in labelled.examples_in(source, path, options, several=True):
        labels = several(example.truth, example.where)
        yield example._replace(truth=tuple(label for label in labels if label != options.ignore_label))


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks import fitting
    from graphrt.tasks.fits import Fit

    seen, labels, sides = probe(source, options, training=True), Labels(), (training, held_out)
    for examples in sides:
        for example in examples:
            for label in example.truth:
                labels.add(label, example.where)
    labels.refuse_near_twins()
    if not labels.classes():
        raise GraphrtError("No example has a label. Check which column has the labels.")
    classes, keep = labelled.kept_classes(labels.classes(), seen)
    headed = fitting.headed_for(source, seen, keep, options)
    options.report(f"{len(classes):,} labels, in the order of the outputs: {labelled.shown(classes)}")
    numbers = {name: number for number, name in enumerate(classes)}
    targets = [np.zeros((len(examples), len(classes)), np.uint8) for examples in sides]
    for rows, examples in zip(targets, sides, strict=True):
        for row, example in zip(rows, examples, strict=True):
            row[[numbers[label] for label in example.truth]] = 1
    recipe = replace(seen.recipe, classes=tuple(classes), characters=(), settings={})
    fit = Fit(headed.output, "labels").weighted(targets[0], options.class_weights)
    data = fitting.datasets(source.model, recipe, sides, targets, options)
    return fitting.fitted_job(headed, recipe, fit, data, targets[0])


def pipeline(model: Model, recipe: Recipe, options: Options) -> Pipeline:
    squashed = labelled.gives_probabilities(recipe)

    def result(scores: np.ndarray) -> Result:
        chances, names = scores if squashed else sigmoid(scores), labelled.names_of(recipe, len(scores))
        return {"labels": [names[number] for number in np.flatnonzero(chances > _threshold(options)).tolist()]}

    return labelled.pipeline_of(model, recipe, result)


def report(predictor: "Predictor", examples: Examples) -> Report:
    """F1 counts every label of every example alike."""
    recipe, worst, loss, numbers = predictor.recipe, labelled.Worst(), 0.0, None
    squashed, places = labelled.gives_probabilities(recipe), dict[str, str]()
    right, found, true = Counter[int](), Counter[int](), Counter[int]()
    for example in examples:
        places |= {label: example.where for label in example.truth if label not in places}
    for example, scores in predictor.on(examples, lambda rows, _: labelled.scores_in(rows, recipe.output)):
        chances, names = scores if squashed else sigmoid(scores), labelled.names_of(recipe, len(scores))
        numbers = numbers or labelled.known_numbers(places, names)
        wanted = {numbers[label] for label in example.truth}
        chosen = set(np.flatnonzero(chances > _threshold(predictor.options)).tolist())
        for counts, some in ((right, wanted & chosen), (found, chosen), (true, wanted)):
            counts.update(some)
        of_truth = np.where(np.isin(np.arange(len(chances)), list(wanted)), chances, 1 - chances)
        loss += (surprise := -np.log(np.maximum(of_truth, 1e-30)).mean())
        if chosen != wanted:
            worst.add(surprise, example, *(";".join(names[n] for n in sorted(some)) for some in (wanted, chosen)))
    classes = {names[n]: labelled.class_figures(right[n], found[n], true[n]) for n in sorted(found | true)}
    f1 = labelled.class_figures(right.total(), found.total(), true.total())["f1"]
    return Report({"loss": float(loss / len(examples)), "f1": f1}, "f1", classes, worst.listed())


def _threshold(options: Options) -> float:
    return 0.5 if options.threshold is None else options.threshold


TASK = Task(
    keys=("labels",),
    options=(*labelled.OPTIONS, "threshold"),
    recognises=recognises,
    recipe=labelled.recipe_for("multilabel"),
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    draw=labelled.captioned,
    expected=lambda truth, _: {"labels": truth},
)
