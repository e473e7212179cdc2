"""Where a segmenter has its scores, and how they become a mask of the picture's own size."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op, is_float
from graphrt.ir.inference import infer_types
from graphrt.model import Model
from graphrt.tasks.data.preprocessing import Placement, picture_for, preprocessing_for
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import ending, head_behind, holds_probabilities, sample_size
from graphrt.tasks.recipe import Picture
from graphrt.tasks.source import Source

_AT_ONCE = 1 << 22  # Scores, while a mask is made.


class Scores(NamedTuple):
    output: str
    value: str  # `output`; or what its argmax reads, if it holds class numbers.
    axis: int | None  # That of the classes, if there is one.
    squashed: bool  # Whether they are probabilities.
    sample: np.ndarray

    @property
    def width(self) -> int:
        return self.sample.shape[self.axis] if self.axis else 1

    @property
    def classes(self) -> int:
        return max(self.width, 2)

    def planes(self, xp: Any, batch: Any) -> Any:
        """As [batch, height, width, classes], in float32. A single score gets a rival that wins where it says no."""
        planes = (xp.moveaxis(batch, self.axis, -1) if self.axis else batch[..., None]).astype("float32")
        if self.width > 1:
            return planes
        return xp.concatenate([1 - planes if self.squashed else xp.zeros_like(planes), planes], -1)


def gives_maps(model: Model, surely: bool) -> bool:
    """By its structure. Without `surely`, the data has masks, so any model will do that may give a map."""
    types, program = infer_types(model.program), model.program
    shapes = {item.name: types[_read_by_argmax(model, item.name) or item.value].shape for item in program.outputs}
    maps = [name for name, shape in shapes.items() if shape and len(shape) == 4 and shape[1:].count(1) < 2]
    if surely:
        found = any(head_behind(model, name) for name in maps)
    else:
        found = bool(maps) or any(shape is None or len(shape) == 3 for shape in shapes.values())
    if not found:
        return False
    from graphrt.ir.graph import Graph
    from graphrt.passes.detectors import detector_in

    return detector_in(Graph(program)) is None


def whole_picture(source: Source, options: Options, *, training: bool, usual: Picture | None = None) -> Picture:
    """Every pixel needs a class, so nothing is cropped. A batch to train on has one size."""
    picture = picture_for(source, options, training=training, usual=usual)
    keeps = picture.fit == "letterbox" or (picture.fit == "shortest" and not training)
    return picture if keeps else replace(picture, fit="stretch", scaled=None, longest=None)


def scores_of(model: Model, picture: Picture, asked: str | None) -> Scores:
    """The finest output that is a map of the picture. Among equals it is the first that is not merely features."""
    how = preprocessing_for(model.program.inputs, picture)
    names = [asked] if asked else [item.name for item in model.program.outputs]
    values = [_read_by_argmax(model, name) or name for name in names]
    samples = model.run(how.blank(sample_size(model)), list(dict.fromkeys(values)))
    axes: dict[int, list[int | None]] = {3: [None], 4: [3, 1] if how.layout == "nhwc" else [1, 3]}  # By rank.
    maps = []
    for name, value in zip(names, values, strict=True):
        if isinstance(sample := samples[value], np.ndarray) and is_float(sample.dtype):
            for axis in axes.get(sample.ndim, []):
                height, width = (size for at, size in enumerate(sample.shape) if at not in (0, axis))
                if min(height, width) > 1 and abs(math.log(height * how.size[1] / (width * how.size[0]))) < 0.2:
                    maps.append(Scores(name, value, axis, holds_probabilities(model.program, value, sample), sample))
                    break

    def rank(scores: Scores) -> tuple[bool, int, bool]:
        are_scores = scores.squashed or scores.value != scores.output or head_behind(model, scores.output)
        return "aux" in scores.output.lower(), -(scores.sample.size // scores.width), not are_scores

    if maps:
        return min(maps, key=rank) if maps[1:] else maps[0]
    found = ", ".join(f"{name!r} {list(np.shape(samples[value]))}" for name, value in zip(names, values, strict=True))
    raise GraphrtError(
        f"Segmentation needs scores for each pixel, but for pictures of {how.size[0]} by {how.size[1]} the model "
        f"gives {found}. Name such a value with --fetch."
    )


def mask_of(planes: np.ndarray, placement: Placement, size: tuple[int, ...]) -> np.ndarray:
    """The scores are interpolated at each pixel, and then the best wins. `size` is that of the model's input."""
    (width, height), classes = placement.size, planes.shape[2]
    (left, right, across), (top, bottom, down) = (
        _neighbours((np.arange(count) + 0.5) * scale + offset, side, cells)
        for count, scale, offset, side, cells in zip(
            placement.size, placement.scale, placement.offset, size[::-1], planes.shape[1::-1], strict=True
        )
    )
    mask = np.empty((height, width), np.uint8 if classes <= 256 else np.int32)
    planes, step = planes.clip(-1e30, 1e30), max(_AT_ONCE // (max(width, planes.shape[1]) * classes), 1)
    for rows in (slice(start, start + step) for start in range(0, height, step)):
        band = planes[top[rows]] * (1 - down[rows, None, None]) + planes[bottom[rows]] * down[rows, None, None]
        mask[rows] = (band[:, left] * (1 - across[:, None]) + band[:, right] * across[:, None]).argmax(-1)
    return mask


def ending_unresized(model: Model, name: str) -> Op | None:
    """The op that makes the numbers of the map `name`. Any after it only move them, or give them another size."""
    while (last := ending(model.program, name)) and last.kind == "resize":
        name = last.inputs[0]
    return last


def _neighbours(places: np.ndarray, side: int, cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two cells around each place in the input, and the second one's share."""
    places = (places * cells / side - 0.5).clip(0, cells - 1)
    first = places.astype(int)
    return first, np.minimum(first + 1, cells - 1), (places - first).astype(np.float32)


def _read_by_argmax(model: Model, name: str) -> str | None:
    last = ending_unresized(model, name)
    return last.inputs[0] if last and last.kind == "argmax" else None
