"""Programs as plain immutable data, with their builder, verifier and printer. Nothing here imports JAX."""

from graphrt.ir.builder import Builder
from graphrt.ir.dtypes import DTYPES, dtype_name, is_float, is_inexact, is_integer, limits
from graphrt.ir.program import Dim, Input, Op, Output, Param, Program, Tensor, TensorType
from graphrt.ir.verify import verify

__all__ = [
    "DTYPES",
    "Builder",
    "Dim",
    "Input",
    "Op",
    "Output",
    "Param",
    "Program",
    "Tensor",
    "TensorType",
    "dtype_name",
    "is_float",
    "is_inexact",
    "is_integer",
    "limits",
    "verify",
]
