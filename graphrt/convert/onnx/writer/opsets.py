"""What each opset allows of a standard op: whether it exists, where its arguments go, and in which dtypes."""

from collections.abc import Callable
from functools import cache

import onnx
from onnx.defs import OpSchema

from graphrt.convert.onnx.types import code_of
from graphrt.convert.onnx.writer.gaps import has_kernel
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, is_integer
from graphrt.ir.dtypes import HALVES

OLDEST, DEFAULT, NEWEST = 11, 17, 27
"""onnxruntime loads the default from its release 1.12 on, and the newest in 1.32."""
_CONVERSIONS = ("Cast", "BitCast", "QuantizeLinear", "DequantizeLinear")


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
def working_dtype(op_type: str, opset: int, index: int, dtype: str, any_runtime: bool) -> str:
    """The dtype in which an op takes its input `index`: `dtype` if it can, and else a wider one."""

    def allows(schema: OpSchema, candidate: str) -> bool:
        name = onnx.TensorProto.DataType.Name(code_of(candidate)).lower()
        return index < len(schema.inputs) and f"tensor({name})" in schema.inputs[index].types

    schema = schema_of(op_type, opset)
    index = min(index, len(schema.inputs) - 1)
    allowed = [candidate for candidate in (dtype, *_wider(dtype)) if allows(schema, candidate)]
    if dtype not in allowed and (not allowed or op_type == "Cast" or _is_packed(dtype)):
        raise needing(op_type, opset, f"ONNX's {op_type} of {dtype}", lambda later: allows(later, dtype))
    if dtype in allowed and (op_type in _CONVERSIONS or dtype.endswith("int64")):  # Nothing wider gives the same.
        allowed = [dtype]
    if running := [item for item in allowed if any_runtime or runs(op_type, opset, index, item)]:
        return running[0]
    raise unloadable(op_type, opset, f" of {dtype}", lambda other: runs(op_type, other, index, dtype))


def runs(op_type: str, opset: int, index: int, dtype: str) -> bool:
    """Whether onnxruntime has the op for this dtype of its input `index`."""
    schema = _schema(op_type, opset)
    is_data = schema and type_variable(schema, index) == type_variable(schema, int(op_type == "Where"))
    return schema is not None and has_kernel(op_type, opset, dtype, bool(is_data))


def unloadable(op_type: str, opset: int, detail: str, runs_at: Callable[[int], bool]) -> GraphrtError:
    others = list(filter(runs_at, range(OLDEST, NEWEST + 1)))
    if later := [other for other in others if other > opset]:
        return NeedsOpset(later[0], f"onnxruntime's {op_type}{detail}")
    advice = f" at opset {opset}. Choose opset {others[-1]} or earlier" if others else ". Save the model as a .grt"
    return GraphrtError(
        f"onnxruntime cannot load ONNX's {op_type}{detail}{advice}, "
        "or pass any_runtime=True (--any-runtime) if the file is for another runtime."
    )


def _is_packed(dtype: str) -> bool:
    return dtype.startswith(("float8", "float4")) or (is_integer(dtype) and DTYPES[dtype].kind == "V")


def _wider(dtype: str) -> tuple[str, ...]:
    if dtype in HALVES or _is_packed(dtype):
        return ("int32",) if is_integer(dtype) else ("float32",)
    if dtype == "bool" or is_integer(dtype):
        return ("int32", "int64", "float32") if DTYPES[dtype].itemsize < 4 else ("int64", "float64")
    return ()


def opset_for(dtype: str) -> int:
    """The first opset whose files can hold this dtype."""
    if dtype.startswith("float8"):
        return 24 if dtype == "float8_e8m0fnu" else 19
    return {"bfloat16": 13, "int4": 21, "uint4": 21, "float4_e2m1fn": 23, "int2": 25, "uint2": 25}.get(dtype, OLDEST)
