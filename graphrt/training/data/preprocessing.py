"""From a picture to a model's input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Input, is_float
from graphrt.training.data.decoding import decoded

_LINE_DEFAULTS = {"mean": (0.5,), "std": (0.5,), "bgr": True}  # PP-OCR's.


@dataclass(frozen=True)
class Preprocessing:
    name: str  # The input's.
    dtype: str
    layout: str  # "nchw", "nhwc", or "nhw" for grey pictures without a dim of channels.
    channels: int
    size: tuple[int, int]  # Height and width.
    mean: tuple[float, ...] = (0.0,)  # For pixels from 0 to 1, in the order of the model's channels.
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    stretch: bool = True  # Else the picture keeps its proportions, and loses two edges.
    centre: float = 1.0  # The share of the sides that is kept.
    resample: int = 2  # Pillow's number for the filter: bilinear.
    line: bool = False  # The picture keeps its proportions at the left, and zeros fill the width.
    flip: bool = False
    crop: bool = False

    def __str__(self) -> str:
        fit = "padded" if self.line else "stretched" if self.stretch and self.centre == 1 else "cropped"
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        mean, std = (",".join(f"{number:.4g}" for number in numbers) for numbers in (self.mean, self.std))
        values = f"from 0 to 1, mean {mean}, std {std}" if is_float(self.dtype) else "from 0 to 255"
        return f"{fit} to {self.size[0]} high and {self.size[1]} wide, {colours}, {values}"

    def inputs(self, paths: Sequence[str | None], rng: np.random.Generator | None = None) -> dict[str, np.ndarray]:
        """A batch. With `rng`, the pictures are flipped and cropped as asked. A path of None gives zeros."""
        shape = (self.channels, *self.size) if self.layout == "nchw" else (*self.size, self.channels)
        batch = np.zeros((len(paths), *shape), self.dtype)
        planes = batch if self.layout == "nchw" else batch.transpose(0, 3, 1, 2)
        mean, std = (np.array(numbers, np.float32).reshape(-1, 1, 1) for numbers in (self.mean, self.std))
        for plane, path in zip(planes, paths, strict=True):
            if path is not None:
                pixels = np.atleast_3d(self._resized(path, rng)).transpose(2, 0, 1)[:: -1 if self.bgr else 1]
                pixels = np.ascontiguousarray(pixels)
                plane[..., : pixels.shape[2]] = pixels / (255 * std) - mean / std if is_float(self.dtype) else pixels
        return {self.name: batch[..., 0] if self.layout == "nhw" else batch}

    def _resized(self, path: str, rng: np.random.Generator | None) -> np.ndarray:
        height, width = self.size
        picture = decoded(path, "L" if self.channels == 1 else "RGB", 2 * max(self.size))
        if self.line:
            width = min(math.ceil(height * picture.width / picture.height), width)
        box = self._random_box(rng, *picture.size) if rng and self.crop else self._box(*picture.size)
        pixels = np.asarray(picture.resize((width, height), self.resample, box))
        return pixels[:, ::-1] if rng and self.flip and rng.random() < 0.5 else pixels

    def _box(self, width: float, height: float) -> tuple[float, ...]:
        across, down = width, height
        if not (self.stretch or self.line):
            scale = min(width / self.size[1], height / self.size[0])
            across, down = scale * self.size[1], scale * self.size[0]
        across, down = (min(side * self.centre, whole) for side, whole in ((across, width), (down, height)))
        return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2

    def _random_box(self, rng: np.random.Generator, width: float, height: float) -> tuple[float, ...]:
        """From 70% to all of each side of the usual box, anywhere in the picture."""
        left, top, right, bottom = self._box(width, height)
        across, down = rng.uniform(0.7, 1, 2) * (right - left, bottom - top)
        left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
        return left, top, min(left + across, width), min(top + down, height)


def takes_pictures(inputs: Sequence[Input]) -> bool:
    type_ = inputs[0].type if len(inputs) == 1 else None
    pixels = type_ and (type_.dtype in (None, "uint8") or is_float(type_.dtype))
    return bool(type_ and pixels and not type_.sequence and (type_.shape is None or len(type_.shape) in (3, 4)))


def preprocessing_for(item: Input, config: Mapping[str, Any], flags: Mapping[str, Any], line: bool) -> Preprocessing:
    """`flags` come first, then the dims of the input `item`, then `config`."""
    name, type_ = item
    dims = [dim if isinstance(dim, int) else None for dim in type_.shape or [None] * 4][1:]
    layout = "nhw" if len(dims) == 2 else "nhwc" if dims[2] in (1, 3) and dims[0] not in (1, 3) else "nchw"
    channels, *fixed = {"nhw": [1, *dims], "nhwc": [dims[-1], *dims[:2]], "nchw": dims}[layout]
    if (channels := channels or 3) not in (1, 3):
        raise GraphrtError(
            f"Input {name!r} is {type_}, but a picture has 1 or 3 channels. Give arrays in an .npz file."
        )
    settings = {**(_LINE_DEFAULTS if line else {}), **config, **flags, "line": line}
    wanted = settings.get("size") or (None, None)
    settings["size"] = size = tuple(dim or other for dim, other in zip(fixed, wanted, strict=True))
    if None in size:
        example = f"{size[0] or (48 if line else 224)},{size[1] or (320 if line else 224)}"
        raise GraphrtError(
            f"Input {name!r} is {type_}, which leaves the size open. Give one, such as --size {example}."
        )
    if "size" in flags and size != tuple(wanted):
        raise GraphrtError(f"Input {name!r} is {type_}, so --size HEIGHT,WIDTH must be {size[0]},{size[1]}.")
    dtype = type_.dtype or "float32"
    if not is_float(dtype) and flags.keys() & {"mean", "std"}:
        raise GraphrtError(f"Input {name!r} is {type_}: it takes pixels as they are. Leave out --mean and --std.")
    for key in ("mean", "std"):
        if len(settings.get(key, [0])) not in (1, channels):
            raise GraphrtError(f"--{key} has {len(settings[key])} numbers, but the model takes {channels} channels.")
    if min(settings.get("std", [1])) <= 0:
        raise GraphrtError("--std must be positive, since the pixels are divided by it.")
    if max(flags.get("mean", [0])) > 1 or max(flags.get("std", [0])) > 2:
        raise GraphrtError("--mean and --std are for pixels from 0 to 1. Divide numbers for 0 to 255 by 255.")
    return Preprocessing(name, dtype, layout, channels, **settings)
