"""Results drawn on their pictures."""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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
