"""What each opset allows of a standard op: whether it exists, where its arguments go, and in which dtypes."""

from collections.abc import Callable
from functools import cache

import onnx
from onnx.defs import OpSchema

from graphrt.convert.onnx.types import code_of
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, is_integer

OLDEST, DEFAULT, NEWEST = 11, 17, 27
"""onnxruntime loads the default from its release 1.12 on, and the newest in 1.32."""

# Dtypes that the standard allows, but for which onnxruntime has no kernel, or got one only lately.
_SMALL = "bool int8 uint8 int16 uint16"
_MISSING = {
    "Add Sub Mul Div Neg Equal Less Greater LessOrEqual GreaterOrEqual Max Min TopK Relu PRelu": _SMALL.removeprefix(
        "bool "
    ),
    "ArgMax ArgMin ReduceMax ReduceMin Clip Pad NonZero Unique": "int16 uint16",
    "Where Trilu Einsum Range": _SMALL,
    "NonZero Unique Where Trilu TopK ArgMax ArgMin Einsum CumSum": "uint32",
    "ReduceMax ReduceMin ReduceSum ReduceProd ReduceMean ReduceL1 ReduceL2 ReduceLogSumExp": "uint32",
    "Unique": "bool uint8 int32",
    "NonZero": "int8",
    "Erf": f"{_SMALL} int32 int64 uint32 uint64",
}
_LACKS = {(op_type, dtype) for ops, dtypes in _MISSING.items() for op_type in ops.split() for dtype in dtypes.split()}


class NeedsOpset(GraphrtError):
    def __init__(self, opset: int, what: str) -> None:
        super().__init__(f"{what} needs opset {opset}")
        self.opset, self.what = opset, what


@cache
def _schema(op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def schema_of(op_type: str, opset: int) -> OpSchema:
    if (schema := _schema(op_type, opset)) is None:
        raise needing(op_type, opset, f"ONNX's {op_type}", lambda _: True)
    return schema


def needing(op_type: str, opset: int, what: str, allows: Callable[[OpSchema], bool]) -> GraphrtError:
    """The error for something that `opset` lacks. It names the first opset whose schema `allows` it."""
    for later in range(opset + 1, NEWEST + 1):
        if (schema := _schema(op_type, later)) is not None and allows(schema):
            return NeedsOpset(later, what)
    return GraphrtError(f"{what} is in no opset up to {NEWEST}.")


def type_variable(schema: OpSchema, index: int, *, output: bool = False) -> str:
    """What the schema calls the type of an input or output. Those with the same name have one type."""
    formals = schema.outputs if output else schema.inputs
    return formals[min(index, len(formals) - 1)].type_str


@cache
def working_dtype(op_type: str, opset: int, index: int, dtype: str) -> str:
    """The dtype in which an op takes its input `index`: `dtype` if it can, and else a wider one."""

    def allows(schema: OpSchema, candidate: str) -> bool:
        name = onnx.TensorProto.DataType.Name(code_of(candidate)).lower()
        return index < len(schema.inputs) and f"tensor({name})" in schema.inputs[index].types

    schema = schema_of(op_type, opset)
    index = min(index, len(schema.inputs) - 1)
    allowed = [candidate for candidate in (dtype, *_wider(dtype)) if allows(schema, candidate)]
    if allowed and op_type != "Cast" or dtype in allowed:
        is_mask = op_type == "Where" and index == 0
        return next((item for item in allowed if is_mask or (op_type, item) not in _LACKS), allowed[0])
    raise needing(op_type, opset, f"ONNX's {op_type} of {dtype}", lambda later: allows(later, dtype))


def _wider(dtype: str) -> tuple[str, ...]:
    if dtype in ("float16", "bfloat16"):
        return ("float32",)
    if dtype == "bool" or (is_integer(dtype) and DTYPES[dtype].kind != "V"):
        integers = ("int32", "int64") if DTYPES[dtype].itemsize < 4 else ("int64",)
        return *integers, "float32" if DTYPES[dtype].itemsize < 4 else "float64"
    return ()


def opset_for(dtype: str) -> int:
    """The first opset whose files can hold this dtype."""
    if dtype.startswith("float8"):
        return 24 if dtype == "float8_e8m0fnu" else 19
    return {"bfloat16": 13, "int4": 21, "uint4": 21, "float4_e2m1fn": 23, "int2": 25, "uint2": 25}.get(dtype, OLDEST)
