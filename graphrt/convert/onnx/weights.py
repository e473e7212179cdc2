"""Which stored tensors are parameters, and which of those are trainable. ONNX does not say, so their uses decide."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from graphrt.convert.onnx.tensors import read_tensor, shape_of
from graphrt.convert.onnx.types import dtype_of
from graphrt.errors import GraphrtError
from graphrt.ir import Op, is_inexact
from graphrt.ir.schema import SIGNATURES

MAX_INDEX_CONSTANT = 4096  # Elements. A larger table of integers is a parameter.
MAX_FLOAT_CONSTANT = 64

VIEWS = frozenset(
    [
        "identity",
        "cast",
        "cast_like",
        "saturating_cast",
        "reshape",
        "squeeze",
        "unsqueeze",
        "expand",
        "transpose",
        "slice",
    ]
)
"""Ops whose result is still their first operand, as far as its purpose goes."""
_EXPORTERS_NAME = re.compile(r"const|^val_\d|^scalar_tensor|^onnx::|^/|^\d+$", re.IGNORECASE)
_STATISTIC = re.compile(r"running_(mean|var)|moving_(mean|variance)|inv_freq")


@dataclass(eq=False)
class Stored:
    """An initializer, or the value of a Constant node. The flags are set while its readers are lowered."""

    name: str
    proto: onnx.TensorProto | onnx.SparseTensorProto
    source_file: Path | None
    attribute: onnx.AttributeProto | None = None  # Of the Constant node.
    fed: onnx.ValueInfoProto | None = None  # The graph lists it as an input too.
    structural: bool = False  # Its value shapes the program.
    untrainable: bool = False  # Some reader takes it as a statistic, a bound or a scale.
    multiplies: bool = False  # Some reader takes it as more than an elementwise operand.

    @cached_property
    def dtype(self) -> str:
        sparse = isinstance(self.proto, onnx.SparseTensorProto)
        return dtype_of((self.proto.values if sparse else self.proto).data_type)  # type: ignore[union-attr]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.proto)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def array(self) -> np.ndarray:
        try:
            return read_tensor(self.proto, self.source_file)
        except GraphrtError as error:
            raise GraphrtError(f"Tensor {self.name!r}: {error}") from error


def is_constant(tensor: Stored) -> bool:
    """Whether the tensor belongs to the program rather than to the parameters."""
    if tensor.structural or not tensor.size:
        return True
    if not is_inexact(tensor.dtype):
        return tensor.size <= (MAX_INDEX_CONSTANT if tensor.dtype in ("bool", "int32", "int64") else 1)
    if tensor.size > 1 or tensor.fed is not None:
        return False
    anonymous = tensor.attribute is not None or bool(_EXPORTERS_NAME.search(tensor.name))
    return anonymous and (not tensor.shape or _is_literal(tensor))


@np.errstate(invalid="ignore")  # Looking at a signalling NaN warns.
def is_trainable(tensor: Stored) -> bool:
    """Whether a parameter that has a gradient is a weight."""
    if tensor.untrainable or not tensor.shape or isinstance(tensor.proto, onnx.SparseTensorProto):
        return False
    if _STATISTIC.search(tensor.name) or _is_made_by_torch(tensor):
        return False
    if tensor.dtype.startswith(("float8", "float4")) or not is_inexact(tensor.dtype):
        return False
    return not (_is_literal(tensor) if tensor.size == 1 else not tensor.multiplies and _is_mask(tensor.array))


def _is_made_by_torch(tensor: Stored) -> bool:
    """Whether torch.onnx added the tensor, such as a grid of anchors, or the unit scale inside a group norm."""
    if re.search(r"/Constant(_\d+)?_output_0$", tensor.name):  # A frozen module's matrices have such names too.
        return len(tensor.shape) == 1 or not tensor.multiplies
    if re.fullmatch(r"val_\d+", tensor.name) and len(tensor.shape) == 1:  # So have weights that it has sliced.
        return any(np.all(tensor.array == value) for value in (0, 1))
    return False


def _is_literal(tensor: Stored) -> bool:
    """Whether one number comes from a formula (an epsilon, a mask's fill, a square root) rather than from training."""
    value = float(abs(tensor.array.item()))
    if not value < 1e4:
        return True
    if math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-6):  # Also how a weight starts out, such as 1 or 0.25.
        return 0 < value <= 1e-3 or (value % 0.5 == 0 and bool(_EXPORTERS_NAME.search(tensor.name)))
    square = max(value, 1 / value) ** 2
    return square <= 4096 and math.isclose(square, round(square), rel_tol=3e-7)


def _is_mask(array: np.ndarray) -> bool:
    """Whether the tensor has two values, and keeps or hides: 0 and 1, or 0 and a huge negative number."""
    flat = array.reshape(-1)
    if flat.dtype.kind == "c" or len(np.unique(flat[:64].astype(np.float64))) > 2:
        return False
    low, high = float(flat.min()), float(flat.max())
    return ((low, high) == (0, 1) or low <= -1e4) and bool(np.all((flat == low) | (flat == high)))


def mark_structural(ops: Sequence[Op], stored: Mapping[str, Stored]) -> None:
    """Flag the tensors from which, with the help of shapes alone, an operand that decides a shape is computed."""
    fixed: set[str] = set()

    def is_fixed(name: str) -> bool:
        if (tensor := stored.get(name)) is not None:
            return tensor.size <= MAX_FLOAT_CONSTANT or not is_inexact(tensor.dtype)
        return name in fixed

    for op in ops:
        if not op.subprograms and all(map(is_fixed, _operands(op, ("array", "static", "host")))):
            fixed.update(op.outputs)
    needed: set[str] = set()
    for op in reversed(ops):
        roles = ("static", "host") if needed.isdisjoint(op.outputs) else ("array", "static", "host")
        needed.update(filter(is_fixed, _operands(op, roles)))
    for name in filter(stored.__contains__, needed):
        stored[name].structural = True


def differentiated(ops: Sequence[Op], outputs: Iterable[str]) -> set[str]:
    """The values through which a gradient can flow. Any value can be fetched, so only an op's own kind stops one."""
    live = set(outputs)
    scales = {op.outputs[1] for op in ops if op.kind == "dynamic_quantize"}
    for op in ops:
        if op.kind == "mul" and not scales.isdisjoint(op.inputs):  # The other factor is a quantised weight's scale.
            continue
        if op.kind not in _STEPWISE and not (op.kind == "cast" and not is_inexact(op.attrs["dtype"])):
            live.update(_operands(op, ("array",)))
    return live


_STEPWISE = frozenset(
    ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "floor", "ceil", "round", "sign"]
)


def _operands(op: Op, roles: tuple[str, ...]) -> list[str]:
    known = SIGNATURES[op.kind].roles(len(op.inputs))
    return [name for name, role in zip(op.inputs, known, strict=False) if name and role in roles]
