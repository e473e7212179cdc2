"""Types, tensors and nodes as protobuf messages, and the types that ONNX infers for a node."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from graphrt.convert.onnx.tensors import raw_bytes
from graphrt.convert.onnx.types import code_of, declared_type
from graphrt.convert.onnx.writer.values import Value
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType, dtype_name

_MOST_READ = 64  # Inference reads only the data of shapes, axes and the like.


def type_proto(type_: TensorType) -> onnx.TypeProto:
    proto = onnx.helper.make_tensor_type_proto(code_of(type_.dtype or "float32"), type_.shape)
    proto = onnx.helper.make_map_type_proto(code_of(type_.keys), proto) if type_.keys else proto
    proto = onnx.helper.make_sequence_type_proto(proto) if type_.sequence else proto
    return onnx.helper.make_optional_type_proto(proto) if type_.optional else proto


def tensor_proto(array: np.ndarray) -> onnx.TensorProto:
    code = code_of(dtype_name(array.dtype))
    if code == onnx.TensorProto.STRING:
        return onnx.TensorProto(dims=array.shape, data_type=code, string_data=[text.encode() for text in array.flat])
    return onnx.TensorProto(dims=array.shape, data_type=code, raw_data=raw_bytes(array).tobytes())


def attribute_proto(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        value = tensor_proto(value)
    elif isinstance(value, TensorType):
        value = type_proto(value)
    is_empty = isinstance(value, list | tuple) and not value
    return onnx.helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if is_empty else None)


def result_types(
    schema: OpSchema, opset: int, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: int
) -> list[TensorType]:
    """This also checks the node, as ONNX's checker and onnxruntime will."""
    given = {f"input {index}": x for index, x in enumerate(inputs) if x is not None}
    node = onnx.NodeProto(
        op_type=schema.name,
        input=[f"input {index}" if x is not None else "" for index, x in enumerate(inputs)],
        output=[f"output {index}" for index in range(outputs)],
        attribute=[attribute_proto(name, value) for name, value in attrs.items()],
    )
    types = {name: type_proto(x.type) for name, x in given.items()}
    data = {name: tensor_proto(x.data) for name, x in given.items() if x.data is not None and x.data.size <= _MOST_READ}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        operands = ", ".join(str(x.type) for x in given.values())
        raise GraphrtError(f"ONNX's {schema.name} does not take {operands}: {str(error).strip()}") from error
    return [declared_type(onnx.ValueInfoProto(type=found[name])) for name in node.output]
