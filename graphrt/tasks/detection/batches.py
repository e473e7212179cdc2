"""Pictures and their boxes as batches: fitted to the model's input, and varied at random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir import Input, is_float
from graphrt.tasks.data.preprocessing import Preprocessing
from graphrt.tasks.dataset import Batch
from graphrt.tasks.detection.boxes import area
from graphrt.tasks.examples import Example, Examples

PADDING, IGNORED = -1, -2  # In place of a class.
_LEAST_SHOWN = 0.4  # An object of which less stays in the picture is ignored.
_ZOOM, _SHIFT, _COLOUR = 1.25, 0.1, 0.2


def input_row(how: Preprocessing, inputs: Sequence[Input], pixels: np.ndarray) -> dict[str, np.ndarray]:
    """All that a detector takes for a picture. It is told that nothing was scaled, so its boxes are in `pixels`."""
    row, size = {how.name: how.normalised(pixels)}, pixels.shape[:2]
    for name, type_ in inputs:
        dims, dtype = (type_.shape or ())[1:], type_.dtype or "float32"
        if name == how.name:
            continue
        if dims == (2,):
            row[name] = np.array((1, 1) if "scale" in name and is_float(dtype) else size, dtype)
        elif len(dims) == 2 and "mask" in name:
            row[name] = np.ones(
                [dim if isinstance(dim, int) else side for dim, side in zip(dims, size, strict=True)], dtype
            )
        else:
            raise GraphrtError(
                f"Beside its picture, the model takes {name!r} ({type_}). graphrt can give a detector only the "
                "picture's size, its scale factor, and a mask of its pixels."
            )
    return row


@dataclass(frozen=True)
class BatchReader:
    examples: Examples
    how: Preprocessing
    inputs: Sequence[Input]
    numbers: Mapping[str, int]  # Of the classes.
    most: int  # Objects in a picture. All targets are padded to that, so that one shape is compiled.
    vary: bool  # The scale, the place and the colours.
    flip: bool

    def __call__(self, rows: np.ndarray, rng: np.random.Generator | None) -> Batch:
        inputs, labels, boxes = zip(*(self._row(self.examples[row], rng) for row in rows), strict=True)
        return {name: np.stack([row[name] for row in inputs]) for name in inputs[0]}, (
            np.stack(labels),
            np.stack(boxes),
        )

    def _row(self, example: Example, rng: np.random.Generator | None) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        picture, truth = self.how.opened(example.item, roughly=True), example.truth
        pixels, placement = self.how.placed(picture)
        boxes = placement.to_model(truth.boxes * np.tile(np.divide(picture.size, truth.size), 2))
        if rng and self.vary:
            pixels, boxes = _moved(_recoloured(pixels, rng), boxes, self.how.picture.fill, rng)
        if rng and self.flip and rng.random() < 0.5:
            pixels, boxes = pixels[:, ::-1], boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (pixels.shape[1], 0) * 2
        shown = boxes.clip(0, pixels.shape[1::-1] * 2)
        labels = np.where(
            truth.ignored | (area(shown) < _LEAST_SHOWN * area(boxes)),
            IGNORED,
            [self.numbers[name] for name in truth.labels],
        )
        room = self.most - len(labels)
        labels = np.pad(np.where(area(shown) > 0, labels, PADDING), (0, room), constant_values=PADDING)
        return (
            input_row(self.how, self.inputs, pixels),
            labels.astype("int32"),
            np.pad(shown, ((0, room), (0, 0))).astype("float32"),
        )


def _moved(pixels: np.ndarray, boxes: np.ndarray, fill: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    pillow, size = require("PIL.Image", extra="pictures"), pixels.shape[1::-1]
    zoom = _ZOOM ** rng.uniform(-1, 1)
    x, y = np.multiply(size, (1 - zoom) / 2 + rng.uniform(-_SHIFT, _SHIFT, 2))
    picture = pillow.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
    back = np.divide((1, 0, -x, 0, 1, -y), zoom).tolist()
    picture = picture.transform(size, pillow.AFFINE, back, pillow.BILINEAR, fillcolor=(fill,) * pixels.shape[2])
    return np.atleast_3d(picture), boxes * zoom + (x, y) * 2


def _recoloured(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Brightness, contrast and saturation. Hues stay, since they may be what tells the classes apart."""
    brightness, contrast, saturation = 1 + rng.uniform(-_COLOUR, _COLOUR, 3)
    channels = pixels.shape[2]
    mixing = (saturation * np.eye(channels) + (1 - saturation) / channels) * brightness * contrast
    changed = pixels @ mixing.astype("float32") + np.float32(128 * brightness * (1 - contrast))
    return changed.clip(0, 255).astype("uint8")
