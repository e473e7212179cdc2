"""What is known about one value, and the table of rules that say what follows for an op's results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from graphrt.ir import Dim, TensorType
from graphrt.ir.sizes import Size, Symbol, stretched

MOST_VALUES = 64
"""The elements of a larger tensor are not followed."""

Shape = Any
"""A tuple of sizes, or None if even the rank is open."""
F = TypeVar("F", bound=Callable[..., Any])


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


UNKNOWN = Fact()

RULES: dict[str, Callable[..., Any]] = {}


def rule(*kinds: str) -> Callable[[F], F]:
    """Register the rule for the ops `kinds`, or for the op that the function is named after.

    It gets a fact for each operand, or None for an omitted one, and all attributes. It gives a fact for each result,
    in which a size may be None. Where the op itself would fail, the rule may say anything, or raise.
    """

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(kinds or [function.__name__.rstrip("_")], function))
        return function

    return register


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


def dim(x: Fact, axis: int) -> Size:
    return None if x.shape is None else x.shape[axis]


def single(x: Fact) -> Any:
    """The only element of `x`, or None."""
    return x.values[0] if x.values and len(x.values) == 1 else None


def broadcast(a: Shape, b: Shape) -> Shape:
    if a is None or b is None:
        return None
    if not b or a == b:
        return a
    if len(a) < len(b):
        a, b = b, a
    extra = len(a) - len(b)
    return (*a[:extra], *map(stretched, a[extra:], b))


def widened(dtype: str | None) -> str | None:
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


def to_type(fact: Fact) -> TensorType:
    if fact.holder:
        item = to_type(fact.item or UNKNOWN)
        sequence, optional = item.sequence or fact.holder == "sequence", item.optional or fact.holder == "optional"
        return TensorType(item.shape, item.dtype, sequence, optional)
    if fact.shape is None:
        return TensorType(None, fact.dtype)
    dims: list[Dim] = [n.name if type(n) is Symbol else n for n in fact.shape]
    return TensorType(tuple(dims), fact.dtype)
