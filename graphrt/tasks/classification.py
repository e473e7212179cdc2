"""One class for each picture or text. A model with a single score tells two classes apart by its sign."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks import labelled
from graphrt.tasks.data.labels import Labels
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import Probe, probe, sigmoid, softmax
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor

_MOST_CONFUSED = 2000  # Classes in a confusion matrix.


def recognises(source: Source, data: Path | None, options: Options) -> bool:
    return data is not None or probe(source, options).scores


def read(source: Source, path: Path, options: Options) -> Iterator[Example]:
    found = labelled.examples_in(source, path, options)
    return (example._replace(truth=unicodedata.normalize("NFC", example.truth)) for example in found)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks import fitting
    from graphrt.tasks.fits import Fit

    seen, sides = probe(source, options, training=True), [Labels(), Labels()]
    for labels, examples in zip(sides, (training, held_out), strict=True):
        for example in examples:
            labels.add(example.truth, example.where)
    sides[0].refuse_near_twins()
    if len(classes := sides[0].classes()) < 2:
        raise GraphrtError(f"The data has only the label {classes[0]!r}. Classification needs two or more.")
    if single := seen.scores and seen.sample[0].size == 1 and len(classes) == 2 and not source.early:
        classes, keep = _oriented(source, seen, classes, (training, held_out), sides, options), [0]
    else:
        classes, keep = labelled.kept_classes(classes, seen)  # type: ignore[assignment]
    headed = fitting.headed_for(source, seen, list(keep), options)
    options.report(f"{len(classes):,} classes, in the order of the outputs: {labelled.shown(classes)}")
    targets = [labels.numbered(classes) for labels in sides]
    recipe = replace(seen.recipe, classes=tuple(classes), characters=(), settings={})
    fit = Fit(headed.output, "binary") if single else Fit(headed.output, "classes", 1, classes=len(classes))
    data = fitting.datasets(source.model, recipe, (training, held_out), targets, options)
    return fitting.fitted_job(headed, recipe, fit.weighted(targets[0], options.class_weights), data, targets[0])


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    squashed = labelled.gives_probabilities(recipe)

    def result(scores: np.ndarray) -> Result:
        chances = _chances(scores, squashed)
        return {"label": labelled.names_of(recipe, len(chances))[int(chances.argmax())], "score": float(chances.max())}

    return labelled.pipeline_of(model, recipe, result)


def report(predictor: "Predictor", examples: Examples) -> Report:
    recipe, worst, pairs, loss = predictor.recipe, labelled.Worst(), Counter[tuple[int, int]](), 0.0
    squashed, numbers, places = labelled.gives_probabilities(recipe), None, dict[str, str]()
    for example in examples:
        places.setdefault(example.truth, example.where)
    for example, scores in predictor.on(examples, lambda rows, _: labelled.scores_in(rows, recipe.output)):
        chances = _chances(scores, squashed)
        names = labelled.names_of(recipe, len(chances))
        numbers = numbers or labelled.known_numbers(places, names)
        true, best = numbers[example.truth], int(chances.argmax())
        true = best if names[best] == names[true] else true  # Two classes may have one name.
        pairs[true, best] += 1
        loss += (surprise := -np.log(max(chances[true], 1e-30)))
        if best != true:
            worst.add(surprise, example, names[true], f"{names[best]} ({chances[best]:.2f})")
    trues, bests = Counter[int](), Counter[int]()
    for (true, best), count in pairs.items():
        trues[true] += count
        bests[best] += count
    present = sorted(trues | bests)
    classes = {names[n]: labelled.class_figures(pairs[n, n], bests[n], trues[n]) for n in present}
    confusion = None
    if len(present) <= _MOST_CONFUSED:
        counts = np.zeros((len(present), len(present)), int)
        counts[tuple(np.searchsorted(present, list(pairs)).T)] = list(pairs.values())
        confusion = [names[n] for n in present], counts
    figures = {"loss": float(loss / len(examples)), "accuracy": sum(pairs[n, n] for n in trues) / len(examples)}
    return Report(figures, "accuracy", classes, worst.listed(), confusion)


def _chances(scores: np.ndarray, squashed: bool) -> np.ndarray:
    if len(scores) > 1:
        return scores if squashed else softmax(scores)
    yes = scores if squashed else sigmoid(scores)
    return np.concatenate([1 - yes, yes])


def _oriented(
    source: Source,
    seen: Probe,
    classes: list[str],
    sides: tuple[Examples, Examples],
    labels: list[Labels],
    options: Options,
) -> list[str]:
    """The class of low scores, and that of high ones. Where no name or number says which is which, the model does."""
    from graphrt.tasks import fitting

    numbers = labelled.numbers_of(classes, labelled.names_of(seen.recipe, 2))
    if len(numbers) == 2:
        return sorted(classes, key=numbers.__getitem__)
    data = fitting.datasets(source.model, seen.recipe, sides, [each.numbered(classes) for each in labels], options)[0]
    scores, targets = fitting.outputs_on(source.model, seen.output, data)
    return classes if ((scores - scores.mean()) * targets).sum() >= 0 else classes[::-1]


TASK = Task(
    keys=("label", "score"),
    options=labelled.OPTIONS,
    recognises=recognises,
    recipe=labelled.recipe_for("classification"),
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    stratum=str,
    draw=labelled.captioned,
    expected=lambda truth, _: {"label": truth},
)
