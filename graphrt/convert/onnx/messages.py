"""ONNX's protobuf messages, with the fields that graphrt reads. `wire.py` fills them.

The `onnx` package's classes have the same names and fields, and the importer takes either.
"""

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from onnx import GraphProto as GraphProto
else:
    GraphProto = Any

VARINT, FIXED_64, SIZED, FIXED_32 = 0, 1, 2, 5
_NUMBERS = {
    **{"int32": ("q", VARINT), "int64": ("q", VARINT), "uint64": ("Q", VARINT)},
    **{"float": ("f", FIXED_32), "double": ("d", FIXED_64)},
}
"""Each type's code in `array` and `struct`, and its encoding."""

# "number type name" for each field. A * marks a repeated one.
_MESSAGES = {
    "ModelProto": "1 int64 ir_version, 2 string producer_name, 3 string producer_version, 4 string domain, "
    "5 int64 model_version, 6 string doc_string, 7 GraphProto graph, 8 *OperatorSetIdProto opset_import, "
    "14 *StringStringEntryProto metadata_props, 25 *FunctionProto functions",
    "OperatorSetIdProto": "1 string domain, 2 int64 version",
    "StringStringEntryProto": "1 string key, 2 string value",
    "GraphProto": "1 *NodeProto node, 2 string name, 5 *TensorProto initializer, 10 string doc_string, "
    "11 *ValueInfoProto input, 12 *ValueInfoProto output, 15 *SparseTensorProto sparse_initializer",
    "FunctionProto": "1 string name, 4 *string input, 5 *string output, 6 *string attribute, 7 *NodeProto node, "
    "9 *OperatorSetIdProto opset_import, 10 string domain, 11 *AttributeProto attribute_proto, 13 string overload",
    "NodeProto": "1 *string input, 2 *string output, 3 string name, 4 string op_type, 5 *AttributeProto attribute, "
    "7 string domain, 8 string overload, 9 *StringStringEntryProto metadata_props",
    "AttributeProto": "1 string name, 2 float f, 3 int64 i, 4 bytes s, 5 TensorProto t, 6 GraphProto g, "
    "7 *float floats, 8 *int64 ints, 9 *bytes strings, 10 *TensorProto tensors, 11 *GraphProto graphs, "
    "14 TypeProto tp, 15 *TypeProto type_protos, 20 int32 type, 21 string ref_attr_name, "
    "22 SparseTensorProto sparse_tensor, 23 *SparseTensorProto sparse_tensors",
    "TensorProto": "1 *int64 dims, 2 int32 data_type, 3 bytes segment, 4 *float float_data, 5 *int32 int32_data, "
    "6 *bytes string_data, 7 *int64 int64_data, 8 string name, 9 bytes raw_data, 10 *double double_data, "
    "11 *uint64 uint64_data, 13 *StringStringEntryProto external_data, 14 int32 data_location",
    "SparseTensorProto": "1 TensorProto values, 2 TensorProto indices, 3 *int64 dims",
    "ValueInfoProto": "1 string name, 2 TypeProto type",
    "TypeProto": "1 TensorType tensor_type, 4 ItemType sequence_type, 5 MapType map_type, 7 bytes opaque_type, "
    "8 bytes sparse_tensor_type, 9 ItemType optional_type",
    "TensorType": "1 int32 elem_type, 2 TensorShapeProto shape",
    "MapType": "1 int32 key_type, 2 TypeProto value_type",
    "ItemType": "1 TypeProto elem_type",
    "TensorShapeProto": "1 *Dimension dim",
    "Dimension": "1 int64 dim_value, 2 string dim_param",
}


class Message:
    """Its fields are attributes. Its class has the defaults of those that the file leaves out."""

    __slots__ = ("__dict__", "origin")
    FIELDS: ClassVar[dict[int, tuple[str, str, bool]]]  # By tag: the name, the type, and whether it is repeated.
    origin: tuple[Any, int, int]  # What read it, and between which places.

    @classmethod
    def of(cls, **fields: Any) -> "Message":
        vars(message := cls()).update(fields)
        return message

    def HasField(self, name: str) -> bool:
        return name in vars(self)

    def SerializeToString(self) -> bytes:
        reader, start, end = self.origin
        return reader.read(start, end)


def _classes() -> dict[str, Any]:
    classes: dict[str, Any] = {name: type(name, (Message,), {"FIELDS": {}}) for name in _MESSAGES}
    for message, fields in _MESSAGES.items():
        for number, type_, name in map(str.split, fields.split(",")):
            repeated, type_ = type_.startswith("*"), type_.lstrip("*")
            kind, encoding = _NUMBERS.get(type_, (type_, SIZED))
            for way in {encoding, SIZED} if repeated else {encoding}:  # A list of numbers may be packed into one field.
                classes[message].FIELDS[int(number) << 3 | way] = name, kind, repeated
            default = classes[kind]() if kind in classes else {"string": "", "bytes": b"", "f": 0.0}.get(kind, 0)
            setattr(classes[message], name, () if repeated else default)
    return classes


CLASSES = _classes()

ELEMENT_TYPES = (
    *("UNDEFINED", "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL", "FLOAT16"),
    *("DOUBLE", "UINT32", "UINT64", "COMPLEX64", "COMPLEX128", "BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ"),
    *("FLOAT8E5M2", "FLOAT8E5M2FNUZ", "UINT4", "INT4", "FLOAT4E2M1", "FLOAT8E8M0", "UINT2", "INT2", "FLOAT6E2M3"),
    "FLOAT6E3M2",
)
"""The names of `TensorProto.DataType`, by code."""
ATTRIBUTE_FIELDS = {
    **{1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 11: "sparse_tensor", 13: "tp"},
    **{6: "floats", 7: "ints", 8: "strings", 9: "tensors", 10: "graphs", 12: "sparse_tensors", 14: "type_protos"},
}
"""`AttributeProto.type` -> the field that holds the value."""
EXTERNAL = 1  # A `TensorProto.data_location`.


def is_message(value: Any, name: str) -> bool:
    return type(value).__name__ == name
