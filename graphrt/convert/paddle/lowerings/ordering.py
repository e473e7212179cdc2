"""Sorts, running extremes, medians and modes."""

from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.registry import DType, Ints, lowers
from graphrt.ir import Builder


@lowers("argsort", "argsort -> Out, Indices")
def argsort(
    s: BlockBuilder, x: Var, *, axis: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Var, ...]:
    """Our sort is always stable."""
    return s.ops("sort", x, axis=axis, descending=descending, outputs=2)


@lowers("topk", "top_k(X, K|k) -> Out, Indices", "top_k_v2(X, K|k) -> Out, Indices")
def topk(
    s: BlockBuilder, x: Var, k: Var, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Var, ...]:
    """Without `sorted`, any order is right."""
    return s.ops("top_k", x, k, axis=axis, largest=largest, outputs=2)


@lowers("kthvalue", "kthvalue -> Out, Indices")
def kthvalue(s: BlockBuilder, x: Var, *, k: int = 1, axis: int = -1, keepdim: bool = False) -> tuple[Var, ...]:
    ordered = s.ops("sort", x, axis=axis, outputs=2)
    return tuple(s.op("gather", part, [k - 1] if keepdim else k - 1, axis=axis) for part in ordered)


@lowers("median")
def median(
    s: BlockBuilder, x: Var, axis: Ints, *, keepdim: bool = False, mode: Literal["avg", "min"] = "avg"
) -> tuple[Var, Var | None]:
    """Without an axis, of all the elements. A NaN among them is the result."""
    (along,) = s.ints(axis, "axis") or [0]
    rows = s.reshape(x, -1) if s.is_empty(axis) else x
    ordered, order = s.ops("sort", rows, axis=along, outputs=2)
    low, high = (s.math("div", s.math("sub", s.dim(rows, along), n), 2) for n in (1, 0))

    def at(values: Var, index: Var) -> Var:
        return s.op("gather", values, index, axis=along)

    def shaped(y: Var) -> Var:
        kept = range(s.rank(x)) if s.is_empty(axis) else [along]
        return s.op("unsqueeze", y, list(kept)) if keepdim else y

    middle, last = at(ordered, low), at(ordered, s.constant(-1))
    if mode == "avg":
        middle = s.math("div", s.op("add", middle, at(ordered, high)), 2)
    has_nan, first_nan = s.op("isnan", last), s.op("argmax", s.op("isnan", rows), axis=along)
    place = shaped(s.op("where", has_nan, first_nan, at(order, low))) if mode == "min" else None
    return shaped(s.op("where", has_nan, last, middle)), place


@lowers("nanmedian")
def nanmedian(s: BlockBuilder, x: Var, axis: Ints, *, keepdim: bool = True, mode: Literal["avg", "min"] = "avg") -> Var:
    """Only the values are computed, not their positions."""
    axes = sorted({along % s.rank(x) for along in s.ints(axis, "axis")}) or list(range(s.rank(x)))
    others = [along for along in range(s.rank(x)) if along not in axes]
    rows = s.op("flatten", s.op("transpose", x, perm=others + axes), start=len(others))
    ordered = s.ops("sort", rows, outputs=2)[0]  # NaN comes last.
    count = s.op("reduce_sum", s.cast(s.op("equal", rows, rows), "int64"), [-1], keepdims=True)
    low, high = (s.op("gather_elements", ordered, s.math("div", s.math("sub", count, n), 2), axis=-1) for n in (1, 0))
    middle = s.op("squeeze", low if mode == "min" else s.math("div", s.op("add", low, high), 2), [-1])
    return s.op("unsqueeze", middle, axes) if keepdim else middle


def _running(s: BlockBuilder, kind: str, x: Var, axis: int) -> Var:
    """The "maximum" or "minimum" so far along `axis`, without a gradient. Each round looks twice as far back."""
    b = Builder()
    _, again, best, reach, places = (b.input(name) for name in ("round", "again", "best", "reach", "places"))
    earlier = b.op("gather", best, b.op("maximum", b.op("sub", places, reach), 0), axis=axis)
    for index, value in enumerate((again, b.op(kind, best, earlier), b.op("add", reach, reach))):
        b.output(str(index), value)
    rounds = s.op("reduce_sum", s.cast(s.op("less", [1 << n for n in range(31)], s.dim(x, axis)), "int64"))
    state = s.op("stop_gradient", x), 1
    return s.ops("loop", rounds, None, *state, count_to(s, s.dim(x, axis)), body=b.build(), carried=2, outputs=2)[0]


def _places(s: BlockBuilder, x: Var, axis: int, rank: int) -> Var:
    return s.reshape(count_to(s, s.dim(x, axis)), -1, [1] * (rank - 1 - axis % rank))


@lowers("cummax cummin", "cummax(x) -> out, indices", "cummin(x) -> out, indices")
def running_extreme(s: BlockBuilder, x: Var, *, axis: int = -1, dtype: DType = "int64") -> tuple[Var, Var]:
    """Of equal values the last counts. A NaN beats every number."""
    rows, rank = (x, s.rank(x)) if s.rank(x) else (s.reshape(x, 1), 1)
    best = _running(s, "maximum" if s.node.type == "cummax" else "minimum", rows, axis)
    is_record = s.op("logical_or", s.op("equal", rows, best), s.op("not_equal", rows, rows))
    places = _running(s, "maximum", s.op("where", is_record, _places(s, rows, axis, rank), 0), axis)
    values = s.op("gather_elements", rows, places, axis=axis)
    return s.reshape(values, s.dims(x)), s.reshape(s.cast(places, dtype), s.dims(x))


@lowers("mode", "mode -> Out, Indices")
def mode(s: BlockBuilder, x: Var, *, axis: int = -1, keepdim: bool = False) -> tuple[Var, ...]:
    """The smallest of the most frequent values, and where it occurs last."""
    if not s.rank(x):
        return x, s.constant(0)
    (ordered, order), places = s.ops("sort", x, axis=axis, outputs=2), _places(s, x, axis, s.rank(x))
    starts_run = s.op("not_equal", ordered, s.op("roll", ordered, [1], axes=[axis]))
    lengths = s.op("sub", places, _running(s, "maximum", s.op("where", starts_run, places, 0), axis))
    longest = s.op("argmax", lengths, axis=axis, keepdims=True)
    found = [s.op("gather_elements", part, longest, axis=axis) for part in (ordered, order)]
    return tuple(part if keepdim else s.scalar_as_declared(s.op("squeeze", part, [axis])) for part in found)
