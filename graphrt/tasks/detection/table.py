"""A table with a row for each box."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from graphrt.errors import GraphrtError
from graphrt.tasks.data.decoding import has_picture_suffix
from graphrt.tasks.data.folders import PictureFinder
from graphrt.tasks.data.tables import Match, read_table
from graphrt.tasks.detection.boxes import Labelled, Written

_PICTURE = "path filename file filepath image imagepath imagename imagefile img picture imageid frame name"
_LABEL = "label class classname labelname category categoryname classid categoryid name type"
_FORMS = {
    "corners": ("xmin left x1", "ymin top y1", "xmax right x2", "ymax bottom y2"),
    "corners from 0": ("x0", "y0", "x1", "y1"),
    "centre": ("xcenter xcentre centerx centrex cx xc", "ycenter ycentre centery centrey cy yc", "w width", "h height"),
    "corner": ("xmin x1 left x", "ymin y1 top y", "w width", "h height"),
}


def read_boxes(path: Path) -> Iterator[Labelled]:
    """A row with nothing but a path is a picture without objects. Where no number passes 1, all are shares."""
    names, rows = read_table(path, _columns, gaps=True)
    form = next((form for form in _FORMS if _positions(names, _FORMS[form])), "corners")
    pictures, finder, largest = dict[str, list[Written]](), PictureFinder(), 0.0
    for where, (name, label, *cells) in rows:
        if not name:
            raise GraphrtError(f"{where} names no picture.")
        objects = pictures.setdefault(finder.find(name, path, where, any_suffix=not Path(name).suffix), [])
        if not label and not any(cells):
            continue
        if not label or not all(map(_is_number, cells)):
            raise GraphrtError(f"{where} must have a label and four numbers, but has {label!r} and {cells}.")
        x, y, third, fourth = numbers = [float(cell.replace(",", ".")) for cell in cells]
        x, y = (x - third / 2, y - fourth / 2) if form == "centre" else (x, y)
        box = (x, y, third, fourth) if form.startswith("corners") else (x, y, x + third, y + fourth)
        objects.append(Written(label, box, where.removeprefix(f"{path}, ")))
        largest = max(largest, *numbers)
    for picture, objects in pictures.items():
        yield Labelled(picture, str(path), objects, shares=largest <= 1.01)


def has_boxes(path: Path) -> bool:
    try:
        return bool(read_table(path, _columns, gaps=True))
    except GraphrtError:
        return False


def _columns(header: Sequence[str]) -> Match:
    """The picture, the label, and the box. Without a header, a row is: path, left, top, right, bottom, label."""
    for form in _FORMS.values():
        if positions := _positions(header, (_PICTURE, _LABEL, *form)):
            return Match(positions, len(positions))
    if len(header) == 6 and all(map(_is_number, header[1:5])) and has_picture_suffix(header[0]):
        return Match([0, 5, 1, 2, 3, 4], 0)
    raise GraphrtError(
        f"the columns are {', '.join(map(repr, header[:12]))}. For boxes, name them path, label, xmin, ymin, xmax and "
        "ymax; or give x, y, width and height, from the top left corner; or x_center, y_center, width and height."
    )


def _positions(header: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """For each of `wanted`, the column with the first of its names that any has."""
    names = [re.sub(r"^(bbox|box)(?=.)", "", re.sub(r"[\W_]", "", cell.casefold())) for cell in header]
    found = [next((names.index(name) for name in each.split() if name in names), -1) for each in wanted]
    return found if -1 not in found and len(set(found)) == len(found) else None


def _is_number(cell: str) -> bool:
    """A comma is a decimal one, unless it may stand for thousands."""
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", cell, re.I)) and not re.fullmatch(
        r"[1-9]\d?,\d{3}", cell
    )
