"""Which stored tensors are parameters, and which of those are trainable. ONNX does not say, so their uses decide."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.convert.onnx.messages import is_message
from graphrt.convert.onnx.tensors import plain_bytes, read_tensor, shape_of
from graphrt.convert.onnx.types import dtype_of
from graphrt.errors import GraphrtError
from graphrt.formats.shelf import Shelf
from graphrt.ir import Op, Tensor, is_inexact
from graphrt.ir.schema import READ, SIGNATURES, operands_in

if TYPE_CHECKING:
    import onnx

MAX_INDEX_CONSTANT = 4096  # Elements. A larger table of integers is a parameter.
MAX_FLOAT_CONSTANT = 64

_EXPORTERS_NAME = re.compile(r"const|^val_\d|^scalar_tensor|^onnx::|^/|^\d+$", re.IGNORECASE)
_STATISTIC = re.compile(r"running_(mean|var)|moving_(mean|variance)|inv_freq")


@dataclass(eq=False, repr=False, slots=True)
class Stored:
    """An initializer, or the value of a Constant node. The flags are set while its readers are lowered."""

    name: str
    proto: onnx.TensorProto | onnx.SparseTensorProto
    source_file: Path | None
    shelf: Shelf
    attribute: onnx.AttributeProto | None = None  # Of the Constant node.
    fed: onnx.ValueInfoProto | None = None  # The graph lists it as an input too.
    structural: bool = False  # Its value shapes the program.
    untrainable: bool = False  # Some reader takes it as a statistic, a bound or a scale.
    multiplies: bool = False  # Some reader takes it as more than an elementwise operand.
    fitted: bool = False  # It is an attribute that training has set, such as a linear model's coefficients.

    dtype: str = ""  # These are set by `read_type`: a tensor that nothing reads may be of any type.
    shape: tuple[int, ...] = ()
    size: int = 0
    _array: np.ndarray | None = None

    def read_type(self) -> None:
        if not self.dtype:
            proto: Any = self.proto
            try:
                self.shape = shape_of(proto)
                self.dtype = dtype_of((proto.values if is_message(proto, "SparseTensorProto") else proto).data_type)
            except GraphrtError as error:
                raise GraphrtError(f"Tensor {self.name!r}: {error}") from error
            self.size = math.prod(self.shape)

    @property
    def array(self) -> np.ndarray:
        if self._array is None:
            try:
                self._array = read_tensor(self.proto, self.source_file, self.shelf)
            except GraphrtError as error:
                raise GraphrtError(f"Tensor {self.name!r}: {error}") from error
        return self._array

    def constant(self) -> Tensor:
        """The tensor as a part of the program. Most are a few bytes, which need no array."""
        data = plain_bytes(self.proto, self.dtype, self.size)
        return Tensor.of(self.array) if data is None else Tensor(self.dtype, self.shape, data)


def is_constant(tensor: Stored) -> bool:
    """Whether the tensor belongs to the program rather than to the parameters."""
    if tensor.structural or not tensor.size or tensor.dtype == "string":
        return True
    if tensor.fitted:
        return False
    if not is_inexact(tensor.dtype):
        return tensor.size <= (MAX_INDEX_CONSTANT if tensor.dtype in ("bool", "int32", "int64") else 1)
    if tensor.size > 1 or tensor.fed is not None:
        return False
    anonymous = tensor.attribute is not None or bool(_EXPORTERS_NAME.search(tensor.name))
    return anonymous and (not tensor.shape or _is_literal(tensor))


@np.errstate(invalid="ignore")  # Looking at a signalling NaN warns.
def is_trainable(tensor: Stored) -> bool:
    """Whether a parameter that has a gradient is a weight."""
    if tensor.fitted:
        return not tensor.untrainable
    if tensor.untrainable or not tensor.shape or is_message(tensor.proto, "SparseTensorProto"):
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
    if flat.dtype.kind == "c" or len(set(flat[:64].tolist())) > 2:
        return False
    low, high = float(flat.min()), float(flat.max())
    return ((low, high) == (0, 1) or low <= -1e4) and bool(np.all((flat == low) | (flat == high)))


def mark_structural(ops: Sequence[Op], stored: Mapping[str, Stored]) -> None:
    """Flag the tensors from which, with the help of shapes alone, an operand that decides a shape is computed."""
    fixed: set[str] = set()
    for name in {name for op in ops for name in op.inputs if name in stored}:
        (tensor := stored[name]).read_type()
        if tensor.size <= MAX_FLOAT_CONSTANT or not is_inexact(tensor.dtype):
            fixed.add(name)
    read = [operands_in(op, *READ) for op in ops]
    for op, names in zip(ops, read, strict=True):
        if fixed.issuperset(names) and not op.subprograms:
            fixed.update(op.outputs)
    needed: set[str] = set()
    for op, names in zip(reversed(ops), reversed(read), strict=True):
        needed.update(fixed.intersection(operands_in(op, "static", "host") if needed.isdisjoint(op.outputs) else names))
    for name in needed.intersection(stored):
        stored[name].structural = True


def differentiated(ops: Sequence[Op], outputs: Iterable[str]) -> set[str]:
    """The values through which a gradient can flow. Any value can be fetched, so only an op's own kind stops one."""
    live = set(outputs)
    scales = {op.outputs[1] for op in ops if op.kind == "dynamic_quantize"}
    for op in ops:
        if op.kind == "mul" and not scales.isdisjoint(op.inputs):  # The other factor is a quantised weight's scale.
            continue
        if not SIGNATURES[op.kind].stepwise and not (op.kind == "cast" and not is_inexact(op.attrs["dtype"])):
            live.update(operands_in(op, "array"))
    return live
