"""How a detector does on some pictures: its average precisions, and what it confuses."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.detection.boxes import area, overlap, shared_area
from graphrt.tasks.detection.choosing import detections
from graphrt.tasks.detection.layout import Layout, Size
from graphrt.tasks.detection.precision import FAINTEST, Found, Tally
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.labelled import Worst, known_numbers
from graphrt.tasks.task import Figures, Report, rows_of

_NOTHING = "(nothing)"


def first_places(examples: Examples) -> dict[str, str]:
    """Each label, and where it first stands."""
    places: dict[str, str] = {}
    for example in examples:
        for label, place in zip(example.truth.labels, example.truth.places, strict=True):
            places.setdefault(label, f"{example.where}, {place}")
    return places


def class_numbers(examples: Examples, names: Sequence[str]) -> dict[str, int]:
    """The model's class for each label. If it has only numbers, it takes the names that the data lists."""
    listed = examples[0].truth.classes
    is_nameless = list(names) == list(map(str, range(len(listed))))
    return known_numbers(first_places(examples), listed if is_nameless else names)


def scored(
    results: Iterable[tuple[Example, Found]], numbers: dict[str, int], names: Sequence[str], threshold: float
) -> Report:
    """The precisions take in all detections. Mistakes are those of the ones above `threshold`, which users see."""
    tally, worst, pairs = Tally(), Worst(), Counter[tuple[int, int]]()
    shown, nothing = [*names, _NOTHING], len(names)
    for example, found in results:
        truth = example.truth
        labels = np.array([numbers[label] for label in truth.labels], int)
        tally.add(found, labels, truth.boxes, truth.ignored)
        seen = Found(*(part[found.scores > threshold] for part in found))
        pairs.update(matched := _paired(seen, labels, truth.boxes, truth.ignored, nothing))
        if wrong := [pair for pair in matched if pair[0] != pair[1]]:
            expected, given = (_counted([shown[n] for n in side if n != nothing]) for side in zip(*wrong, strict=True))
            worst.add(len(wrong), example._replace(where=example.item), expected, given)
    precisions = tally.precisions()
    classes = {names[label]: _figures([each]) | {"objects": tally.objects[label]} for label, each in precisions.items()}
    used = sorted({nothing, *(number for pair in pairs for number in pair)})
    counts = np.array([[pairs[true, given] for given in used] for true in used])
    confusion = [shown[number] for number in used], counts
    return Report(_figures([*precisions.values()]), "map", classes, worst.listed(), confusion)


def figures_behind_front(layout: Layout, size: Size, model: Model, data: Dataset, batch: int, front: Any) -> Figures:
    """An epoch's, on held-out batches whose frozen features are kept."""
    tally = Tally()
    for (inputs, (labels, boxes)), count in data.in_order(batch, front):
        for outputs, own, true in zip(rows_of(model.run(inputs, layout.fetch), count), labels, boxes, strict=False):
            tally.add(detections(layout, outputs, size, FAINTEST), own[own >= 0], true[own >= 0], own[own >= 0] < 0)
    return _figures([*tally.precisions().values()])


def _counted(names: list[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common(4)) or _NOTHING


def _figures(precisions: list[np.ndarray]) -> Figures:
    if not precisions:
        raise GraphrtError("None of the pictures to score has an object, so there is no precision. Give more of them.")
    return {"map50": float(np.mean(precisions, 0)[0]), "map": float(np.mean(precisions))}


def _paired(
    found: Found, labels: np.ndarray, boxes: np.ndarray, ignored: np.ndarray, nothing: int
) -> list[tuple[int, int]]:
    """(true class, found class) for each object and each detection. Those that overlap by half make a pair."""
    pairs, free = [], ~ignored
    for label, box in zip(found.labels.tolist(), found.boxes, strict=True):
        overlaps = overlap(box, boxes) * free
        if overlaps.max(initial=0) >= 0.5:
            free[best := np.argmax((overlaps >= 0.5) * (overlaps + (labels == label)))] = False
            pairs.append((int(labels[best]), label))
        elif not (shared_area(box, boxes[ignored]) >= area(box) / 2).any():
            pairs.append((nothing, label))
    return pairs + [(label, nothing) for label in labels[free].tolist()]
