"""Boxes as (left, top, right, bottom). The functions take NumPy's arrays and JAX's alike."""

from typing import Any, NamedTuple

import numpy as np


class Truth(NamedTuple):
    """The objects in one picture."""

    labels: tuple[str, ...]
    boxes: np.ndarray  # In the picture's own pixels.
    ignored: np.ndarray  # Marks crowds and the like: finding one is neither right nor wrong.
    classes: tuple[str, ...]  # All that the data lists, in its order. It may list none.
    places: tuple[str, ...]  # Where each box is in its file, for messages.
    size: tuple[int, int]  # The picture's width and height.


class Written(NamedTuple):
    """An object as a file has it."""

    label: str
    box: tuple[float, ...]
    place: str
    ignored: bool = False


class Labelled(NamedTuple):
    """A picture and its objects as the files have them, before anything is checked."""

    picture: str
    file: str  # That of the labels.
    objects: list[Written]
    classes: tuple[str, ...] = ()
    size: tuple[float, float] | None = None  # The width and height that the file states.
    shares: bool = False  # Whether the boxes are in shares of the picture's sides.
    held_out: bool = False


def corners(centred: Any) -> Any:
    """From the centre, the width and the height."""
    middle, half = centred[..., :2], centred[..., 2:] / 2
    return centred.__array_namespace__().concatenate([middle - half, middle + half], -1)


def centred(boxes: Any) -> Any:
    low, high = boxes[..., :2], boxes[..., 2:]
    return boxes.__array_namespace__().concatenate([(low + high) / 2, high - low], -1)


def around(centres: Any, distances: Any) -> Any:
    """From the distances of a point to the four sides."""
    return distances.__array_namespace__().concatenate([centres - distances[..., :2], centres + distances[..., 2:]], -1)


def area(boxes: Any) -> Any:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def shared_area(a: Any, b: Any) -> Any:
    xp = a.__array_namespace__()
    sides = xp.maximum(xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2]), 0)
    return sides[..., 0] * sides[..., 1]


def overlap(a: Any, b: Any) -> Any:
    """Intersection over union."""
    shared = shared_area(a, b)
    return shared / a.__array_namespace__().maximum(area(a) + area(b) - shared, 1e-9)
