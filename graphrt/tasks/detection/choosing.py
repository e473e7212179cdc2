"""From a detector's outputs for one picture to its detections: by our suppression, or as its own has left them."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Builder
from graphrt.model import Model
from graphrt.tasks.detection.layout import Layout, Size
from graphrt.tasks.detection.precision import Found

_MOST = 300  # Detections in a picture.


def detections(layout: Layout, outputs: Mapping[str, Any], size: Size, threshold: float) -> Found:
    """`outputs` are one picture's. Each candidate counts for its best class."""
    try:
        labels, scores, boxes = _rows(layout, outputs, size) if layout.suppressed else _best(layout, outputs, size)
        if np.isnan(scores).any() or not np.isfinite(boxes[kept := np.flatnonzero(scores > threshold)]).all():
            raise GraphrtError("The model gives NaN as a score, or a box that is not finite.")
        if not (layout.suppressed or layout.queries) and len(kept) > 1:
            by_class = np.where(np.unique(labels[kept])[:, None] == labels[kept], scores[kept], -1)
            overlap = np.float32(0.7 if layout.boxes else 0.5)  # As in Ultralytics' code, and in PicoDet's.
            feed = {"boxes": boxes[None, kept], "scores": by_class[None], "overlap": overlap}
            kept = kept[_suppression().run(feed)["kept"][:, 2]]
        kept = kept[np.argsort(-scores[kept], kind="stable")[:_MOST]]
        return Found(labels[kept], scores[kept], boxes[kept].reshape(len(kept), 4))
    except (LookupError, ValueError, OverflowError) as error:
        raise GraphrtError(f"The model's outputs do not have the form that its recipe states: {error}.") from error


def rows_in(outputs: Mapping[str, Any], boxes: str) -> dict[str, np.ndarray]:
    """What suppression has left, as [1, detections, numbers]. Only the output with the boxes has several columns."""
    return {name: value.reshape(1, -1, value.shape[-1] if name == boxes else 1) for name, value in outputs.items()}


def _best(layout: Layout, outputs: Mapping[str, Any], size: Size) -> Found:
    candidates = layout.candidates({name: value[None] for name, value in outputs.items()}, size)
    confidences = candidates.confidences[0]
    labels = confidences.argmax(1)
    return Found(labels, confidences[np.arange(len(labels)), labels], candidates.boxes[0])


def _rows(layout: Layout, outputs: Mapping[str, Any], size: Size) -> Found:
    if not layout.boxes or outputs[layout.boxes.value].size < 4:  # Paddle reports that there is none by a single -1.
        return Found(np.zeros(0, int), np.zeros(0), np.zeros((0, 4)))
    tables = rows_in(outputs, layout.boxes.value)
    scores = layout.scores[0].of(tables).ravel()
    labels = layout.labels.of(tables).ravel().astype(int) if layout.labels else np.zeros(len(scores), int)
    return Found(labels, scores, layout.boxes_in(tables, size)[0])


@functools.cache
def _suppression() -> Model:
    b = Builder()
    boxes, scores, overlap = (b.input(name, None, "float32") for name in ("boxes", "scores", "overlap"))
    b.output("kept", b.op("non_max_suppression", boxes, scores, _MOST, overlap, np.float32(0)))
    return Model(b.build(), device="cpu")
