"""Lanes: the axes along which an op can take several samples at once. An op's `batch` rule lists its own."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphrt.ir.facts import Fact, Shape
from graphrt.ir.inference import MISFITS
from graphrt.ir.schema import SIGNATURES, Call, Rule


class Lane(NamedTuple):
    """If samples are joined along these axes and share the other operands, each result is their results joined."""

    operands: Mapping[int, int]  # An operand's place -> its axis.
    results: int | tuple[int, ...]  # One axis for all, or one for each.
    stretches: Collection[int] = ()  # The operands that broadcast along it, so that one of size 1 may be shared.
    restates: tuple[int, int] | None = None  # An operand and its element, which state the size of the axis.

    def result(self, index: int) -> int:
        return self.results if isinstance(self.results, int) else self.results[index]


def lanes_of(op: Call, operands: Sequence[Fact | None]) -> list[Lane]:
    """The op's lanes for such operands, without omitted ones. An elementwise op needs no rule."""
    signature = SIGNATURES[op.kind]
    try:
        if signature.batch:
            found = list(signature.ask(signature.batch, operands, op.attrs))
        elif signature.elementwise:
            shapes = {at: x.shape for at in signature.places(True, len(operands)) if (x := operands[at])}
            found = broadcasting(shapes, op.attrs.get("axis", -1))
        else:
            return []
    except MISFITS:
        return []
    ranks = {at: len(x.shape or ()) for at, x in enumerate(operands) if x}
    found = [lane._replace(operands={at: n for at, n in lane.operands.items() if at in ranks}) for lane in found]
    return [lane for lane in found if all(0 <= axis < ranks[at] for at, axis in lane.operands.items())]


def rows(*places: int) -> Rule:
    """The rule of an op that has a batch on the first axis of these operands, and of all its results."""
    return lambda: [Lane(dict.fromkeys(places, 0), 0)]


def apart(x: Fact, touched: Iterable[int] = (), places: Iterable[int] = (0,), removed: bool = False) -> list[Lane]:
    """Every axis of operands like `x` but those `touched`, which the results lack if they are `removed`."""
    axes = range(len(x.shape))
    gone = {axes[axis] for axis in touched}
    return [
        Lane(dict.fromkeys(places, axis), axis - removed * sum(other < axis for other in gone))
        for axis in axes
        if axis not in gone
    ]


def widening(x: Fact, added: Collection[int], places: Iterable[int] = (0,)) -> list[Lane]:
    """Every axis of operands like `x`, for results that also have the axes `added`."""
    axes = range(len(x.shape) + len(added))
    kept = sorted(set(axes) - {axes[axis] for axis in added})
    return [Lane(dict.fromkeys(places, own), axis) for own, axis in enumerate(kept)]


def beside_axis(x: Fact, *, axis: int) -> list[Lane]:
    """The rule of an op that works along `axis` of its first operand, and keeps the rank."""
    return apart(x, [axis])


def broadcasting(shapes: Mapping[int, Shape], start: int = -1) -> list[Lane]:
    """Shapes of a lower rank start at the axis `start`, or with -1 they end with the others."""
    rank = max(map(len, shapes.values()))
    if start > 0 and all(len(shape) == rank for shape in shapes.values()):
        return []
    spans = {at: (rank - len(s) if start == -1 or len(s) == rank else start, len(s)) for at, s in shapes.items()}
    return [
        Lane({at: axis - first for at, (first, n) in spans.items() if 0 <= axis - first < n}, axis, tuple(shapes))
        for axis in range(rank)
    ]
