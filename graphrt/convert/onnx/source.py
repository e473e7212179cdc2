"""Open an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf.message import DecodeError

from graphrt.convert.onnx.messages import CLASSES, is_message
from graphrt.convert.onnx.wire import parse_without_weights
from graphrt.errors import GraphrtError
from graphrt.extras import require

if TYPE_CHECKING:
    import onnx

MAX_FILE_BYTES = 2**31  # Protobuf's own limit. Larger models keep their weights in external data.

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@contextmanager
def opened(source: Source, *, whole: bool = False) -> Iterator[tuple[onnx.ModelProto, Path | None]]:
    """The model and its file. Large tensors stay on disk unless `whole`. Errors raised inside come to name the file."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        model: Any = source if is_message(source, "ModelProto") else _parse(source, whole)
        if not model.graph.output:
            raise GraphrtError("It has no graph with outputs. The file is incomplete, or is not an ONNX model.")
        yield model, path
    except GraphrtError as error:
        raise GraphrtError(f"{'The ONNX model' if path is None else path}: {error}") from error


def _parse(source: Any, whole: bool) -> onnx.ModelProto:
    message = require("onnx", extra="convert").ModelProto if whole else CLASSES["ModelProto"]
    try:
        if isinstance(source, bytes):
            return message.FromString(source)
        path = Path(source)
        if (size := path.stat().st_size) >= MAX_FILE_BYTES:
            raise GraphrtError(f"It has {size:,} bytes, and an ONNX file has under 2 GiB. Is this the weights file?")
        with path.open("rb") as file:
            return message.FromString(file.read()) if whole else parse_without_weights(file, size)
    except OSError as error:
        raise GraphrtError(f"It cannot be read: {error.strerror}.") from error
    except DecodeError as error:
        raise GraphrtError(
            "It is cut short, damaged, nested too deeply, or not an ONNX model. Download or export it again."
        ) from error
