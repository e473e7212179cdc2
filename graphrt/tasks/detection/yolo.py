"""YOLO's format: a text file for each picture, with a line for each object, and a data.yaml that names the classes."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.tasks.data.decoding import has_picture_suffix
from graphrt.tasks.data.folders import split_of, with_splits
from graphrt.tasks.data.pictures import files_under, located
from graphrt.tasks.data.tables import lines_of
from graphrt.tasks.detection.boxes import Labelled, Written

NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "labels.txt")
_MOST_CLASSES = 100_000


def read_settings(path: Path) -> Iterator[Labelled]:
    """A data.yaml. Its `download` is never run."""
    settings = _settings_in(path)
    names = _names(settings, path)
    key = "val" if settings.get("val") else "valid" if settings.get("valid") else "test"
    training, held_out = (list(_listed(settings, name, path)) for name in ("train", key))
    if not training and not held_out:
        raise GraphrtError(f"{path} lists no pictures. Give their folder as `train`, such as train: images/train")
    if set(map(os.path.realpath, held_out)) == set(map(os.path.realpath, training)):
        held_out = []  # Small data sets name the same folder twice. Some of it is then held out.
    for pictures, held in ((training, False), (held_out, bool(training))):
        for item in _labelled(pictures, names, "kpt_shape" in settings):
            yield item._replace(held_out=held)


def read_folder(root: Path, files: list[str]) -> Iterator[Labelled]:
    """Without a list of the classes' names, they go by their numbers."""
    lists = [path for name in NAME_LISTS for path in files if Path(path).name == name]
    lists += [str(path) for name in NAME_LISTS if (path := root.parent / name).is_file()]
    names = tuple(line.strip() for line in lines_of(Path(lists[0])) if line.strip()) if lists else ()
    if not lists and (above := _settings_above(root)):
        names = _names(_settings_in(above), above)
    held = dict(with_splits({path: split_of(path, root) for path in files if has_picture_suffix(path)}))
    for item in _labelled(list(held), names, False):
        yield item._replace(held_out=held[item.picture])


def _settings_above(root: Path) -> Path | None:
    """That of the data set which `root` is one split of."""
    paths = (folder / name for folder in root.absolute().parents[:2] for name in ("data.yaml", "dataset.yaml"))
    return next(filter(Path.is_file, paths), None)


def label_file(picture: str) -> Path:
    """The innermost folder `images` gives way to `labels`. Without such a file, it lies beside the picture."""
    beside = Path(picture).with_suffix(".txt")
    parts = list(beside.parts if "images" in map(str.lower, beside.parts) else beside.absolute().parts)
    for index in reversed(range(len(parts) - 1)):
        if parts[index].lower() == "images":
            apart = Path(*parts[:index], "Labels" if parts[index] == "Images" else "labels", *parts[index + 1 :])
            return beside if beside.is_file() and not apart.is_file() else apart
    return beside


def _settings_in(path: Path) -> dict[str, Any]:
    yaml = require("yaml", extra="pictures")
    try:
        settings = yaml.load("".join(lines_of(path)), yaml.BaseLoader)  # All is text, so that `no` can be a class.
    except (yaml.YAMLError, RecursionError) as error:
        raise GraphrtError(f"{path} is not YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(settings, dict):
        raise GraphrtError(f"{path} must hold the keys `train`, `val` and `names`.")
    return {key: value for key, value in settings.items() if value not in ("", "null", "~")}


def _names(settings: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = settings.get("names", []), str(settings.get("nc", ""))
    if isinstance(names, dict):
        if missing := [number for number in range(len(names)) if str(number) not in names]:
            raise GraphrtError(f"{path}: `names` has no class {missing[0]}. Number them from 0, without a gap.")
        names = [names[str(number)] for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise GraphrtError(f"{path}: `names` must be a list of the classes' names, such as [cat, dog].")
    if not names and count.isdecimal() and int(count) <= _MOST_CLASSES:
        names = [str(number) for number in range(int(count))]
    if count and count != str(len(names)):
        raise GraphrtError(f"{path}: `nc` is {count}, but `names` lists {len(names)} classes.")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise GraphrtError(f"{path}: `names` lists {twice[0]!r} twice. Give each class a name of its own.")
    return tuple(names)


def _listed(settings: dict[str, Any], key: str, path: Path) -> Iterator[str]:
    """The pictures of one split. Each entry is a folder, or a text file of paths."""
    entries, root = settings.get(key, []), str(settings.get("path", "")).replace("\\", "/")
    for entry in (str(each).replace("\\", "/") for each in (entries if isinstance(entries, list) else [entries])):
        # `path` is often that of another machine, and Roboflow's entries start with a ../ that means nothing.
        tries = [
            path.parent / root / entry,
            path.parent / entry,
            path.parent / entry.removeprefix("../"),
            Path(root, entry),
        ]
        if (place := next(filter(os.path.exists, tries), None)) is None:
            raise GraphrtError(f"{path}: `{key}` is {entry!r}, but {tries[0]} does not exist.")
        if place.is_dir():
            found = list(filter(has_picture_suffix, files_under(place)))
        else:
            found = [located(line.strip(), place) for line in lines_of(place) if line.strip()]
        if not found:
            raise GraphrtError(f"{path}: `{key}` is {entry!r}, but {place} has no pictures.")
        yield from found


def _labelled(pictures: list[str], names: tuple[str, ...], keypoints: bool) -> Iterator[Labelled]:
    """A picture without a file has no objects."""
    files = [label_file(picture) for picture in pictures]
    if files and not any(map(Path.is_file, files)):
        raise GraphrtError(f"No picture has labels: those of {pictures[0]}, for one, would be in {files[0]}.")
    _warn_of_strays(files)
    for picture, file in zip(pictures, files, strict=True):
        lines = enumerate(lines_of(file), 1) if file.is_file() else ()
        objects = [_object(line.split(), file, number, names, keypoints) for number, line in lines if line.strip()]
        yield Labelled(picture, str(file), list({item[:2]: item for item in objects}.values()), names, shares=True)


def _warn_of_strays(files: Iterable[Path]) -> None:
    """Their pictures may have been renamed, and would then count as empty."""
    wanted = set(files)
    folders = {file.parent for file in wanted if not file.is_file()}
    strays = [path for folder in sorted(folders) for path in sorted(folder.glob("*.txt")) if path not in wanted]
    if strays := [path for path in strays if path.name not in NAME_LISTS and "labels" in path.parts]:
        warnings.warn(f"{len(strays):,} label files, such as {strays[0]}, belong to no picture.", stacklevel=2)


def _object(words: list[str], file: Path, line: int, names: tuple[str, ...], keypoints: bool) -> Written:
    """A polygon counts as the box around it."""
    words, where = words[:5] if keypoints else words, f"{file}, line {line}"
    try:
        label, *numbers = map(float, words)
    except ValueError:
        numbers = []
    if len(numbers) < 4 or len(numbers) % 2:
        raise GraphrtError(
            f"{where} is {' '.join(words)[:80]!r}. Write a class's number, then the box's centre, width and height "
            "as shares of the picture, such as: 0 0.5 0.5 0.2 0.3"
        )
    if not (label.is_integer() and 0 <= label < (len(names) or _MOST_CLASSES)):
        known = f"the classes are 0 to {len(names) - 1}" if names else "classes are numbered from 0"
        raise GraphrtError(f"{where} has the class {words[0]}, but {known}.")
    xs, ys = numbers[::2], numbers[1::2]
    if len(numbers) == 4:
        box = xs[0] - xs[1] / 2, ys[0] - ys[1] / 2, xs[0] + xs[1] / 2, ys[0] + ys[1] / 2
    else:
        box = min(xs), min(ys), max(xs), max(ys)
    return Written(names[int(label)] if names else str(int(label)), box, f"line {line}")
