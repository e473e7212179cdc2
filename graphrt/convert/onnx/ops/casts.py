"""Casts, constants and copies."""

from typing import Literal

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.types import code_of, dtype_of
from graphrt.ir import DTYPES, Tensor

Rounding = Literal["up", "down", "nearest"]


@lowers("Cast")
def read_cast(node: Node, x: str, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> str:
    if not (dtype := dtype_of(to)).startswith("float8"):
        return node.b.op("cast", x, dtype=dtype)
    return read_cast_like(
        node, x, node.b.constant(np.ones((), DTYPES[dtype])), saturate=saturate, round_mode=round_mode
    )


@writes("cast")
def write_cast(g: Writer, x: Value, *, dtype: str) -> Value:
    return _cast(g, x, dtype, saturate=False)


def _cast(g: Writer, x: Value, dtype: str, saturate: bool, rounding: str = "nearest") -> Value:
    from graphrt.convert.onnx.ops.complex import cast as complex_cast
    from graphrt.convert.onnx.writer.opsets import opset_for

    if x.dtype == dtype:
        return x
    if x.is_complex or dtype.startswith("complex"):
        return complex_cast(x, dtype)
    g.require(opset_for(dtype), f"The dtype {dtype}")
    attrs = {"saturate": int(saturate)} if dtype.startswith("float8") else {}
    return g.node("Cast", x, to=code_of(dtype), round_mode=rounding if dtype == "float8_e8m0fnu" else None, **attrs)


@lowers("CastLike")
def read_cast_like_15(node: Node, x: str, like: str) -> str:
    return node.b.op("cast_like", x, like)


@lowers("CastLike", since=19)
def read_cast_like(node: Node, x: str, like: str, *, saturate: int = 1, round_mode: Rounding = "up") -> str:
    return node.b.op("saturating_cast", x, like, saturate=bool(saturate), rounding=round_mode)


@writes("cast_like")
def write_cast_like(g: Writer, x: Value, like: Value) -> Value:
    return x.cast(like.dtype)


@writes("saturating_cast")
def write_saturating_cast(g: Writer, x: Value, like: Value, *, saturate: bool, rounding: str) -> Value:
    return _cast(g, x, like.dtype, saturate, rounding) if like.dtype.startswith("float8") else x.cast(like.dtype)


@lowers("BitCast")
def read_bit_cast(node: Node, x: str, *, to: int) -> str:
    return node.b.op("bitcast", x, dtype=dtype_of(to))


@writes("bitcast")
def write_bitcast(g: Writer, x: Value, *, dtype: str) -> Value:
    return g.node("BitCast", x, to=code_of(dtype))


@writes("as_float")
def write_as_float(g: Writer, x: Value) -> Value:
    return x if x.dtype == "float64" else x.cast("float32")


@writes("constant")
def write_constant(g: Writer, *, value: Tensor) -> Value:
    return g.constant(value.array)


@writes("identity", "stop_gradient")
def write_identity(g: Writer, x: Value, *, dropout: float = 0.0) -> Value:
    """Nothing is dropped outside training."""
    return x
