"""COCO's polygons and run lengths, as a mask."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.data.coco import CocoPicture


def painted(picture: CocoPicture, file: str, names: Sequence[str], size: tuple[int, int]) -> np.ndarray:
    """Class numbers, with -1 for a crowd. Where objects overlap, the smaller lies on top."""
    if picture.size not in (None, size):
        raise GraphrtError(f"{file} gives {picture.path} another size than its own. Was it resized, or turned?")
    regions = []
    for item in picture.annotations:
        try:
            inside = _region(item.fields["segmentation"], size)
        except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
            raise GraphrtError(
                f"{file}, {item.place} needs a segmentation that lies in its picture: polygons of three or more "
                f"points, or run lengths ({error})."
            ) from None
        number = -1 if item.crowd else names.index(unicodedata.normalize("NFC", item.label))
        regions.append((number, np.flatnonzero(inside)))
    mask = np.zeros(size[::-1], np.int32)
    for number, places in sorted(regions, key=lambda region: -len(region[1])):
        mask.flat[places] = number
    return mask


def _region(shape: Any, size: tuple[int, int]) -> np.ndarray:
    if isinstance(shape, dict):
        counts = _unpacked(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"]
        if sum(counts) != size[0] * size[1] or min(counts) < 0:
            raise ValueError("the runs do not fill the picture")
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size).T
    polygons = [np.array(points, float).reshape(-1, 2) for points in shape]
    if not polygons or min(map(len, polygons)) < 3:
        raise ValueError("it has too few points")
    slack = np.maximum(0.01 * np.array(size), 1)
    if not all(((points >= -slack) & (points <= size + slack)).all() for points in polygons):
        raise ValueError(f"a point lies outside {size[0]} by {size[1]}")
    return np.logical_or.reduce([_inside(points, size) for points in polygons])


def _inside(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The pixels whose centres have an odd number of edges to their left."""
    (x1, y1), (x2, y2), centres = points.T, np.roll(points, -1, 0).T, np.arange(size[1])[:, None] + 0.5
    rows, edges = np.nonzero((y1 <= centres) != (y2 <= centres))
    crossings = x1[edges] + (rows + 0.5 - y1[edges]) * (x2 - x1)[edges] / (y2 - y1)[edges]
    flips = np.zeros((size[1], size[0] + 1), bool)
    np.logical_xor.at(flips, (rows, np.ceil(crossings - 0.5).clip(0, size[0]).astype(int)), True)
    return np.logical_xor.accumulate(flips, 1)[:, :-1]


def _unpacked(text: str) -> list[int]:
    """A character holds five bits of a signed number, and whether more follow. From the fourth on, they are changes."""
    counts: list[int] = []
    value = shift = 0
    for bits in (ord(character) - 48 for character in text):
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 64:
            raise ValueError("a run is too long")
        if not bits & 32:
            counts.append(value - ((1 << shift) if bits & 16 else 0) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
