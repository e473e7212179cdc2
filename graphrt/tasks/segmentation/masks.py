"""Pictures with their masks: grey, palette or colour pictures, or COCO's polygons. All is checked before training.

A pixel's code is its level if it is grey, and else `COLOURED` plus its colour. That holds in a palette too, since
programs that shrink PNG files number each file's colours anew.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.tasks.ahead import ahead
from graphrt.tasks.data.coco import CocoPicture, coco_files, is_coco, read_coco
from graphrt.tasks.data.decoding import as_stored, decoded, has_picture_suffix
from graphrt.tasks.data.folders import split_of, with_splits
from graphrt.tasks.data.pictures import files_under
from graphrt.tasks.data.tables import lines_of
from graphrt.tasks.examples import Example
from graphrt.tasks.options import Options
from graphrt.tasks.segmentation.polygons import painted

COLOURED = 1 << 24
MOST_CLASSES = 1024

_PICTURES = re.compile(r"images?|imgs?|jpegimages|pictures|img_dir", re.IGNORECASE)
_MASKS = re.compile(
    r"masks?|labels?|annotations?|ann_dir|gt|seg|segmentations?|segmentationclass|trimaps?", re.IGNORECASE
)
_ENDING = re.compile(r"[_.-](mask|label|seg|segmentation|gt|l)\Z", re.IGNORECASE)
_LISTS = ("classes.txt", "labels.txt", "class_names.txt", "labelmap.txt", "class_dict.csv")
_WITH_COLOUR = re.compile(r"(.+?)\s*[:,;\s]\s*(\d+)[,;\s]+(\d+)[,;\s]+(\d+)[:\s]*")


class Names(NamedTuple):
    """The classes that the data lists, and their colours' codes if it gives those."""

    names: tuple[str, ...] = ()
    codes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Mask:
    origin: str | CocoPicture = field(repr=False)
    where: str = field(repr=False)
    numbers: Mapping[int, int | None]  # Each code that it has, with its grey level or its place in the palette.
    solid: frozenset[int]  # The codes that fill a square of four pixels somewhere.
    names: Names
    size: tuple[int, int]
    digest: int

    def codes(self) -> np.ndarray:
        """As [height, width]. A crowd of COCO's is -1."""
        return _codes(self.origin, self.where, self.names, self.size)[0]


class _Pair(NamedTuple):
    picture: str
    origin: str | CocoPicture
    where: str
    names: Names
    held_out: bool


def has_masks(path: Path) -> bool:
    return bool(_mask_files(path) or coco_files(path)) if path.is_dir() else is_coco(path)


def read_examples(path: Path, options: Options) -> Iterator[Example]:
    if path.is_dir() and (files := _mask_files(path)):
        pairs = _paired(path, files, options)
    elif sets := coco_files(path) if path.is_dir() else [(str(path), False)] * is_coco(path):
        pairs = (pair for file, held_out in sets for pair in _in_coco(file, held_out))
    else:
        raise GraphrtError(
            f"{path} has no masks. Give a folder with images/ and masks/, whose files have the same names, or COCO's "
            "JSON with polygons."
        )
    return ahead(_example, pairs, per_thread=2)


def code_of(red: Any, green: Any, blue: Any) -> Any:
    return np.where((red == green) & (green == blue), red, COLOURED | red << 16 | green << 8 | blue)


def spelled(code: int) -> str:
    return f"#{code - COLOURED:06x}" if code >= COLOURED else str(code)


def _place(file: str, root: Path, folder: re.Pattern[str]) -> tuple[str, ...] | None:
    """Where a file lies apart from its folder of pictures or masks, if it is in one."""
    *folders, name = Path(unicodedata.normalize("NFC", os.path.relpath(file, root))).parts
    if not (has_picture_suffix(name) and any(map(folder.fullmatch, folders))):
        return None
    return *(part for part in folders if not (_PICTURES.fullmatch(part) or _MASKS.fullmatch(part))), Path(name).stem


def _mask_files(root: Path) -> list[str]:
    files = list(files_under(root))
    masks = [file for file in files if _place(file, root, _MASKS)]
    return masks if any(_place(file, root, _PICTURES) and not _place(file, root, _MASKS) for file in files) else []


def _paired(root: Path, files: list[str], options: Options) -> Iterator[_Pair]:
    pictures, names, found = defaultdict(list), _names_in(root), dict[str, str]()
    for file in files_under(root):
        if (place := _place(file, root, _PICTURES)) and not _place(file, root, _MASKS):
            pictures[place].append(file)
    for file in files:
        *folders, stem = _place(file, root, _MASKS) or ()
        fitting = pictures.get((*folders, stem)) or pictures.get((*folders, _ENDING.sub("", stem)), [])
        if len(fitting) != 1:
            state = f"may belong to {fitting[0]} or {fitting[1]}" if fitting else "has no picture of that name"
            raise GraphrtError(f"The mask {file} {state}. Give each mask the name of one picture.")
        if found.setdefault(fitting[0], file) != file:
            raise GraphrtError(f"{fitting[0]} has two masks, {found[fitting[0]]} and {file}. Remove one.")
    if bare := sorted({file for each in pictures.values() for file in each} - found.keys()):
        options.report(f"{len(bare):,} pictures have no mask, and are left out, such as {bare[0]}.")
    for picture, held_out in with_splits({picture: split_of(picture, root) for picture in found}):
        yield _Pair(picture, found[picture], found[picture], names, held_out)


def _in_coco(file: str, held_out: bool) -> Iterator[_Pair]:
    classes, pictures = read_coco(Path(file))
    names = Names(tuple(dict.fromkeys(("background", *(unicodedata.normalize("NFC", name) for name in classes)))))
    return (_Pair(picture.path, picture, file, names, held_out) for picture in pictures)


def _names_in(root: Path) -> Names:
    """A name on each line, in the order of the masks' values; or each with its red, green and blue."""
    if not (path := next((root / name for name in _LISTS if (root / name).is_file()), None)):
        return Names()
    lines = [unicodedata.normalize("NFC", line.strip()) for line in lines_of(path)]
    lines = [line for line in lines if line and not line.startswith("#") and line != "__ignore__"]
    matches = list(map(_WITH_COLOUR.fullmatch, lines))
    if (coloured := [match for match in matches if match]) and all(matches[1:]):  # The first may be a header.
        codes = (int(code_of(*map(int, match.groups()[1:]))) for match in coloured)
        found = Names(tuple(match[1].strip('"') for match in coloured), tuple(codes))
    else:
        found = Names(tuple(lines))
    if any(len(set(each)) < len(each) for each in found) or len(found.names) > MOST_CLASSES:
        raise GraphrtError(f"{path} must list at most {MOST_CLASSES:,} classes, and no name or colour twice.")
    return found


def _example(pair: _Pair) -> Example:
    picture = decoded(pair.picture, "RGB")
    codes, places = _codes(pair.origin, pair.where, pair.names, picture.size)
    if codes.shape[::-1] != picture.size:
        raise GraphrtError(
            f"The mask {pair.where} is {codes.shape[1]} wide and {codes.shape[0]} high, but {pair.picture} is "
            f"{picture.width} wide and {picture.height} high. Was one of them resized, or turned?"
        )
    present, corner = np.unique(codes[codes >= 0]).tolist(), codes[1:, 1:]
    if len(present) > MOST_CLASSES:
        raise GraphrtError(f"The mask {pair.where} has {len(present):,} colours. Give each class one, unsmoothed.")
    solid = corner[(corner == codes[:-1, 1:]) & (corner == codes[1:, :-1]) & (corner == codes[:-1, :-1])]
    numbers = {code: places.get(code, code if code < COLOURED else None) for code in present}
    digest = xxhash.xxh3_64_intdigest(codes.tobytes())
    mask = Mask(
        pair.origin, pair.where, numbers, frozenset(np.unique(solid).tolist()), pair.names, picture.size, digest
    )
    key = xxhash.xxh3_64_intdigest(picture.tobytes(), picture.width)
    return Example(pair.picture, mask, pair.picture, key, pair.held_out)


def _codes(
    origin: str | CocoPicture, where: str, names: Names, size: tuple[int, int]
) -> tuple[np.ndarray, dict[int, int]]:
    """The pixels' codes, and where each lies in the palette."""
    if not isinstance(origin, str):
        return painted(origin, where, names.names, size), {}
    picture = as_stored(origin)
    if picture.format in ("JPEG", "MPO") or picture.mode == "F":
        raise GraphrtError(f"The mask {origin} is a JPEG or holds floats, so its values are not exact. Save it as PNG.")
    if picture.mode in ("1", "L") or picture.mode.startswith("I"):
        levels = np.asarray(picture.convert("L") if picture.mode == "1" else picture).astype(np.int32)
        if levels.min() < 0 or levels.max() >= COLOURED:
            raise GraphrtError(f"The mask {origin} has values from {levels.min()} to {levels.max()}. Number from 0.")
        return levels, {}
    channels = np.moveaxis(np.asarray(picture.convert("RGBA")).astype(np.int32), -1, 0)
    codes = np.where(channels[3] == 0, 0, code_of(*channels[:3])).astype(np.int32)
    if picture.mode != "P":
        if not codes.any() and channels[3].min() < channels[3].max():
            raise GraphrtError(f"The mask {origin} is black, and drawn by its transparency alone. Save it in grey.")
        return codes, {}
    places, firsts = np.unique(indices := np.asarray(picture), return_index=True)
    by_code = dict(zip(codes.ravel()[firsts].tolist(), places.tolist(), strict=True))
    return (codes, by_code) if len(by_code) == len(places) else (indices.astype(np.int32), {})
