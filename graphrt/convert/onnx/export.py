"""Write weights back into a copy of an ONNX model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import Message

from graphrt.convert.fitting import fitted
from graphrt.convert.onnx.graph import lower_model
from graphrt.convert.onnx.source import MAX_FILE_BYTES, Source, opened
from graphrt.convert.onnx.tensors import Extent, extent_of, is_external, raw_bytes, read_extent
from graphrt.convert.onnx.weights import Stored
from graphrt.errors import GraphrtError
from graphrt.formats.neighbours import ONNX
from graphrt.formats.reading import PathLike, identity, target_of
from graphrt.formats.together import is_same_file, refuse_changed, replacing_model
from graphrt.ir import DTYPES

_PAGE = 4096  # Runtimes can map external data that starts on a page.
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def export_weights(
    params: Mapping[str, Any], source: Source, destination: PathLike, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a copy of `source` that holds `params`, which may be a subset. External data goes to DESTINATION.data."""
    target = target_of(destination)
    before = identity(source) if isinstance(source, str | os.PathLike) else None
    with opened(source, whole=True) as (model, source_file):
        if model is source:
            model = onnx.ModelProto()
            model.CopyFrom(source)
        stored = lower_model(model, source_file)[1]
        slots = {name: (tensor.shape, DTYPES[tensor.dtype]) for name, tensor in stored.items()}
        arrays = {name: fitted(name, value, slots) for name, value in params.items()}
        external = [(tensor, extent_of(tensor, source_file)) for tensor in _tensors(model) if is_external(tensor)]
        for name, array in arrays.items():
            _put(stored[name], array)
        if metadata is not None:
            onnx.helper.set_model_props(model, dict(metadata))
    data = target.with_name(f"{target.name}.data")
    sources = {extent.path for _, extent in external} | (set() if source_file is None else {source_file})
    for path in (target, data) if external else (target,):
        if any(is_same_file(path, file) for file in sources):
            raise GraphrtError(f"{path} is part of the source model, which is never changed. Choose another name.")
    with replacing_model(destination, ONNX) as draft:
        if external:
            with draft.beside(data.name) as file:
                _write_external(external, {id(stored[name].proto): x for name, x in arrays.items()}, file, data.name)
        draft.file.write(_serialised(model))
        if source_file is not None:
            refuse_changed(source_file, before)


def _put(tensor: Stored, array: np.ndarray) -> None:
    """Store the numbers in the field that held the old ones. External data is left to `_write_external`."""
    proto, attribute = tensor.proto, tensor.attribute
    if isinstance(proto, onnx.SparseTensorProto):
        if array.tobytes() != tensor.array.tobytes():
            raise GraphrtError(f"Parameter {tensor.name!r} is stored sparse, so it cannot be changed.")
    elif attribute is not None and attribute.type != attribute.TENSOR:
        (attribute.floats if attribute.type == attribute.FLOATS else attribute.ints)[:] = array.tolist()
    elif is_external(proto):
        return
    elif proto.HasField("raw_data"):
        proto.raw_data = raw_bytes(array).tobytes()
    else:
        typed = onnx.helper.make_tensor("", proto.data_type, array.shape, array)
        for field in _TYPED_FIELDS:
            getattr(proto, field)[:] = getattr(typed, field)


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor inside a message, used or not."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in [value] if isinstance(value, Message) else value:
                    yield from _tensors(item)


def _write_external(
    tensors: Sequence[tuple[onnx.TensorProto, Extent]], arrays: Mapping[int, np.ndarray], file: BinaryIO, location: str
) -> None:
    """Copy the tensors into one file, one at a time, and point them at it. `arrays` replaces some, by identity."""
    for tensor, extent in tensors:
        file.write(bytes(-file.tell() % (_PAGE if extent.length >= _PAGE else 64)))
        del tensor.external_data[:]
        for key, value in (("location", location), ("offset", file.tell()), ("length", extent.length)):
            tensor.external_data.add(key=key, value=str(value))
        file.write((raw_bytes(arrays[id(tensor)]) if id(tensor) in arrays else read_extent(extent)).data)


def _serialised(model: onnx.ModelProto) -> bytes:
    if model.ByteSize() >= MAX_FILE_BYTES:
        raise GraphrtError("The model is too large for one ONNX file. Save the source with external data first.")
    return model.SerializeToString()
