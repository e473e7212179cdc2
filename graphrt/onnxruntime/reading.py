"""Read a session's model, with the tensors that its options hold."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.convert.load import read_model
from graphrt.convert.sniff import find_model
from graphrt.errors import GraphrtError
from graphrt.ir import Program, dtype_name
from graphrt.onnxruntime import exceptions
from graphrt.onnxruntime.description import with_sizes
from graphrt.onnxruntime.options import SessionOptions

_FOLDER = "session.model_external_initializers_file_folder_path"


def read(source: str | bytes, options: SessionOptions) -> tuple[Program, dict[str, Any]]:
    given, completes = options._initializers, options._external or options._files or options._entries.get(_FOLDER)
    try:
        if completes and (isinstance(source, bytes) or find_model(source).format == "onnx"):
            program, params = read_model(_completed(source, options))
        else:
            (program, params), given = read_model(source), options._external | given
    except GraphrtError as error:
        raise exceptions.load_failure(source, error) from error
    if unknown := given.keys() - params.keys():
        raise exceptions.NotImplemented(
            f"The initializer {min(unknown)!r} cannot be replaced, since it is not one of the model's weights. "
            "`graphrt inspect` lists them."
        )
    return with_sizes(program, options._dims) if options._dims else program, params | given


def without_seeds(program: Program) -> tuple[Program, list[int | None]]:
    """The program whose random ops all follow the seed of the run, and the seeds that they had."""
    drawing = [op for op in program.ops if "seed" in op.attrs]
    seeded = {id(op) for op in drawing if op.attrs["seed"] is not None}
    ops = (replace(op, attrs={**op.attrs, "seed": None}) if id(op) in seeded else op for op in program.ops)
    return replace(program, ops=tuple(ops)) if seeded else program, [op.attrs["seed"] for op in drawing]


def _completed(source: str | bytes, options: SessionOptions) -> Any:
    """The ONNX model with all its external data inside it."""
    from graphrt.convert.onnx import tensors
    from graphrt.convert.onnx.source import opened
    from graphrt.convert.onnx.types import dtype_of

    folder, files = options._entries.get(_FOLDER), {Path(name): data for name, data in options._files.items()}
    with opened(source if isinstance(source, bytes) else find_model(source).path, whole=True) as (model, file):
        if unknown := options._external.keys() - {tensor.name for tensor in model.graph.initializer}:
            raise GraphrtError(f"It has no initializer {min(unknown)!r} for `add_external_initializers` to fill.")
        for tensor in _tensors(model.graph):
            place = {entry.key: entry.value for entry in tensor.external_data}
            if (array := options._external.get(tensor.name)) is not None:
                wanted = dtype_of(tensor.data_type), tensors.shape_of(tensor)
                if (found := (dtype_name(array.dtype), array.shape)) != wanted:
                    raise GraphrtError(f"The initializer {tensor.name!r} is {wanted}, but its value is {found}.")
                raw = tensors.raw_bytes(array)
            elif not tensors.is_external(tensor):
                continue
            elif (data := files.get(Path(place.get("location", "")))) is not None:
                raw = np.frombuffer(data, np.uint8)[int(place.get("offset") or 0) :][: tensors.stored_size(tensor)]
            else:
                raw = tensors.read_extent(tensors.extent_of(tensor, Path(folder, "model") if folder else file))
            tensor.raw_data = raw.tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)
