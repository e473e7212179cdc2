"""Which model a path means, and in which format. A file's content decides before its name does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from graphrt.errors import GraphrtError
from graphrt.formats.neighbours import LEGACY, ONNX, PIR, foreign_format
from graphrt.formats.reading import PathLike, as_path, kind_of, read_head, wrong_kind

Format = Literal["graphrt", "onnx", "paddle"]

_SUFFIXES: dict[str, Format] = {".grt": "graphrt", ".onnx": "onnx", ".pdmodel": "paddle", ".json": "paddle"}
_WEIGHTS = (".pdiparams", ".pdiparams.info", "__params__", ".onnx_data", ".data", ".bin", ".weights")
_WANTED = "a model that graphrt reads (.grt, .onnx, .pdmodel, Paddle .json, or a folder with one of them)"


class Source(NamedTuple):
    format: Format
    path: Path  # The file that holds the program.


def find_model(path: PathLike) -> Source:
    """The model that a file, a folder, or a file's name without its extension stands for."""
    file = find_program_file(path)
    with _naming(path):
        return Source(_format_of(file), file)


def find_program_file(path: PathLike) -> Path:
    given = as_path(on_this_machine(path))
    with _naming(path):
        return _only_model_in(given) if given.is_dir() else given if os.path.lexists(given) else _completed(given)


def on_this_machine(path: PathLike) -> PathLike:
    """A model that is named hf://... is fetched."""
    if isinstance(path, str) and path.startswith("hf://"):
        from graphrt.convert.hub import fetched

        return fetched(path)
    return path


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraphrtError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _format_of(file: Path) -> Format:
    head = read_head(file)
    if file.suffix == ".onnx" and foreign_format(head) == ONNX:  # Ruling out every other kind takes milliseconds.
        return "onnx"
    if (kind := kind_of(head)) == "program":
        return "graphrt"
    foreign = foreign_format(head)
    if kind is not None:
        raise GraphrtError(f"{wrong_kind(file, head, _WANTED)}{_suggestion(file) if kind == 'checkpoint' else ''}")
    if file.name.lower().endswith(_WEIGHTS) and foreign not in (LEGACY, ONNX):
        raise GraphrtError(
            f"{file} looks like a model's weights file. Give the file of its program.{_suggestion(file)}"
        )
    if foreign in (LEGACY, PIR) or file.name == "__model__":
        return "paddle"
    if foreign == ONNX:
        return "onnx"
    if file.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[file.suffix.lower()]
    raise GraphrtError(f"{wrong_kind(file, head, _WANTED)}{_suggestion(file)}")


def _is_model(file: Path) -> bool:
    """Whether a folder's entry is meant as a model, even a broken one. Most .json files are not."""
    if file.name.startswith(".") or file.is_dir():
        return False
    if file.suffix.lower() == ".json":
        return file.with_suffix(".pdiparams").exists() or (file.is_file() and foreign_format(read_head(file)) == PIR)
    return file.suffix.lower() in _SUFFIXES or file.name in ("__model__", "model")


def _models_in(folder: Path) -> list[Path]:
    return sorted(filter(_is_model, folder.iterdir())) if folder.is_dir() else []


def _only_model_in(folder: Path) -> Path:
    models = _models_in(folder)
    if len(models) > 1:
        raise GraphrtError(f"The folder {folder} holds {len(models)} models: {_listed(models)}. Give one of the files.")
    if models:
        return models[0]
    entries = sorted(folder.iterdir())
    if deeper := [model for entry in entries if os.access(entry, os.R_OK) for model in _models_in(entry)]:
        raise GraphrtError(f"The folder {folder} holds no model of its own. Did you mean {deeper[0]}?")
    found = f"It holds {_listed(entries)}" if entries else "It is empty"
    raise GraphrtError(
        f"The folder {folder} holds no model: no .grt, .onnx, .pdmodel, Paddle .json or __model__ file. {found}."
    )


def _completed(prefix: Path) -> Path:
    """Paddle names a model by what its files' names share."""
    models = _models_in(prefix.parent)
    matches = [model for model in models if model.stem == prefix.name]
    if len(matches) > 1:
        raise GraphrtError(f"{prefix} could mean {len(matches)} models: {_listed(matches)}. Give one of the files.")
    if matches:
        return matches[0]
    import difflib

    close = difflib.get_close_matches(prefix.name, [model.name for model in models], n=1)
    advice = f"Did you mean {prefix.with_name(close[0])}?" if close else f"Give the path of {_WANTED}."
    raise GraphrtError(f"{prefix} does not exist. {advice}")


def _suggestion(file: Path) -> str:
    """The model beside `file` that it most likely belongs to."""
    names = [model.name for model in _models_in(file.parent) if model != file]
    import difflib

    close = difflib.get_close_matches(file.name.lower(), names, n=1, cutoff=0)
    return f" Did you mean {file.with_name(close[0])}?" if close else ""


def _listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:8]) + (f" and {len(files) - 8} more" if len(files) > 8 else "")
