"""Write a copy of a Paddle model that holds other weights. Only the tensors' data changes, so all else stays exact."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.convert.fitting import fitted
from graphrt.convert.paddle.importer import Source, open_source
from graphrt.convert.paddle.locate import combined_weights
from graphrt.convert.paddle.weights import Record
from graphrt.errors import GraphrtError
from graphrt.formats.durable import drafting, target_of
from graphrt.formats.reading import PathLike, as_path, reading

_CHUNK = 1 << 24


def export_weights(params: Mapping[str, Any], source: PathLike, destination: PathLike) -> None:
    """`destination` is the program's new file, or else what `source` is: a folder or a prefix.

    Tensors that `params` leaves out keep their values. Nothing is replaced until every file has been written.
    """
    model = open_source(source)
    slots = {record.name: (record.shape, record.dtype) for listed in model.records.values() for record in listed}
    arrays = {name: fitted(name, value, slots) for name, value in params.items()}
    copies = _destinations(model, as_path(source), as_path(destination))
    for old, new in copies.items():
        if new.exists() and any(new.samefile(file) for file in (model.path, *model.records)):
            raise GraphrtError(f"Writing {new} would overwrite the source, {old}. Choose another destination.")
    folder = copies[model.path].parent
    other = combined_weights(copies[model.path]) if model.records and folder.is_dir() else None
    if other and other not in copies.values():
        raise GraphrtError(f"{other} would be read instead of the new weights. Remove it, or choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GraphrtError(f"Cannot create the folder {folder}: {error.strerror}.") from error
    with ExitStack() as stack:
        drafts = {}
        for old, new in copies.items():
            drafts[new] = stack.enter_context(drafting(new))
            drafts[new].file.writelines(_pieces(old, model.records.get(old, []), arrays))
            drafts[new].sync()
            drafts[new].file.close()  # A model may have more files than a process can hold open.
        for new, draft in drafts.items():
            draft.publish(target_of(new))


def _destinations(model: Source, given: Path, destination: Path) -> dict[Path, Path]:
    """Where each file goes. The program comes last, so that a model appears only once it is whole."""
    program = model.path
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
    notes = [Path(f"{file}.info") for file in model.records if file.suffix.lower() == ".pdiparams"]
    notes += [program.with_suffix(".yml"), program.with_name("infer_cfg.yml"), program.with_name("deploy.yaml")]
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
                while chunk := file.read(min(record.offset - file.tell(), _CHUNK)):
                    yield chunk
                yield np.ascontiguousarray(arrays[record.name]).reshape(-1).view(np.uint8).data
                file.seek(record.offset + record.size)
        while chunk := file.read(_CHUNK):
            yield chunk
