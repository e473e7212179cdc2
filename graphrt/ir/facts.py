"""What is known about one value, and what the ops' type rules are written with."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphrt.ir import Dim, TensorType
from graphrt.ir.dtypes import DTYPES, dtype_name
from graphrt.ir.sizes import Size, Symbol, is_natural, stretched

MOST_VALUES = 64
"""The elements of a larger tensor are not followed."""

Shape = Any
"""A tuple of sizes, or None if even the rank is open."""
INTEGERS = {"int32": 2**31, "int64": 2**63}
FLOATS = {"float16": (6.2e-5, 65504.0), "float32": (1.2e-38, 3.4e38), "float64": (2.3e-308, 1.7e308)}
"""The dtypes whose elements are followed, besides bool, with the ranges in which all executors agree."""


@dataclass(slots=True)
class Fact:
    """Never changed once made. A sequence or an optional has no dtype or shape of its own, but an `item`."""

    dtype: str | None = None
    shape: Shape = None
    values: tuple[Any, ...] | None = None  # The elements in row-major order: numbers, symbols or None.
    holder: Literal["sequence", "optional"] | None = None
    item: Fact | None = None  # None if the holder is surely empty.

    @property
    def numbers(self) -> Any:
        """The elements, if all are known, or else None."""
        values = self.values
        return None if values is None or None in values or Symbol in map(type, values) else values

    @property
    def array(self) -> np.ndarray | None:
        """The data, if all of it is known."""
        if (numbers := self.numbers) is None or self.dtype is None:
            return None
        return np.array(numbers, DTYPES[self.dtype]).reshape(self.shape)

    @property
    def count(self) -> int | None:
        """The number of elements of a scalar or a vector."""
        shape = self.shape
        return 1 if shape == () else shape[0] if shape and len(shape) == 1 and type(shape[0]) is int else None

    @property
    def elements(self) -> Any:
        """One entry for each element of a small scalar or vector, known or not, or else None."""
        if self.values is not None:
            return self.values
        return None if (count := self.count) is None or count > MOST_VALUES else (None,) * count

    @property
    def single(self) -> Any:
        """The only element, or None."""
        return self.values[0] if self.values and len(self.values) == 1 else None

    @property
    def sizes(self) -> Shape:
        """The shape that the elements list, with None for an entry that may be negative."""
        items = self.elements
        return None if items is None else tuple(n if type(n) is not float and is_natural(n) else None for n in items)

    @property
    def first_size(self) -> Size:
        return (self.sizes or (None,))[0]

    def dim(self, axis: int) -> Size:
        return None if self.shape is None else self.shape[axis]


UNKNOWN = Fact()


def like_first(x: Fact) -> Fact:
    """The type rule of an op whose result has the dtype and the shape of its first operand."""
    return Fact(x.dtype, x.shape)


def common_dtype(parts: Iterable[Fact]) -> str | None:
    """Unpacking fails if there are several, as the op does."""
    (dtype,) = {part.dtype for part in parts} - {None} or {None}
    return dtype


def fitted(number: Any, dtype: str | None) -> Any:
    """`number` as an element of `dtype`, or None if that is not certain."""
    if type(number) is Symbol:
        return number if dtype in INTEGERS else None
    if number is None or number != number:
        return None
    if dtype == "bool":
        return bool(number) if number == 0 or abs(number) > 1e-4 else None
    if dtype in INTEGERS:
        return int(number) if -INTEGERS[dtype] <= number < INTEGERS[dtype] else None
    if dtype in FLOATS and (abs(number) in (0, math.inf) or FLOATS[dtype][0] <= abs(number) <= FLOATS[dtype][1]):
        return None if type(number) is int and abs(number) > 2**53 else float(DTYPES[dtype].type(number))
    return None


def open_dims(shape: Shape) -> Shape:
    """The same rank, and nothing more."""
    return None if shape is None else (None,) * len(shape)


def with_dim(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with any number of `sizes` in the place of `axis`."""
    if shape is None:
        return None
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inserted(shape: Shape, axis: int, size: Size) -> Shape:
    """`shape` with one more dim, which is at `axis` in the result."""
    if shape is None:
        return None
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], size, *shape[axis:])


def broadcast(a: Shape, b: Shape) -> Shape:
    if a is None or b is None:
        return None
    if not b or a == b:
        return a
    if len(a) < len(b):
        a, b = b, a
    extra = len(a) - len(b)
    return (*a[:extra], *map(stretched, a[extra:], b))


def computed_in(dtype: str | None) -> str | None:
    """The dtype that a float is computed in."""
    return None if dtype is None or "float" not in dtype else "float64" if dtype == "float64" else "float32"


def either(a: Fact, b: Fact) -> Fact:
    """What holds for a value that is `a` or `b`."""
    if a.holder != b.holder:
        if "optional" not in (a.holder, b.holder):
            return UNKNOWN
        a, b = (x if x.holder == "optional" else Fact(holder="optional", item=x) for x in (a, b))
    if a.holder:
        return Fact(holder=a.holder, item=either(a.item, b.item) if a.item and b.item else a.item or b.item)
    shape = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
    return Fact(a.dtype if a.dtype == b.dtype else None, shape)


def settled(fact: Fact) -> Fact:
    """`fact` with a new symbol for each open size, so that whatever inherits the size is known to share it."""
    if fact.shape is None or None not in fact.shape:
        return fact
    return Fact(fact.dtype, tuple([Symbol() if n is None else n for n in fact.shape]))


def from_type(type_: TensorType) -> Fact:
    """Each named dim gets a symbol of its own, since dims that share a name may differ in size."""
    if type_.keys:
        return Fact(holder="sequence", item=UNKNOWN)
    shape: Shape = type_.shape
    if shape and str in map(type, shape):
        shape = tuple(n if not isinstance(n, str) else None if type_.sequence else Symbol(n) for n in shape)
    fact = Fact(type_.dtype, shape)
    fact = Fact(holder="sequence", item=fact) if type_.sequence else fact
    return Fact(holder="optional", item=fact) if type_.optional else fact


def fact_of(value: Any, role: str = "array") -> Any:
    """What a rule is told of an operand in a run."""
    if not hasattr(value, "shape"):
        return None if value is None else UNKNOWN
    values = tuple(value.ravel().tolist()) if role == "static" and value.size <= MOST_VALUES else None
    return Fact(dtype_name(value.dtype), tuple(n if type(n) is int else None for n in value.shape), values)


def to_type(fact: Fact) -> TensorType:
    if fact.holder:
        item = to_type(fact.item or UNKNOWN)
        sequence, optional = item.sequence or fact.holder == "sequence", item.optional or fact.holder == "optional"
        return TensorType(item.shape, item.dtype, sequence, optional)
    if fact.shape is None:
        return TensorType(None, fact.dtype)
    dims: list[Dim] = [n.name if type(n) is Symbol else n for n in fact.shape]
    return TensorType(tuple(dims), fact.dtype)
