"""The figures for a class at each pixel. Accuracy alone would reward a model that finds only the background."""

from collections.abc import Sequence

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.task import Report


def confusion_of(true: np.ndarray, found: np.ndarray, classes: int) -> np.ndarray:
    """Counts, with a row for each true class. A negative one is ignored."""
    pairs = true[true >= 0].astype(np.int64) * classes + found[true >= 0]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def ious(counts: np.ndarray) -> np.ndarray:
    """Intersection over union; NaN for a class that is neither there nor found."""
    unions = counts.sum(0) + counts.sum(1) - counts.diagonal()
    return np.where(unions > 0, counts.diagonal() / np.maximum(unions, 1), np.nan)


def overlap_report(counts: np.ndarray, names: Sequence[str]) -> Report:
    if not counts.any():
        raise GraphrtError("Every pixel of the masks is ignored, so there is nothing to score.")
    shares = ious(counts)
    present = np.flatnonzero(~np.isnan(shares)).tolist()
    figures = {"mean_iou": float(np.nanmean(shares)), "accuracy": float(counts.trace() / counts.sum())}
    classes = {names[n]: {"iou": float(shares[n]), "pixels": int(counts[n].sum())} for n in present}
    return Report(figures, "mean_iou", classes, (), ([names[n] for n in present], counts[np.ix_(present, present)]))
