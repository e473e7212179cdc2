"""Write a copy of a Paddle model that holds other weights. All else stays exact, but the shapes of a resized head."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.convert.fitting import fitted
from graphrt.convert.paddle.importer import Source, open_source
from graphrt.convert.paddle.locate import combined_weights
from graphrt.convert.paddle.patching import patched_program, patched_settings, record_header
from graphrt.convert.paddle.resized import resizing_for
from graphrt.convert.paddle.weights import Record
from graphrt.convert.sniff import find_program_file, on_this_machine
from graphrt.errors import GraphrtError
from graphrt.formats.neighbours import LEGACY, PADDLE_SETTINGS, format_at
from graphrt.formats.reading import PathLike, as_path, identity, reading, target_of
from graphrt.formats.together import is_same_file, refuse_changed, replacing_model

_CHUNK = 1 << 24


def export_weights(
    params: Mapping[str, Any], source: PathLike, destination: PathLike, metadata: Mapping[str, str] | None = None
) -> None:
    """`destination` is the program's new file, or else what `source` is: a folder or a prefix.

    Tensors that `params` leaves out keep their values. A model at `destination` is replaced as one.
    The lists of classes in the YAML files beside the model are rewritten from `labels` or `character` in `metadata`.
    """
    before = identity(find_program_file(source := on_this_machine(source)))
    model = open_source(source)
    slots = {record.name: (record.shape, record.dtype) for listed in model.records.values() for record in listed}
    resizing = resizing_for(params, model.path, model.graph, {name: shape for name, (shape, _) in slots.items()})
    slots |= {name: (shape, slots[name][1]) for name, shape in resizing.shapes.items()}
    arrays = {name: fitted(name, value, slots) for name, value in params.items()}
    target = _destination(model.path, as_path(source), as_path(destination))
    seen, copies = _copies(model, target), _copies(model, target_of(target))  # They differ where `target` is a link.
    for old, new in (*seen.items(), *copies.items()):
        if any(is_same_file(new, file) for file in (model.path, *model.records)):
            raise GraphrtError(f"Writing {new} would overwrite the source, {old}. Choose another destination.")
    folder = target.parent
    for files in (seen, copies):
        _refuse_other_weights(model, files)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GraphrtError(f"Cannot create the folder {folder}: {error.strerror}.") from error
    with replacing_model(target, format_at(model.path) or LEGACY) as draft:
        for old, new in copies.items():
            if old != model.path:
                pieces: Iterable[bytes | memoryview] = _pieces(old, model.records.get(old, []), arrays)
                if old.suffix in (".yml", ".yaml") and (resizing.heads or metadata):
                    pieces = [_settings(b"".join(pieces), new, metadata or {}, resized=bool(resizing.heads))]
                with draft.beside(new.name, seen[old].name) as file:
                    file.writelines(pieces)
        program = b"".join(_pieces(model.path, [], arrays))
        draft.file.write(patched_program(program, model.graph.format, resizing) if resizing.heads else program)
        refuse_changed(model.path, before)


def _settings(data: bytes, path: Path, metadata: Mapping[str, str], *, resized: bool) -> bytes:
    text, unknown = patched_settings(data.decode(errors="surrogateescape"), metadata, clear=resized)
    if resized and unknown:
        warnings.warn(f"The head has other classes now, so {unknown[0]} in {path} is empty. Fill it in.", stacklevel=4)
    return text.encode(errors="surrogateescape")


def _refuse_other_weights(model: Source, copies: Mapping[Path, Path]) -> None:
    program = copies[model.path]
    other = combined_weights(program) if model.records and program.parent.is_dir() else None
    if other and other not in copies.values():
        raise GraphrtError(f"{other} would be read instead of the new weights. Remove it, or choose another folder.")


def _destination(program: Path, given: Path, destination: Path) -> Path:
    """The new file of the program."""
    suffix = destination.suffix.lower()
    if destination.is_dir() or given.is_dir() or not program.suffix:
        is_file = destination.name == program.name or (suffix and suffix == program.suffix.lower())
        target = destination if is_file and not destination.is_dir() else destination / program.name
    else:
        target = destination if suffix == program.suffix.lower() else Path(f"{destination}{program.suffix}")
    if (
        target != destination
        and not destination.is_dir()
        and suffix in (".pdmodel", ".json", ".pdiparams", ".onnx", ".grt")
    ):
        raise GraphrtError(
            f"Cannot write {destination}: the copy keeps the format of {program}. "
            f"Name it like {destination.with_name(program.name)}, or give a folder."
        )
    return target


def _copies(model: Source, target: Path) -> dict[Path, Path]:
    """Where each file goes, if the program goes to `target`."""
    program = model.path
    notes = [Path(f"{file}.info") for file in model.records if file.suffix.lower() == ".pdiparams"]
    notes += [program.with_suffix(".yml"), *map(program.with_name, PADDLE_SETTINGS)]
    copies = {}
    for file in (*model.records, *filter(Path.is_file, notes), program):
        shares_stem = program.suffix and file.name.startswith(f"{program.stem}.")
        copies[file] = target.with_name(target.stem + file.name[len(program.stem) :] if shares_stem else file.name)
    return copies | {program: target}


def _pieces(path: Path, records: list[Record], arrays: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """The file's content, with the new data in place of the old."""
    with reading(path) as file:
        for record in records:
            if record.name in arrays:
                shape = arrays[record.name].shape
                end = record.offset if shape == record.shape else record.start
                while chunk := file.read(min(end - file.tell(), _CHUNK)):
                    yield chunk
                if shape != record.shape:
                    yield record_header(record, shape)
                yield np.ascontiguousarray(arrays[record.name]).reshape(-1).view(np.uint8).data
                file.seek(record.offset + record.size)
        while chunk := file.read(_CHUNK):
            yield chunk
