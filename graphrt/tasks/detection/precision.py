"""Mean average precision, by COCO's rules."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from graphrt.tasks.detection.boxes import area, overlap, shared_area

OVERLAPS = np.linspace(0.5, 0.95, 10)
FAINTEST = 0.001  # The lowest score that is worth counting.
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100  # In one picture.
_WRONG, _RIGHT, _NEITHER = range(3)


class Found(NamedTuple):
    """The detections in one picture, best first."""

    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray


class Tally:
    """Takes one picture after another, and keeps a score and ten verdicts for each detection."""

    def __init__(self) -> None:
        self.objects: defaultdict[int, int] = defaultdict(int)  # By class.
        self._judged: defaultdict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, found: Found, labels: np.ndarray, boxes: np.ndarray, ignored: np.ndarray) -> None:
        for label in labels[~ignored].tolist():
            self.objects[label] += 1
        for label in set(found.labels.tolist()):
            mine, true = np.flatnonzero(found.labels == label)[:_MOST_OF_A_CLASS], labels == label
            verdicts = _verdicts(found.boxes[mine], boxes[true & ~ignored], boxes[true & ignored])
            self._judged[label].append((found.scores[mine], verdicts))

    def precisions(self) -> dict[int, np.ndarray]:
        """For each class that has objects, its average precision at each of `OVERLAPS`."""
        return {label: self._precisions(label) for label in sorted(self.objects)}

    def _precisions(self, label: int) -> np.ndarray:
        if not self._judged[label]:
            return np.zeros(len(OVERLAPS))
        scores, verdicts = map(np.concatenate, zip(*self._judged[label], strict=True))
        ranked = verdicts[np.argsort(-scores, kind="stable")]
        return np.array([_average_precision(each[each != _NEITHER], self.objects[label]) for each in ranked.T])


def _verdicts(found: np.ndarray, objects: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """[detections, overlaps]. Each detection in turn takes the free object that it overlaps most."""
    inside = shared_area(found[:, None], crowds) / np.maximum(area(found), 1e-9)[:, None]
    verdicts = np.where(inside.max(1, initial=0)[:, None] >= OVERLAPS, _NEITHER, _WRONG).astype(np.int8)
    overlaps = overlap(found[:, None], objects[::-1])  # Of two equal ones, COCO takes the later.
    free = np.ones((len(OVERLAPS), len(objects)), bool)
    for row in np.flatnonzero(overlaps.max(1, initial=0) >= OVERLAPS[0]):
        offered = overlaps[row] * free
        matched = offered.max(1) >= OVERLAPS
        free[matched, offered.argmax(1)[matched]] = False
        verdicts[row, matched] = _RIGHT
    return verdicts


def _average_precision(verdicts: np.ndarray, objects: int) -> float:
    """The best precision at each recall or a higher one, averaged over the recalls."""
    right = np.cumsum(verdicts == _RIGHT)
    precision = np.append(right / np.arange(1, len(right) + 1), 0)
    return float(np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(right / objects, _RECALLS)].mean())
