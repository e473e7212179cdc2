"""What both executors do for one op: find its kernels, take its results, and word its failure."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.cpu.direct import UNSUITABLE
from graphrt.errors import GraphrtError
from graphrt.ir import Op, dtype_name
from graphrt.ir.schema import attributes_of
from graphrt.ir.strings import holds_text, strings
from graphrt.kernels.base import Value
from graphrt.kernels.table import ANY, KERNELS, NATIVE, Kernel, Key, candidates

Env = dict[str, Value]
"""Values by their names."""

_EVERY_DEVICE = frozenset({"run_program", "run_program_grad", "save_combine", "load_combine"})
_NEVER_MISSING = _EVERY_DEVICE | {"constant", "identity", "shape", "size"}


def key_of(op: Op, args: Sequence[Value], target: str) -> Key:
    """The dtype is that of the first operand, or else the op's `dtype` attribute. The layout is its `layout`."""
    first = next((arg for arg in args if hasattr(arg, "dtype")), None)
    dtype = op.attrs.get("dtype", ANY) if first is None else dtype_name(first.dtype)
    return Key(target, dtype, op.attrs.get("layout", "nchw"))


def kernels_for(op: Op, args: Sequence[Value], targets: Sequence[str]) -> list[Kernel]:
    _, dtype, layout = key_of(op, args, targets[0])
    return candidates(op.kind, (*targets, ANY) if op.kind in _NEVER_MISSING else targets, dtype, layout)


def native_for(op: Op, operands: list[Value]) -> Any:
    """The native kernel, bound to this op's attributes and constant operands, if it has one that suits them."""
    for key, kernel in KERNELS[op.kind].items():
        if key.target == NATIVE:
            try:
                if (call := kernel.function(*operands, **attributes_of(op))) is not None:
                    return call
            except UNSUITABLE:
                continue
    return None


def as_result(value: Value) -> Value:
    """NumPy gives a scalar, or a plain string, where a program has a tensor of rank 0."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    return strings(value, ()) if type(value) is str else value


def failure(op: Op, args: Sequence[Value], error: Exception) -> GraphrtError:
    """What the user is told when a kernel raises `error`."""
    operands = ", ".join(f"{name!r} {_describe(arg)}" for name, arg in zip(op.inputs[:8], args, strict=False) if name)
    cause = error if isinstance(error, GraphrtError) else f"{type(error).__name__}: {error}"
    return GraphrtError(f"{op.label}: {cause}" + (f" (operands: {operands})" if operands else ""))


def site_number(op: Op | None) -> np.uint32:
    """What sets an op's random numbers apart from those of the others."""
    return np.uint32(zlib.crc32(ascii(op and op.outputs).encode()))


def _describe(value: Value) -> str:
    if isinstance(value, list):
        return f"list of {len(value)}"
    return "None" if value is None else f"{'string' if holds_text(value) else value.dtype}{list(value.shape)}"
