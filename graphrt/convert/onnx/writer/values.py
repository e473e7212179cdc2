"""The graph being written: values, nodes and subgraphs. A value has NumPy's operators, which add to the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphrt.convert.onnx.registry import LAST
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Dim, TensorType
from graphrt.kernels.operands import axis_of


class Call(NamedTuple):
    """One of our ops, as it was applied."""

    operands: tuple[Any, ...]
    attrs: Mapping[str, Any]
    results: tuple[Any, ...]

    def first(self, count: int) -> tuple[Any, ...]:
        """So many operands, with None for those that are left off."""
        return (*self.operands, *[None] * count)[:count]


@dataclass(eq=False)
class Node:
    op_type: str
    inputs: list[Value | None]
    outputs: list[Value]
    attrs: dict[str, Any]
    domain: str = ""
    origin: str = ""

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attrs.values() if isinstance(value, Body)]


@dataclass(eq=False)
class Body:
    """The main graph, or a subgraph. It may read the values of the graphs around it."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, a sequence or an optional. One without a dtype is an empty sequence or optional of no type yet."""

    g: Any  # The Writer.
    type: TensorType
    name: str = ""  # What it would like to be called.
    data: np.ndarray | None = None  # Of a constant.
    weights: Any = None  # Of a tensor that can be replaced, so that nothing may be computed from it ahead.
    made_by: dict[str, Call] = field(default_factory=dict)  # By kind: the op that gave it, and those inside its form.
    parts: tuple[Value, ...] = ()  # Of a complex value that is computed: the real one, and the imaginary one.
    serial: int = 0  # Values are numbered as they are made.

    __array_ufunc__ = None  # So that NumPy leaves `array + value` to this class.

    @property
    def dtype(self) -> str:
        return self.type.dtype or ""

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def shape(self) -> tuple[Dim, ...]:
        if self.type.shape is None:
            raise GraphrtError(
                f"Its ONNX form needs the rank of {repr(self.name) if self.name else 'a value'}, which is not known. "
                "Declare the shapes of the model's inputs."
            )
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def has_rank(self, *ranks: int) -> bool:
        return self.type.shape is not None and self.rank in ranks

    def axis(self, axis: int) -> int:
        """`axis`, counted from the front."""
        return axis if axis >= 0 else axis_of(axis, self.rank)

    def fixed(self, start: int = 0, end: int | None = None) -> list[int] | None:
        """These dims, if all are the same in every run."""
        dims: Any = None if self.type.shape is None else list(self.shape[start:end])
        return dims if dims is not None and all(isinstance(n, int) for n in dims) else None

    def size(self, axis: int) -> int | None:
        """One dim, if it is the same in every run."""
        dims = self.fixed(axis, axis + 1 or None)
        return dims[0] if dims else None

    def known(self, what: str) -> list[Any]:
        """The elements of a value that must be a constant."""
        if self.data is None:
            raise GraphrtError(f"It has an ONNX form only where {what} is a constant, but that is computed.")
        return self.data.reshape(-1).tolist()

    def dims(self, start: int = 0, end: int | None = None) -> Value:
        return self.g.op("shape", self, start=start, end=end)

    def dim(self, axis: int) -> Value:
        """One dim, as a vector of one element."""
        return self.dims(axis, axis + 1 or None)

    def like(self, other: Any) -> Value:
        """A value, or numbers, in this dtype."""
        return other.cast(self.dtype) if isinstance(other, Value) else self.g.constant(other, self.dtype)

    def cast(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self.g.op("cast", self, dtype=dtype)

    def widened(self) -> Value:
        """As float32, if this is a narrower float."""
        return self.cast("float32") if "float" in self.dtype and DTYPES[self.dtype].itemsize < 4 else self

    def reshape(self, *dims: Any) -> Value:
        """Each of `dims` is a number or a vector. The number 0 keeps the dim in that place, and -1 is inferred."""
        is_plain = any(isinstance(n, int) and n <= 0 for n in dims) or self.g.opset < 14
        return self.g.op("reshape", self, self.g.vector(*dims), allow_zero=not is_plain)

    def scalar(self) -> Value:
        return self if self.has_rank(0) else self.reshape()

    def flat(self) -> Value:
        return self if self.has_rank(1) else self.reshape(-1)

    def unsqueeze(self, *axes: int) -> Value:
        return self.g.op("unsqueeze", self, axes)

    def squeeze(self, *axes: int) -> Value:
        return self.g.op("squeeze", self, axes)

    def transpose(self, *perm: int) -> Value:
        return self.g.op("transpose", self, perm=perm)

    def move_axis(self, source: int, destination: int) -> Value:
        return self.g.op("move_axis", self, source=source, destination=destination)

    def expand(self, *dims: Any) -> Value:
        return self.g.op("expand", self, self.g.vector(*dims))

    def take(self, indices: Any, axis: int = 0) -> Value:
        return self.g.op("gather", self, indices, axis=axis)

    def cut(self, axis: int, start: Any = 0, end: Any = LAST, step: int = 1) -> Value:
        """A slice of one axis."""
        return self.g.op("slice", self, self.g.vector(start), self.g.vector(end), [axis], None if step == 1 else [step])

    def reduce(self, how: str, *axes: int, keepdims: bool = False) -> Value:
        return self.g.op(f"reduce_{how}", self, axes or None, keepdims=keepdims)

    def apply(self, kind: str, *others: Any, **attrs: Any) -> Value:
        """An elementwise op. Numbers among `others` take this dtype."""
        return self.g.op(
            kind, self, *(x if x is None or isinstance(x, Value) else self.like(x) for x in others), **attrs
        )

    def choose(self, x: Any, y: Any) -> Value:
        """`x` where this is true, and else `y`. One of them may be a number."""
        x, y = (x, x.like(y)) if isinstance(x, Value) else (y.like(x), y)
        return self.g.op("where", self, x, y)

    def __add__(self, other: Any) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Any) -> Value:
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> Value:
        """Integers round toward zero."""
        return self.apply("div", other)

    def __mod__(self, other: Any) -> Value:
        return self.apply("mod", other)

    def __pow__(self, other: Any) -> Value:
        return self.apply("pow", other)

    def __radd__(self, other: Any) -> Value:
        return self + other

    def __rsub__(self, other: Any) -> Value:
        return self.like(other) - self

    def __rmul__(self, other: Any) -> Value:
        return self * other

    def __rtruediv__(self, other: Any) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __matmul__(self, other: Value) -> Value:
        return self.apply("matmul", other)

    def __lt__(self, other: Any) -> Value:
        return self.apply("less", other)

    def __le__(self, other: Any) -> Value:
        return self.apply("less_equal", other)

    def __gt__(self, other: Any) -> Value:
        return self.apply("greater", other)

    def __ge__(self, other: Any) -> Value:
        return self.apply("greater_equal", other)

    def equals(self, other: Any) -> Value:
        return self.apply("equal", other)

    def __and__(self, other: Value) -> Value:
        return self.apply("logical_and", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("logical_or", other)

    def __invert__(self) -> Value:
        return self.apply("logical_not")

    def refine(self, found: TensorType) -> None:
        """Add what `found`, which is also true, knows about the shape."""
        shape = self.type.shape
        if found.shape is None or self.type.dtype is None or (shape is not None and len(shape) != len(found.shape)):
            return
        pairs = zip(shape or found.shape, found.shape, strict=True)
        dims = tuple(m if isinstance(m, int) or n is None else n for m, n in pairs)
        self.type = replace(self.type, shape=dims)
        for part in self.parts:
            part.refine(found)


def either(a: TensorType, b: TensorType) -> TensorType:
    """The type of a value that is of one type or the other."""
    if a.dtype is None or b.dtype is None:
        sequence = a.sequence or b.sequence
        return replace(b if a.dtype is None else a, sequence=sequence, optional=a.optional or b.optional)
    if (a.dtype, a.sequence) != (b.dtype, b.sequence):
        raise GraphrtError(f"One of its results is {a} or {b}, depending on the path taken. ONNX needs one type.")
    shape = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
    return TensorType(shape, a.dtype, a.sequence, a.optional or b.optional)
