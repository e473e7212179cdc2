"""From a picture to a model's input, as a recipe says."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Input, is_float
from graphrt.tasks.data.decoding import decoded
from graphrt.tasks.data.resizing import resized
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.examples import Examples
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import LONGEST_LINE, LONGEST_SIDE, Picture
from graphrt.tasks.source import Source

_LINE = Picture(fit="line", mean=(0.5,), std=(0.5,), bgr=True, resample="opencv_linear")  # PP-OCR's.


class Placement(NamedTuple):
    """Where a picture lies in a model's input: a point (x, y) of its own is at `scale * (x, y) + offset` there."""

    size: tuple[int, int]  # The picture's own width and height.
    scale: tuple[float, float]
    offset: tuple[float, float]

    def to_model(self, points: Any) -> np.ndarray:
        """The last axis holds x and y in turn, as a box's corners do."""
        pairs = np.shape(points)[-1] // 2
        return np.asarray(points) * np.tile(self.scale, pairs) + np.tile(self.offset, pairs)

    def to_own(self, points: Any) -> np.ndarray:
        pairs = np.shape(points)[-1] // 2
        return (np.asarray(points) - np.tile(self.offset, pairs)) / np.tile(self.scale, pairs)


@dataclass(frozen=True)
class Preprocessing:
    """A recipe's `picture`, fitted to a model's input."""

    picture: Picture
    size: tuple[int, int]
    name: str  # The input's.
    dtype: str
    layout: str  # "nchw", "nhwc", or "nhw" for grey pictures without a dim of channels.
    channels: int

    def __str__(self) -> str:
        how = self.picture
        fit = {"line": "padded", "letterbox": "letterboxed", "shortest": "scaled"}.get(how.fit, "cropped")
        fit = "stretched" if how.fit == "stretch" and how.scaled in (None, self.size) else fit
        colours = "grey" if self.channels == 1 else "BGR" if how.bgr else "RGB"
        mean, std = (",".join(f"{n:.4g}" for n in numbers) for numbers in (how.mean or [0], how.std or [1]))
        values = f"from 0 to 1, mean {mean}, std {std}" if is_float(self.dtype) else "from 0 to 255"
        return f"{fit} to {self.size[0]} high and {self.size[1]} wide, {colours}, {values}"

    def opened(self, item: Any, *, roughly: bool = False) -> Any:
        """A Pillow picture. `roughly` lets a large JPEG be decoded smaller, which is faster and changes it a little."""
        return decoded(item, "L" if self.channels == 1 else "RGB", 2 * max(self.size) if roughly else None)

    def placed(self, picture: Any, box: Sequence[float] | None = None) -> tuple[np.ndarray, Placement]:
        """The pixels for the model, as [height, width, channels] in RGB. `box` is a part to take, as a crop."""
        how, (width, height) = self.picture, picture.size
        across, down = self._scaled(width, height)
        crops = how.fit in ("stretch", "cover")
        size, (left, top) = (self.size[::-1], self._margins(across, down)) if crops else ((across, down), (0, 0))
        x, y, is_exact = width / across, height / down, box is None and across * down <= 16 * size[0] * size[1]
        box = box or (left * x, top * y, min((left + size[0]) * x, width), min((top + size[1]) * y, height))
        if is_exact:  # Resizing only the part that stays rounds a few pixels the other way, but bounds the work.
            whole = resized(picture, (across, down), (0, 0, width, height), how.resample)
            pixels = whole[top : top + size[1], left : left + size[0]]
        else:
            pixels = resized(picture, size, box, how.resample)
        scale, left, top = (size[0] / (box[2] - box[0]), size[1] / (box[3] - box[1])), 0, 0
        if how.fit == "letterbox":
            left, top = ((self.size[1] - across) // 2, (self.size[0] - down) // 2) if how.centred else (0, 0)
            canvas = np.full((*self.size, self.channels), how.fill, np.uint8)
            canvas[top : top + down, left : left + across] = pixels
            pixels = canvas
        return pixels, Placement((width, height), scale, (left - box[0] * scale[0], top - box[1] * scale[1]))

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        """What `placed` gave, in the input's values and layout, but without the batch's axis."""
        how = self.picture
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1)[:: -1 if how.bgr else 1])
        if is_float(self.dtype):
            mean, std = (np.array(n, np.float32).reshape(-1, 1, 1) for n in (how.mean or 0, how.std or 1))
            planes = planes / (255 * std)
            planes -= mean / std
        if how.fit == "line":
            planes = np.pad(planes, ((0, 0), (0, 0), (0, max(self.size[1] - planes.shape[2], 0))))
        planes = planes.astype(self.dtype, copy=False)
        return planes if self.layout == "nchw" else planes[0] if self.layout == "nhw" else planes.transpose(1, 2, 0)

    def prepare(self, item: Any) -> tuple[list[dict[str, Any]], Placement]:
        pixels, placement = self.placed(self.opened(item))
        return [{self.name: self.normalised(pixels)}], placement

    def blank(self, count: int) -> dict[str, Any]:
        """A batch that only shows what the model gives."""
        row = self.normalised(np.zeros((*self.size, self.channels), np.uint8))
        return {self.name: np.zeros((count, *row.shape), self.dtype)}

    def dataset(self, examples: Examples, targets: Callable[[np.ndarray], Any], options: Options) -> Dataset:
        """For targets that do not move with the picture. `targets` gives those of some rows."""

        def read(rows: np.ndarray, rng: np.random.Generator | None) -> tuple[dict[str, Any], Any]:
            return {self.name: np.stack([self._varied(examples[row].item, rng, options) for row in rows])}, targets(
                rows
            )

        return Dataset(read, len(examples), augmented=options.flip or options.crop)

    def _varied(self, item: Any, rng: np.random.Generator | None, options: Options) -> np.ndarray:
        picture, box = self.opened(item, roughly=True), None
        if rng and options.crop:  # From 70% to all of each side of the usual part, anywhere in the picture.
            whole = np.array(picture.size)
            sides = rng.uniform(0.7, 1, 2) * np.minimum(whole * self.size[::-1] / self._scaled(*whole), whole)
            corner = np.array([rng.uniform(0, room) for room in whole - sides])
            box = (*corner, *np.minimum(corner + sides, whole))
        pixels = self.placed(picture, box)[0]
        return self.normalised(pixels[:, ::-1] if rng and options.flip and rng.random() < 0.5 else pixels)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The width and height of the whole picture, once it is resized."""
        how = self.picture
        down, across = how.scaled or self.size
        if how.fit == "stretch":
            return across, down
        if how.fit == "line":
            return min(math.ceil(down * width / height), max(how.longest or 0, across)), down
        if how.fit == "shortest":
            short, long = sorted((width, height))
            wanted = min(min(self.size), (how.longest or LONGEST_SIDE) * short / long)
            sides = max(round(wanted), 1), (round if how.round_size else int)(wanted * long / short)
            return sides if width <= height else sides[::-1]
        whole = round if how.round_size else int
        if (across * height >= down * width) == (how.fit == "cover"):
            return across, max(whole(across * height / width), 1)
        return max(whole(down * width / height), 1), down

    def _margins(self, across: int, down: int) -> tuple[int, int]:
        whole = round if self.picture.round_crop else int
        return whole((across - self.size[1]) / 2), whole((down - self.size[0]) / 2)


def picture_input(inputs: Sequence[Input]) -> Input | None:
    """The input that takes pictures. Among several inputs, it must show 1 or 3 channels."""
    for item in inputs:
        shape, dtype = item.type.shape, item.type.dtype
        if (dtype in (None, "uint8") or is_float(dtype)) and not item.type.sequence:
            if len(inputs) == 1 and (shape is None or len(shape) in (3, 4)):
                return item
            if shape and len(shape) == 4 and ({shape[1], shape[3]} & {1, 3} or "pixel" in item.name):
                return item
    return None


def preprocessing_for(inputs: Sequence[Input], picture: Picture) -> Preprocessing:
    """A side that the model's input fixes comes before the recipe's."""
    if (item := picture_input(inputs)) is None:
        raise GraphrtError("None of the model's inputs takes pictures. Give its data as arrays in an .npz file.")
    name, type_ = item
    dims = [dim if isinstance(dim, int) else None for dim in type_.shape or [None] * 4][1:]
    layout = "nhw" if len(dims) == 2 else "nhwc" if dims[2] in (1, 3) and dims[0] not in (1, 3) else "nchw"
    channels, *fixed = {"nhw": [1, *dims], "nhwc": [dims[-1], *dims[:2]], "nchw": dims}[layout]
    if (channels := channels or 3) not in (1, 3):
        raise GraphrtError(
            f"Input {name!r} is {type_}, but a picture has 1 or 3 channels. Give arrays in an .npz file."
        )
    height, width = (dim or other for dim, other in zip(fixed, picture.size or (None, None), strict=True))
    if not (height and width):
        example = f"{height or 48},{width or 320}" if picture.fit == "line" else f"{height or 224},{width or 224}"
        raise GraphrtError(
            f"Input {name!r} is {type_}, which leaves the size open. Give one, such as --size {example}."
        )
    if max(height, width) > LONGEST_SIDE:
        raise GraphrtError(f"Input {name!r} is {type_}, and the limit for a picture's side is {LONGEST_SIDE:,}.")
    for flag, numbers in (("mean", picture.mean), ("std", picture.std)):
        if len(numbers or [0]) not in (1, channels):
            raise GraphrtError(f"--{flag} has {len(numbers or ())} numbers, but the model takes {channels} channels.")
    picture = at_size(of_one_size(picture) if fixed[1] else picture, (height, width))
    return Preprocessing(picture, (height, width), name, type_.dtype or "float32", layout, channels)


def picture_for(source: Source, options: Options, *, training: bool, usual: Picture | None = None) -> Picture:
    """The flags come first, then the model's dims, then its recipe, then `usual`.

    Where none of them says how pixels are scaled, training may choose, since the result records it. Nothing else may.
    """
    known, inputs = source.recipe.picture, source.model.program.inputs
    if source.found.refusal and not known and not (options.size and options.mean and options.std):
        raise GraphrtError(f"{source.found.refusal} To prepare pictures without it, give --size, --mean and --std.")
    picture = known or usual or Picture()
    picture = replace(picture, mean=options.mean or picture.mean, std=options.std or picture.std)
    if options.channel_order:
        picture = replace(picture, bgr=options.channel_order == "bgr")
    item = picture_input(inputs)
    if item and item.type.dtype != "uint8" and not (training or picture.mean or picture.std):
        is_open = not (options.size or picture.size or all(isinstance(n, int) for n in (item.type.shape or "NC")[1:]))
        raise GraphrtError(
            f"The model's files do not say how its pictures are prepared. Give {'--size, ' * is_open}--mean and --std "
            "as it was trained, and --channel-order if that is bgr. For pixels from 0 to 1, give --mean 0 --std 1."
        )
    how = preprocessing_for(inputs, at_size(of_one_size(picture), options.size) if options.size else picture)
    described = f"Input {how.name!r} is {dict(inputs)[how.name]}"
    if options.size not in (None, how.size):
        raise GraphrtError(f"{described}, so --size HEIGHT,WIDTH must be {how.size[0]},{how.size[1]}.")
    if not is_float(how.dtype) and (options.mean or options.std):
        raise GraphrtError(f"{described}: it takes pixels as they are. Leave out --mean and --std.")
    if max(options.mean or [0]) > 1 or max(options.std or [0]) > 2:
        raise GraphrtError("--mean and --std are for pixels from 0 to 1. Divide numbers for 0 to 255 by 255.")
    return replace(how.picture, mean=picture.mean or (0.0,), std=picture.std or (1.0,))


def line_for(source: Source, options: Options, *, training: bool) -> Picture:
    """For pictures of a line of text. A model that fixes their height is given lines as wide as PP-OCR gives it."""
    item = picture_input(source.model.program.inputs)
    has_height = item and isinstance((item.type.shape or "NCHW")[-2], int)
    usual = replace(_LINE, size=(48, 320), longest=LONGEST_LINE) if has_height and not training else _LINE
    picture = picture_for(source, options, training=training, usual=usual)
    return picture if picture.fit == "line" else replace(picture, fit="line", scaled=None, longest=None)


def of_one_size(picture: Picture) -> Picture:
    """The nearest that gives every picture the same size, as a batch needs."""
    fit = picture.fit if picture.fit != "shortest" else "stretch" if picture.longest else "cover"
    return replace(picture, fit=fit, longest=None)


def at_size(picture: Picture, size: tuple[int, int]) -> Picture:
    """A crop keeps its share of the picture."""
    if not (picture.scaled and picture.size) or picture.size == size:
        return replace(picture, size=size)
    down, across = (new * whole // old for new, whole, old in zip(size, picture.scaled, picture.size, strict=True))
    return replace(picture, size=size, scaled=(min(down, LONGEST_SIDE), min(across, LONGEST_SIDE)))
