"""Read a model of any format, and write it or its weights. Each format is imported when it is first needed."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.convert.sniff import find_model, find_program_file
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import PathLike, as_path, read_whole, target_of
from graphrt.garbage import collection_paused
from graphrt.ir import Program

if TYPE_CHECKING:
    from graphrt.convert.onnx.writer import OnnxModel


def read_model(source: Any) -> tuple[Program, dict[str, np.ndarray]]:
    """The program and read-only weights of a model file or folder, a Paddle prefix, or ONNX bytes or a ModelProto."""
    if not isinstance(source, str | os.PathLike):
        return _read(source)
    file = find_program_file(source)
    return read_whole(file, lambda: _read(file))


@collection_paused()
def _read(source: Any) -> tuple[Program, dict[str, np.ndarray]]:
    format_, source = _identify(source)
    if format_ == "graphrt":
        from graphrt.formats.bundle import load_model

        return load_model(source)
    if format_ == "onnx":
        from graphrt.convert.onnx import import_onnx

        return import_onnx(source)
    from graphrt.convert.paddle import import_paddle

    return import_paddle(source)


def is_onnx_name(path: PathLike) -> bool:
    """Whether a model that is saved to `path` is written as ONNX."""
    return ".onnx" in (as_path(path).suffix.lower(), target_of(path).suffix.lower())


def as_onnx(
    program: Program, params: Mapping[str, Any], opset: int | None = None, any_runtime: bool = False
) -> "OnnxModel":
    require("onnx", extra="convert")
    from graphrt.convert.onnx.writer import to_onnx

    return to_onnx(program, params, opset, any_runtime)


def write_model(
    program: Program, params: Mapping[str, Any], path: PathLike, opset: int | None = None, any_runtime: bool = False
) -> None:
    """Write ONNX if the name ends in .onnx, and else a .grt with its checkpoint."""
    if is_onnx_name(path):
        as_onnx(program, params, opset, any_runtime).save(path)
    elif opset is not None:
        raise GraphrtError(f"Only an ONNX file has an opset, and {path} would be a .grt. End its name in .onnx.")
    else:
        from graphrt.formats.bundle import save_model

        save_model(program, params, path)


def export_weights(params: Mapping[str, Any], source: Any, destination: PathLike) -> None:
    """Write a copy of the ONNX or Paddle model `source` that holds these weights."""
    if not isinstance(params, Mapping):
        raise GraphrtError(f"Expected {{name: array}}, such as `model.params`, but got a {type(params).__name__}.")
    given, (format_, source) = source, _identify(source)
    if format_ == "graphrt":
        raise GraphrtError(
            f"{source} is a graphrt model. Give the ONNX or Paddle model that it was converted from, "
            "or save the weights with graphrt.Model(model.program, params).save(path)."
        )
    if format_ == "onnx":
        from graphrt.convert import onnx

        onnx.export_weights(params, source, destination)
    else:
        from graphrt.convert import paddle

        paddle.export_weights(params, given, destination)  # A folder is copied to a folder, a prefix to a prefix.


def _identify(source: Any) -> tuple[str, Any]:
    if type(source).__name__ == "ModelProto":
        return "onnx", source
    if isinstance(source, bytes | bytearray | memoryview):
        return "onnx", bytes(source)
    return find_model(source)
