"""Where a detector has its boxes and scores, and in which form. A recipe stores this as its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.detection.boxes import around, corners
from graphrt.tasks.fields import FLAG, Check, changed, checked, holding, list_of, whole

Size = tuple[int, int]  # Height and width.
_MOST_LEVELS = 16


class Part(NamedTuple):
    """Some channels of a value."""

    value: str
    axis: int
    start: int = 0
    end: int | None = None

    def of(self, values: Mapping[str, Any]) -> Any:
        """[batch, candidates, channels], as float32."""
        x = values[self.value]
        x = x.__array_namespace__().moveaxis(x, self.axis, -1)[..., self.start : self.end]
        return x.reshape(len(x), -1, x.shape[-1]).astype("float32")


class Grid(NamedTuple):
    centres: np.ndarray  # Of each candidate's cell, in pixels.
    strides: np.ndarray  # Each cell's side.


class Candidates(NamedTuple):
    """Each is [batch, candidates, ...], of NumPy or of JAX."""

    boxes: Any
    scores: Any  # A probability for each class.
    objectness: Any = None
    nothing: Any = None  # The probability of "no object".
    distributions: Any = None  # [..., 4, bins]: logits over the distance to each side, in strides.

    @property
    def confidences(self) -> Any:
        return self.scores if self.objectness is None else self.scores * self.objectness[..., None]


def _is_part(value: Any) -> bool:
    kinds = tuple(map(type, value)) if isinstance(value, list | tuple) else ()
    return kinds in ((str, int, int, int), (str, int, int, type(None)))


_PART = Check("a value's name, an axis, a start and an end", _is_part, lambda value: Part(*value))


@dataclass(frozen=True)
class Layout:
    scores: tuple[Part, ...] = holding(
        list_of(_PART, 0, _MOST_LEVELS), ()
    )  # One for all candidates, or for each level.
    logits: bool = holding(FLAG, False)
    objectness: bool = holding(FLAG, False)  # Whether the first score is for "any object".
    no_object: bool = holding(FLAG, False)  # Whether the scores share a softmax, whose last class is "no object".
    boxes: Part | None = holding(_PART)  # Without them, the distributions are decoded.
    centred: bool = holding(FLAG, False)  # Else a box is two corners.
    shares: bool = holding(FLAG, False)  # Of the input's sides. Else a box is in pixels.
    swapped: bool = holding(FLAG, False)  # Whether y comes before x.
    distributions: tuple[Part, ...] = holding(list_of(_PART, 0, _MOST_LEVELS), ())
    strides: tuple[int, ...] = holding(list_of(whole(1, 1 << 16), 0, _MOST_LEVELS), ())  # Of their levels.
    queries: bool = holding(FLAG, False)
    suppressed: bool = holding(FLAG, False)  # Whether the values are rows of detections, each with one score.
    labels: Part | None = holding(_PART)  # Those rows' classes, if there are several.

    @staticmethod
    def read(settings: Mapping[str, Any]) -> "Layout":
        layout = checked(Layout, settings, "setting of the recipe")
        if not layout.scores or not (layout.boxes or (layout.distributions and layout.strides)):
            raise GraphrtError("The recipe's settings do not say where the detector has its scores and its boxes.")
        return layout

    @property
    def settings(self) -> dict[str, Any]:
        return changed(self)

    @property
    def fetch(self) -> list[str]:
        parts = (*self.scores, self.boxes, *self.distributions, self.labels)
        return list(dict.fromkeys(part.value for part in parts if part))

    def renamed(self, names: Mapping[str, str]) -> "Layout":
        def each(*parts: Part | None) -> Any:
            return tuple(part and part._replace(value=names[part.value]) for part in parts)

        boxes, labels = each(self.boxes, self.labels)
        return replace(
            self, scores=each(*self.scores), distributions=each(*self.distributions), boxes=boxes, labels=labels
        )

    def candidates(self, values: Mapping[str, Any], size: Size) -> Candidates:
        """From the values in `fetch`, for inputs of that size."""
        scores = _joined(self.scores, values)
        if self.logits:
            scores = _softmax(scores) if self.no_object else 0.5 + scores.__array_namespace__().tanh(scores / 2) / 2
        return Candidates(
            self.boxes_in(values, size),
            scores[..., self.objectness : scores.shape[-1] - self.no_object],
            scores[..., 0] if self.objectness else None,
            scores[..., -1] if self.no_object else None,
            self._distributions_in(values) if self.distributions else None,
        )

    def boxes_in(self, values: Mapping[str, Any], size: Size) -> Any:
        if not self.boxes:
            shares, grid = _softmax(self._distributions_in(values)), grid_of(self.strides, size)
            return around(grid.centres, shares @ np.arange(shares.shape[-1], dtype="float32") * grid.strides[:, None])
        boxes = self.boxes.of(values)[..., [1, 0, 3, 2]] if self.swapped else self.boxes.of(values)
        boxes = corners(boxes) if self.centred else boxes
        return boxes * np.array(size[::-1] * 2, "float32") if self.shares else boxes

    def _distributions_in(self, values: Mapping[str, Any]) -> Any:
        logits = _joined(self.distributions, values)
        return logits.reshape(*logits.shape[:2], 4, -1)


def grid_of(strides: Sequence[int], size: Size) -> Grid:
    """Level after level, and row after row."""
    cells = [np.indices([-(-side // stride) for side in size[::-1]]).T.reshape(-1, 2) for stride in strides]
    each = np.repeat(np.array(strides, "float32"), [len(level) for level in cells])
    return Grid((np.concatenate(cells, dtype="float32") + 0.5) * each[:, None], each)


def _joined(parts: Sequence[Part], values: Mapping[str, Any]) -> Any:
    arrays = [part.of(values) for part in parts]
    return arrays[0].__array_namespace__().concatenate(arrays, 1) if len(arrays) > 1 else arrays[0]


def _softmax(logits: Any) -> Any:
    powers = logits.__array_namespace__().exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
