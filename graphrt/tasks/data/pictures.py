"""Finding pictures: in a folder for each class, or by a file of paths."""

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from graphrt.errors import GraphrtError
from graphrt.tasks.ahead import ahead
from graphrt.tasks.data.decoding import checked, is_picture
from graphrt.tasks.data.tables import Row
from graphrt.tasks.examples import Example

_TRAINING = re.compile(r"(.*[\W_])?train(ing)?(set|data|\d*|[\W_].*)")
_HELD_OUT = re.compile(r"(.*[\W_])?(val|valid|validation|dev|eval|test|testing|holdout)(set|data|\d*|[\W_].*)")
_PICTURES = re.compile(r"(.*[\W_])?(jpeg)?(images?|imgs?|pictures?|photos?|frames?|inputs?)(\d*|[\W_].*)")
_TARGETS = re.compile(r"(.*[\W_])?(masks?|labels?|ann|annotations?|gt|ground.?truths?|seg|segmentation.*|trimaps?)")
_MOST_COMPLAINTS = 10


def in_folders(root: Path) -> Iterator[Row]:
    """Each picture's path, with the name of the folder under `root` that it is in, however deep."""
    entries = sorted(filter(_is_shown, os.listdir(root)))
    classes = [name for name in entries if (root / name).is_dir()]
    if not classes:
        raise GraphrtError(f"{root} has no folders. Put each class's pictures in one, or give a file of labels.")
    _refuse_other_layouts(root, classes)
    skipped = [str(root / name) for name in entries if name not in classes]
    count = len(skipped)
    for name in classes:
        empty = True
        for path in files_under(root / name):
            if is_picture(path):
                empty = False
                yield Row(path, [path, name])
            else:
                skipped, count = skipped or [path], count + 1
        if empty:
            warnings.warn(f"{root / name} has no pictures, so it is not a class.", stacklevel=2)
    if skipped:
        warnings.warn(f"Skipped {count:,} stray file{'s' * (count > 1)}, such as {skipped[0]}.", stacklevel=2)


def files_under(top: Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """A folder's own files in order, and then those of its folders. Links are followed, but not in a circle."""
    real = os.path.realpath(top)
    if any(Path(folder).is_relative_to(real) for folder in above):
        return
    files, folders = list[str](), list[str]()
    with os.scandir(top) as entries:
        for entry in (entry for entry in entries if _is_shown(entry.name)):
            (folders if entry.is_dir() else files).append(entry.name)
    files.sort()
    yield from (os.path.join(top, name) for name in files)
    for name in sorted(folders):
        yield from files_under(top / name, (*above, real))


def located(path: str, table: Path) -> str:
    """A path counts from the table's folder, or else from the current one. It may have been written on Windows."""
    forms = [path, path.replace("\\", "/")]
    forms += [unicodedata.normalize(form, forms[1]) for form in ("NFC", "NFD")]
    forms += [os.fsdecode(form.encode(errors="replace")) for form in forms]  # Names in UTF-8, in a locale that is not.
    places = (os.path.join(folder, form) for folder in (table.parent, "") for form in forms)
    return next(filter(os.path.isfile, places), os.path.join(table.parent, forms[4]))


def listed_in(rows: Iterable[Row], table: Path) -> Iterator[Example]:
    """PaddleOCR lets a row list several pictures of one thing. They count as copies."""
    for where, (cell, label) in rows:
        paths = [cell]
        with suppress(ValueError, RecursionError):
            if cell.startswith('["'):
                paths = list(map(str, json.loads(cell)))
        key = checked(located(paths[0], table)) if paths[1:] else None
        yield from (Example(located(path, table), label, where, key) for path in paths)


def checked_pictures(examples: Iterable[Example]) -> Iterator[Example]:
    """Decode every picture once, so that a bad one shows now, and so that copies are known."""
    complaints = []
    for example, key in ahead(_looked_at, examples, per_thread=16):
        if not isinstance(key, GraphrtError):
            yield example._replace(key=key) if example.key is None else example
            continue
        complaints.append(str(key) if example.item == example.where else f"{example.where}: {key}")
        if len(complaints) == _MOST_COMPLAINTS:
            break
    if complaints:
        more = " There may be more." * (len(complaints) == _MOST_COMPLAINTS)
        raise GraphrtError("\n".join(complaints) + f" Replace or remove what cannot be read.{more}")


def _looked_at(example: Example) -> tuple[Example, int | GraphrtError]:
    try:
        return example, checked(example.item)
    except GraphrtError as error:
        return example, error


def _refuse_other_layouts(root: Path, folders: list[str]) -> None:
    def named(pattern: re.Pattern[str]) -> list[str]:
        return [name for name in folders if pattern.fullmatch(name.lower())]

    def inside(name: str) -> set[str]:
        return {entry.name for entry in (root / name).iterdir() if entry.is_dir() and _is_shown(entry.name)}

    pictures = [name for name in named(_PICTURES) if name not in named(_TARGETS)]
    if pictures and (targets := named(_TARGETS)):
        raise GraphrtError(
            f"{root} holds {pictures[0]}/ and {targets[0]}/, which look like pictures with their boxes or masks, and "
            "not like classes. This model does not take such data. If they are classes, rename them."
        )
    training, held_out = named(_TRAINING), named(_HELD_OUT)
    splits = list(dict.fromkeys(training + held_out))  # A class may be called "train", but then few others are splits.
    if len(splits) > 1 and (len(splits) + 1 >= len(folders) or inside(splits[0]) & inside(splits[-1])):
        raise GraphrtError(
            f"The folders in {root} look like splits, not classes. "
            f"Give --data {root / splits[0]} --validation {root / splits[-1]}."
        )


def _is_shown(name: str) -> bool:
    """Not what a system or an archive leaves behind."""
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
