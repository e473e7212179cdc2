"""Pictures with labels: a folder for each class, or a file of paths. Only their paths are kept, and those on disk."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.training.ahead import ahead
from graphrt.training.data.decoding import checked, is_picture
from graphrt.training.data.preprocessing import Preprocessing
from graphrt.training.data.tables import Row
from graphrt.training.dataset import Dataset
from graphrt.training.spool import Spool

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_MOST_COMPLAINTS = 10


def in_folders(root: Path) -> Iterator[Row]:
    """Each picture's path, with the name of the folder under `root` that it is in, however deep."""
    entries = sorted(filter(_is_shown, os.listdir(root)))
    classes = [name for name in entries if (root / name).is_dir()]
    if len(splits := [name for name in classes if name.lower() in _SPLITS]) > 1 and len(splits) == len(classes):
        train = next((name for name in splits if name.lower().startswith("train")), splits[0])
        other = next(name for name in reversed(splits) if name != train)
        raise GraphrtError(
            f"The folders in {root} look like splits, not classes. "
            f"Give --data {root / train} --validation {root / other}."
        )
    if not classes:
        raise GraphrtError(f"{root} has no folders. Put each class's pictures in one, or give a file of labels.")
    skipped = [str(root / name) for name in entries if name not in classes]
    count = len(skipped)
    for name in classes:
        empty = True
        for path in _files_under(root / name):
            if is_picture(path):
                empty = False
                yield Row(str(root / name), [path, name])
            else:
                skipped, count = skipped or [path], count + 1
        if empty:
            warnings.warn(f"{root / name} has no pictures, so it is not a class.", stacklevel=2)
    if skipped:
        warnings.warn(f"Skipped {count:,} stray file{'s' * (count > 1)}, such as {skipped[0]}.", stacklevel=2)


def located(rows: Iterable[Row], table: Path) -> Iterator[Row]:
    """A path counts from the table's folder, or else from the current one. It may have been written on Windows."""
    for where, (path, label) in rows:
        forms = [path, path.replace("\\", "/")]
        forms += [unicodedata.normalize(form, forms[1]) for form in ("NFC", "NFD")]
        places = (os.path.join(folder, form) for folder in (table.parent, "") for form in forms)
        yield Row(where, [next(filter(os.path.isfile, places), os.path.join(table.parent, path)), label])


def read_pictures(rows: Iterable[Row], how: Preprocessing, add_label: Callable[[str, str], None]) -> Dataset:
    """Decode every picture once, so that a bad one shows now. The targets are left to whoever got the labels."""
    paths, hasher, complaints = Spool(), xxhash.xxh3_64(repr(how).encode()), []
    for (where, (path, label)), result in ahead(_looked_at, rows, per_thread=16):
        if isinstance(result, GraphrtError):
            complaints.append(str(result) if path.startswith(where) else f"{where}: {result}")
            if len(complaints) == _MOST_COMPLAINTS:
                break
        else:
            add_label(label, where)
            paths.append(path)
            hasher.update(result)
    if complaints:
        more = " There may be more." * (len(complaints) == _MOST_COMPLAINTS)
        raise GraphrtError("\n".join(complaints) + f" Replace or remove what cannot be read.{more}")

    def read(rows: np.ndarray, rng: np.random.Generator | None) -> dict[str, Any]:
        return how.inputs([paths[row] for row in rows], rng)

    return Dataset(read, np.empty(0), np.arange(len(paths)), hasher.hexdigest(), augmented=how.flip or how.crop)


def _looked_at(row: Row) -> tuple[Row, bytes | GraphrtError]:
    try:
        return row, checked(row.cells[0])
    except GraphrtError as error:
        return row, error


def _is_shown(name: str) -> bool:
    """Not what a system or an archive leaves behind."""
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def _files_under(top: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, files in os.walk(top, onerror=fail):
        folders[:] = sorted(filter(_is_shown, folders))
        yield from (os.path.join(folder, name) for name in sorted(filter(_is_shown, files)))
