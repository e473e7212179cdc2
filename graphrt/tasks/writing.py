"""Where the result of `finetune` goes, and writing it. A mistake must show before training, not hours later."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from graphrt.convert.load import as_onnx
from graphrt.convert.sniff import Source as File
from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError
from graphrt.formats.durable import refuse_replacing
from graphrt.model import Model, load
from graphrt.tasks.ecosystems.paddle import store_beside
from graphrt.tasks.options import Schedule
from graphrt.tasks.plots import check_plot, refuse_overwriting, require_folder
from graphrt.tasks.source import Source

_ANY_MODEL = (".onnx", ".grt")
_PADDLE = (".pdmodel", ".json", ".pdiparams")


def default_output(model: str) -> Path:
    source = find_model(model).path
    return Path(
        f"{source.parent.resolve().name if os.path.isdir(model) or not source.suffix else source.stem}-finetuned.grt"
    )


def check_destinations(model: Any, schedule: Schedule, files_read: Sequence[Path]) -> None:
    if schedule.plot:
        check_plot(schedule.plot, files_read)
    if (path := schedule.output) is None:
        return
    named = model if isinstance(model, str | os.PathLike) else getattr(model, "_file", None)
    file, suffix = _file_of(named) if isinstance(model, Model) else named and find_model(named), path.suffix.lower()
    is_paddle = bool(file and file.format == "paddle")
    is_folder = is_paddle and path.is_dir()
    if file and _is_the_source(path, file.path, is_folder):
        raise GraphrtError(f"Cannot write {path}: it is the model itself, which is never changed. Choose another name.")
    if schedule.checkpoint and os.path.realpath(schedule.checkpoint) == os.path.realpath(path):
        raise GraphrtError(f"Cannot write {path}: it is the checkpoint too. Choose another name.")
    refuse_overwriting(path, files_read)
    own = file.path.suffix.lower() if file and is_paddle else ".onnx"
    if suffix not in (*_ANY_MODEL, own) and (not is_paddle or suffix in _PADDLE):
        endings = " or ".join(dict.fromkeys(filter(None, (own, ".grt", ".onnx") if is_paddle else _ANY_MODEL)))
        raise GraphrtError(
            f"Cannot write {path}: the result keeps the format of {file.path if file else 'its source'}, or becomes "
            f"ONNX or graphrt's own. End the name in {endings}{', or give a folder' * is_paddle}."
        )
    if path.is_dir() and suffix in _ANY_MODEL:
        raise GraphrtError(f"Cannot write {path}: it is a folder. Choose another name.")
    if file and is_paddle and path.is_file() and suffix not in (*_ANY_MODEL, *_PADDLE) and path.name != file.path.name:
        raise GraphrtError(f"Cannot write {path}: it is a file, and a Paddle model is several. Choose another name.")
    if suffix in _ANY_MODEL:
        refuse_replacing(path, suffix)
    require_folder(path, path if is_folder else path.parent)


def require_any_model(path: Path | None, reason: str) -> None:
    if path and path.suffix.lower() not in _ANY_MODEL:
        raise GraphrtError(f"Cannot write {path}: {reason}. End the name in .onnx or .grt.")


def require_writable(source: Source, result: Model, path: Path | None) -> None:
    """Refuse a result that the format of `path` cannot hold."""
    kinds = [
        [op.kind for op in model.program.ops if op.kind.endswith(("softmax", "sigmoid"))]
        for model in (source.model, result)
    ]
    if result.params.keys() != source.model.params.keys() or kinds[0] != kinds[1]:
        require_any_model(path, "a Paddle model can get another number of classes, but no other layers")
    if path and path.suffix.lower() == ".onnx" and not _is_copy(source, result):
        as_onnx(result.program, result.params)


@contextmanager
def read_back(source: Source, result: Model, path: Path | None) -> Iterator[Model]:
    """The result as it loads from a file like `path`, which is not touched."""
    if path is None:
        yield result
        return
    with tempfile.TemporaryDirectory(
        prefix=".graphrt-", dir=path if path.is_dir() else path.parent, ignore_cleanup_errors=True
    ) as folder:
        write(source, result, copy := Path(folder, path.absolute().name or "model"))
        yield load(copy, result.device, **result._settings)


def write(source: Source, result: Model, path: Path) -> list[Path]:
    """An ONNX graph that has not changed stays as it is. Paddle's files have no metadata, so that goes beside them."""
    suffix = path.suffix.lower()
    if suffix == ".onnx" and _is_copy(source, result):
        from graphrt.convert.onnx import export_weights

        export_weights(result.params, source.path, path, result.metadata)
    elif suffix in _ANY_MODEL:
        result.save(path)
    else:
        from graphrt.convert import paddle

        paddle.export_weights(result.params, source.given or source.path or "", path, result.metadata)
        return [path, *store_beside(find_model(path).path, result.metadata)]
    return [path]


def _file_of(path: Any) -> File | None:
    """That of a loaded model, which may be gone."""
    with suppress(GraphrtError):
        return find_model(path) if path else None
    return None


def _is_the_source(path: Path, source: Path, is_folder: bool) -> bool:
    with suppress(GraphrtError):
        return (is_folder and path.samefile(source.parent)) or find_model(path).path.samefile(source)
    return False


def _is_copy(source: Source, result: Model) -> bool:
    """A Model's file may have changed since it was loaded, so only a path's is copied."""
    return bool(source.given) and find_model(source.given).format == "onnx" and result.program == source.model.program
