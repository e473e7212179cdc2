"""Data sets whose labels lie in files of their own: which split a file is in, and where its picture is."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from graphrt.errors import GraphrtError
from graphrt.tasks.data.decoding import has_picture_suffix
from graphrt.tasks.data.pictures import files_under

_SPLITS = {"train": "train|training|trainval", "val": "val|valid|validation|dev|eval", "test": "test|testing"}
_FOLDERS_OF_LABELS = re.compile("annotations?|labels?|xmls?", re.IGNORECASE)


def split_of(path: Path | str, root: Path) -> str | None:
    """By the folders below `root`: "train", "val" or "test". A year may follow, as in val2017."""
    return split_named(Path(os.path.relpath(path, root)).parts[:-1])


def split_named(words: Iterable[str]) -> str | None:
    found = (split for word in words for split, names in _SPLITS.items() if re.fullmatch(rf"({names})\d*", word, re.I))
    return next(found, None)


def with_splits(splits: dict[str, str | None]) -> Iterator[tuple[str, bool]]:
    """The files to read, and whether each is held out. A test set is read only if there is no other to hold out."""
    kinds = set(splits.values())
    held = "val" if "val" in kinds else "test"
    for path, split in splits.items():
        if split != "test" or held == "test":
            yield path, split == held and bool(kinds - {"val", "test"})


def with_own_splits(root: Path, files: Iterable[str]) -> list[tuple[str, bool]]:
    """`with_splits` for files of labels. One's own name may tell its split, as that of instances_val2017.json does."""
    splits = {file: split_of(file, root) or split_named(re.split("[_.-]", Path(file).stem)) for file in files}
    return list(with_splits(splits))


class PictureFinder:
    """Finds the pictures that a file of labels names: beside it, or else anywhere in its data set."""

    def __init__(self) -> None:
        self._by_stem: dict[Path, dict[str, list[str]]] = {}

    def find(self, written: str, labels: Path, where: str, *, any_suffix: bool = False) -> str:
        name, folder = written.replace("\\", "/"), labels.parent
        inner = next(
            (each for each in (folder, folder.parent) if _FOLDERS_OF_LABELS.fullmatch(each.absolute().name)), None
        )
        top = Path(os.path.normpath(inner / os.pardir)) if inner else folder
        for path in (folder / written, folder / name, top / name):
            if os.path.isfile(path):
                return str(path)
        parts = PurePosixPath(_plain(name)).parts or ("",)
        found = self._pictures(top).get(PurePosixPath(parts[-1]).stem, [])
        found = [path for path in found if _plain(Path(path).name) == parts[-1]] or found * any_suffix
        if len(found) > 1:  # The same name may be in several splits, or folders.
            split = split_named([*Path(os.path.relpath(folder, top)).parts, *re.split("[_.-]", labels.stem)])
            ranks = [
                (_plain(Path(path).as_posix()).endswith("/".join(parts[-2:])), split_of(path, top) == split)
                for path in found
            ]
            found = [path for path, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
        if not found and os.path.isfile(name):
            return name
        if len(found) != 1:
            state = f"may be {found[0]} or {found[1]}" if found else f"is not in {top} or any folder in it"
            raise GraphrtError(f"{where}: the picture {written!r} {state}. Give its path from {folder}.")
        return found[0]

    def _pictures(self, top: Path) -> dict[str, list[str]]:
        if top not in self._by_stem:
            self._by_stem[top] = defaultdict(list)
            for path in filter(has_picture_suffix, files_under(top)):
                self._by_stem[top][_plain(Path(path).stem)].append(path)
        return self._by_stem[top]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name)
