"""Results drawn on their pictures."""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.extras import require


def colour_of(number: int) -> tuple[int, ...]:
    """A class's colour. Steps of the golden ratio keep the hues of neighbours apart."""
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb((0.6 + number * 0.618) % 1, 0.85, 0.8))


def with_boxes(picture: Any, boxes: Iterable[Mapping[str, Any]], classes: Sequence[str]) -> Any:
    """A copy in RGB. Each box has a `label` and an `xyxy`, and may have a `score`. The first is drawn on top."""
    picture = picture.convert("RGB")
    pen, side = require("PIL.ImageDraw", extra="pictures").Draw(picture), max(picture.size)
    font = require("PIL.ImageFont", extra="pictures").load_default(max(side // 45, 11))
    numbers = {name: number for number, name in enumerate(classes)}
    for box in reversed(list(boxes)):
        colour, (left, top, right, bottom) = colour_of(numbers.get(box["label"], len(classes))), box["xyxy"]
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=max(side // 300, 2))
        text = " ".join(box["label"].split())[:60] + (f" {box['score']:.2f}" if "score" in box else "")
        _, _, width, height = pen.textbbox((2, 1), text, font)
        x, y = max(min(left, picture.width - width), 0), top - height if top >= height else max(top, 0)
        pen.rectangle((x, y, x + width + 1, y + height), colour)
        pen.text((x + 2, y), text, "white", font)
    return picture


def with_mask(picture: Any, mask: np.ndarray, classes: Sequence[str]) -> Any:
    """A copy in RGB, tinted by class, with the names of the largest. Class 0 stays as it is, and -1 is white."""
    pixels = np.array(picture.convert("RGB"))
    colours = np.array([*map(colour_of, range(len(classes))), (255, 255, 255)])
    pixels[mask != 0] = 0.4 * pixels[mask != 0] + 0.6 * colours[mask[mask != 0]]
    picture = require("PIL.Image", extra="pictures").fromarray(pixels)
    pen, line = require("PIL.ImageDraw", extra="pictures").Draw(picture), max(max(picture.size) // 45, 11)
    font, sizes = require("PIL.ImageFont", extra="pictures").load_default(line), np.bincount(mask[mask > 0])
    for row, number in enumerate(np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), 12)]):
        text, corner = " ".join(classes[number].split())[:60], (2, row * (line + 4))
        pen.rectangle((0, corner[1], pen.textlength(text, font) + 4, corner[1] + line + 3), colour_of(number))
        pen.text(corner, text, "white", font)
    return picture
