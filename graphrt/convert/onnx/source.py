"""Open an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from graphrt.convert.onnx.messages import is_message
from graphrt.convert.onnx.wire import Malformed, parse
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import reading

if TYPE_CHECKING:
    import onnx

MAX_FILE_BYTES = 2**31  # Protobuf's own limit. Larger models keep their weights in external data.

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@contextmanager
def opened(source: Source, *, whole: bool = False) -> Iterator[tuple[onnx.ModelProto, Path | None]]:
    """The model and its file. Errors raised inside come to name the file.

    Large tensors stay on disk, and can be read only inside. With `whole`, it is a message of the `onnx` package.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        with ExitStack() as stack:
            model: Any = source if is_message(source, "ModelProto") else _parse(source, whole, stack)
            if not model.graph.output:
                raise GraphrtError("It has no graph with outputs. The file is incomplete, or is not an ONNX model.")
            yield model, path
    except GraphrtError as error:
        raise GraphrtError(f"{'The ONNX model' if path is None else path}: {error}") from error


def _parse(source: Any, whole: bool, stack: ExitStack) -> onnx.ModelProto:
    try:
        size = len(source) if isinstance(source, bytes) else os.stat(source).st_size
        if size >= MAX_FILE_BYTES:
            raise GraphrtError(f"It has {size:,} bytes, and an ONNX file has under 2 GiB. Is this the weights file?")
        data = source if isinstance(source, bytes) else stack.enter_context(reading(source))
        return _with_onnx(data if isinstance(data, bytes) else data.read()) if whole else parse(data, size)
    except OSError as error:
        raise GraphrtError(f"It cannot be read: {error.strerror}.") from error
    except Malformed as error:
        raise GraphrtError(
            "It is cut short, damaged, nested too deeply, or not an ONNX model. Download or export it again."
        ) from error


def _with_onnx(data: bytes) -> onnx.ModelProto:
    message = require("onnx", extra="convert").ModelProto
    try:
        return message.FromString(data)
    except require("google.protobuf.message", extra="convert").DecodeError as error:
        raise Malformed from error
