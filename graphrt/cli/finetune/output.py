"""Where the result goes, and writing it. A mistake must show before training, and not after hours of it."""

import json
import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from graphrt.cli import options
from graphrt.cli.terminal import show
from graphrt.convert.load import as_onnx, export_weights
from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError
from graphrt.formats.durable import refuse_replacing, write_bytes
from graphrt.model import Model
from graphrt.training.data.companions import list_beside

_ANY_MODEL = (".onnx", ".grt")
_PADDLE = (".pdmodel", ".json", ".pdiparams")


def destination(args: Namespace) -> Path:
    format_, source = find_model(args.model)
    name = source.parent.resolve().name if os.path.isdir(args.model) or not source.suffix else source.stem
    path = Path(args.output or f"{name}-finetuned.grt")
    suffix, is_folder = path.suffix.lower(), format_ == "paddle" and path.is_dir()
    overwrites = is_folder and path.samefile(source.parent)
    with suppress(GraphrtError):
        overwrites = overwrites or find_model(path).path.samefile(source)
    if overwrites:
        raise GraphrtError(f"Cannot write {path}: it is the model itself, which is never changed. Choose another name.")
    if args.checkpoint and os.path.realpath(args.checkpoint) == os.path.realpath(path):
        raise GraphrtError(f"Cannot write {path}: it is the checkpoint too. Choose another name.")
    options.refuse_overwrite(str(path), files_read(args))

    own = source.suffix.lower() if format_ == "paddle" else ".onnx"
    if suffix not in (*_ANY_MODEL, own) and (format_ != "paddle" or suffix in _PADDLE):
        endings = " or ".join(dict.fromkeys(filter(None, (own, ".grt", ".onnx") if own != ".onnx" else _ANY_MODEL)))
        raise GraphrtError(
            f"Cannot write {path}: the result keeps the format of {source}, or becomes ONNX or graphrt's own. "
            f"End the name in {endings}{', or give a folder' * (format_ == 'paddle')}."
        )
    if path.is_dir() and suffix in _ANY_MODEL:
        raise GraphrtError(f"Cannot write {path}: it is a folder. Choose another name.")
    if format_ == "paddle" and path.is_file() and suffix not in (*_ANY_MODEL, *_PADDLE) and path.name != source.name:
        raise GraphrtError(f"Cannot write {path}: it is a file, and a Paddle model is several. Choose another name.")
    if suffix in _ANY_MODEL:
        refuse_replacing(path, suffix)
    require_folder(path, path if is_folder else path.parent)
    return path


def files_read(args: Namespace) -> list[Path]:
    given = (args.data, args.validation, args.tokenizer, args.dictionary, args.old_dictionary)
    return [Path(item) for item in given if isinstance(item, str | Path)]


def require_folder(path: Path, folder: Path) -> None:
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise GraphrtError(f"Cannot write {path}: {folder} is not a folder that can be written to.")


def is_edited(source: Model, result: Model) -> bool:
    """Whether the result differs from the source in more than the values of its weights."""
    return result.program != source.program or result.metadata != source.metadata


def require_writable(source: Model, result: Model, args: Namespace, path: Path) -> None:
    """Refuse a result that the format of `path` cannot hold."""
    if path.suffix.lower() not in _ANY_MODEL and result.params.keys() != source.params.keys():
        raise GraphrtError(
            f"Cannot write {path}: a Paddle model can get another number of classes, but no new layers. "
            "End the name in .onnx or .grt."
        )
    if path.suffix.lower() == ".onnx" and not _is_copy(source, result, args):
        as_onnx(result.program, result.params)


def write(source: Model, result: Model, args: Namespace, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".onnx" and _is_copy(source, result, args):
        export_weights(result.params, args.model, path)
    elif suffix in _ANY_MODEL:
        result.save(path)
    else:
        _write_paddle(result, args, path)
    show(f"Wrote {path}")


def _is_copy(source: Model, result: Model, args: Namespace) -> bool:
    return find_model(args.model).format == "onnx" and not is_edited(source, result)


def _write_paddle(result: Model, args: Namespace, path: Path) -> None:
    """Paddle's files have no metadata, so the names of the classes also go into a list beside them."""
    from graphrt.convert import paddle

    paddle.export_weights(result.params, args.model, path, result.metadata)
    program = find_model(path).path
    for key, text in result.metadata.items():
        if key in ("labels", "character"):
            lines = "\n".join(json.loads(text)) if key == "labels" else text
            write_bytes(listed := list_beside(program, key), f"{lines}\n".encode())
            show(f"Wrote {listed}")
