"""Resizing with the filter that a model was trained on. Pillow smooths what it shrinks, and OpenCV does not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.tasks.recipe import PILLOW_FILTERS


def resized(picture: Any, size: tuple[int, int], box: Sequence[float], resample: str) -> np.ndarray:
    """The part `box` of a Pillow picture, at the width and height `size`, as [height, width, channels]."""
    if resample in PILLOW_FILTERS:
        return np.atleast_3d(np.asarray(picture.resize(size, PILLOW_FILTERS.index(resample), tuple(box))))
    pixels: Any = np.atleast_3d(np.asarray(picture))
    if size == picture.size and tuple(box) == (0, 0, *size):
        return pixels
    for axis, count, start, end in ((0, size[1], box[1], box[3]), (1, size[0], box[0], box[2])):
        places, weights = _taps(np.arange(count), start, (end - start) / count, resample)
        places, weights = places.clip(0, pixels.shape[axis] - 1), weights.astype(np.float32)
        weights = weights.reshape(len(weights), -1, *[1] * (2 - axis))
        pixels = sum(pixels.take(place, axis) * weight for place, weight in zip(places, weights, strict=True))
    return (pixels + 0.5).clip(0, 255).astype(np.uint8)


def _taps(steps: np.ndarray, start: float, stride: float, resample: str) -> tuple[np.ndarray, np.ndarray]:
    """The old pixels that make each new one, and their weights: both [taps, new pixels]."""
    if resample == "opencv_nearest":
        return (start + steps * stride).astype(int)[None], np.ones((1, len(steps)))
    centres = start + (steps + 0.5) * stride - 0.5
    places = np.floor(centres).astype(int) + np.array([0, 1] if resample == "opencv_linear" else [-1, 0, 1, 2])[:, None]
    d = np.abs(places - centres)
    if resample == "opencv_linear":
        return places, 1 - d
    return places, np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)
