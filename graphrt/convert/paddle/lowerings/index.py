"""Gathers, scatters, embeddings and searches."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.lowerings.shape import broadcast_tensors
from graphrt.convert.paddle.registry import DType, Ints, Vars, lowers
from graphrt.ir import is_inexact


@lowers("gather", "gather(X, Index, Axis|axis)")
def gather(s: BlockBuilder, x: Var, index: Var, axis: Var | None = None, *, overwrite: bool = True) -> Var:
    """`index` may be a column. `overwrite` concerns only Paddle 1's gradient."""
    index = s.reshape(index, -1) if s.rank(index) == 2 else index
    return s.op("gather", x, index, axis=0 if axis is None else s.number(axis, "axis"))


@lowers("index_select", "index_select(X, Index, axis=dim)")
def index_select(s: BlockBuilder, x: Var, index: Var, *, axis: int = 0) -> Var:
    return s.op("gather", x, s.reshape(index, -1), axis=axis)


@lowers("gather_nd", "gather_nd(X, Index)")
def gather_nd(s: BlockBuilder, x: Var, index: Var) -> Var:
    return s.scalar_as_declared(s.op("gather_nd", x, index))


@lowers("index_sample", "index_sample(X, Index)")
def index_sample(s: BlockBuilder, x: Var, index: Var) -> Var:
    return s.op("gather_elements", x, index, axis=1)


@lowers("multiplex", "multiplex(X, Ids)")
def multiplex(s: BlockBuilder, choices: Vars, index: Var) -> Var:
    """Each row comes from the choice that `index` names."""
    return s.op("gather_nd", s.op("stack", *choices, axis=1), s.reshape(index, -1, 1), batch_dims=1)


@lowers("take_along_axis", "take_along_axis(Input, Index, axis=Axis) -> Result")
def take_along_axis(s: BlockBuilder, x: Var, indices: Var, *, axis: int) -> Var:
    return s.op("gather_elements", x, indices, axis=axis)


@lowers("embedding", "lookup_table_v2(Ids, W)")
def embedding(s: BlockBuilder, ids: Var, table: Var, *, padding_idx: int = -1) -> Var:
    rows = s.op("gather", table, ids)
    if padding_idx == -1:
        return rows
    return s.op("where", s.op("unsqueeze", s.math("equal", ids, padding_idx), [-1]), s.like(0, table), rows)


@lowers("", "lookup_table(Ids, W)")
def embedding_of_column(s: BlockBuilder, ids: Var, table: Var, *, padding_idx: int = -1) -> Var:
    return embedding(s, s.op("squeeze", ids, [-1]), table, padding_idx=padding_idx)


@lowers("scatter", "scatter(X, Ids, Updates)")
def scatter(s: BlockBuilder, x: Var, index: Var, updates: Var, *, overwrite: bool = True) -> Var:
    """Without `overwrite`, a row becomes the sum of its updates. Updates beyond the last index are ignored."""
    rows = s.reshape(index, -1, 1)
    if s.rank(updates) < s.rank(x):
        updates = s.op("unsqueeze", updates, [0])
    updates = s.op("slice", updates, [0], s.dims(rows, 0, 1))
    if overwrite:
        return s.op("scatter_nd", x, rows, updates)
    return s.op("scatter_nd", s.op("scatter_nd", x, rows, s.like(0, x)), rows, updates, reduction="add")


@lowers("scatter_nd_add", "scatter_nd_add(X, Index, Updates)")
def scatter_nd_add(s: BlockBuilder, x: Var, index: Var, updates: Var) -> Var:
    return s.op("scatter_nd", x, index, updates, reduction="add")


@lowers("index_add", "index_add(X, Index, AddValue)")
def index_add(s: BlockBuilder, x: Var, index: Var, addend: Var, *, axis: int = 0) -> Var:
    places = s.op("expand", s.reshape(index, -1, [1] * (s.rank(x) - 1 - axis % s.rank(x))), s.dims(addend))
    return s.op("scatter_elements", x, places, addend, axis=axis, reduction="add")


@lowers(
    "put_along_axis",
    "put_along_axis(Input, Index, Value, axis=Axis, reduce=Reduce, include_self=Include_self) -> Result",
)
def put_along_axis(
    s: BlockBuilder,
    x: Var,
    indices: Var,
    values: Var,
    *,
    axis: int,
    reduce: Literal["assign", "add", "mul", "multiply", "amax", "amin", "mean"] = "assign",
    include_self: bool = True,
) -> Var:
    def put(into: Var, updates: Var, reduction: str = "none") -> Var:
        return s.op("scatter_elements", into, indices, updates, axis=axis, reduction=reduction)

    divide = "div" if s.is_legacy or is_inexact(s.dtype(x)) else "floor_div"  # Paddle 2 rounds toward zero.
    values = s.op("slice", values, [0] * s.rank(indices), s.dims(indices))
    if reduce == "assign":
        return put(x, values)
    reduction = {"multiply": "mul", "amax": "max", "amin": "min", "mean": "add"}.get(reduce, reduce)
    if not include_self:
        x = put(x, values if reduction in ("max", "min") else s.like(int(reduction == "mul"), x))
    if reduce != "mean":
        return put(x, values, reduction)
    counts = put(s.op("expand", s.like(int(include_self), x), s.dims(x)), s.like(1, x), "add")
    return s.op(divide, put(x, values, "add"), s.math("maximum", counts, 1))


@lowers("index_put", "index_put(x, indices, value) -> out")
def index_put(s: BlockBuilder, x: Var, indices: Vars, value: Var, *, accumulate: bool = False) -> Var:
    if len(indices) == 1 and s.dtype(indices[0]) == "bool" and s.shape(value) in ((), (1,)):  # No shape from data.
        mask = s.reshape(indices[0], s.dims(indices[0]), [1] * (s.rank(x) - s.rank(indices[0])))
        return s.op("where", mask, s.op("add", x, value) if accumulate else value, x)
    columns: list[Var] = []
    for index in indices:
        is_mask = s.dtype(index) == "bool"
        columns += s.ops("unstack", s.op("nonzero", index), outputs=s.rank(index)) if is_mask else [index]
    places = s.op("stack", *broadcast_tensors(s, [s.cast(column, "int64") for column in columns]), axis=-1)
    return s.op("scatter_nd", x, places, value, reduction="add" if accumulate else "none")


@lowers("nonzero", "where_index(Condition)")
def nonzero(s: BlockBuilder, x: Var) -> Var:
    return s.op("transpose", s.op("nonzero", x))


@lowers("masked_select", "masked_select(X, Mask) -> Y")
def masked_select(s: BlockBuilder, x: Var, mask: Var) -> Var:
    x, mask = (s.reshape(part, -1) for part in broadcast_tensors(s, [x, mask]))
    return s.op("gather", x, s.reshape(s.op("nonzero", mask), -1))


@lowers("unique", "unique -> Out, Indices, Index, Counts")
def unique(
    s: BlockBuilder,
    x: Var,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Sequence[int] = (),
    dtype: DType = "int64",
    is_sorted: bool = False,
) -> tuple[Var, ...]:
    """Results that are not asked for are not read either. PIR always sorts."""
    x = x if axis else s.reshape(x, -1)
    along = axis[0] if axis else 0
    found = s.ops("unique", x, axis=along if axis else None, sorted=is_sorted or not s.is_legacy, outputs=3)
    return s.op("gather", x, found[0], axis=along), *(s.cast(part, dtype) for part in found)


@lowers("searchsorted", "searchsorted(SortedSequence, Values)")
def searchsorted(s: BlockBuilder, ordered: Var, values: Var, *, out_int32: bool = False, right: bool = False) -> Var:
    columns = s.op("unsqueeze", s.op("cast_like", values, ordered), [-1])
    rows = ordered if s.rank(ordered) == 1 else s.op("unsqueeze", ordered, [-2])
    passed = s.op("less_equal" if right else "less", rows, columns)
    return s.op("reduce_sum", s.cast(passed, "int32" if out_int32 else "int64"), [-1])


@lowers("gather_tree", "gather_tree(Ids, Parents)")
def gather_tree(s: BlockBuilder, ids: Var, parents: Var) -> Var:
    return s.op("trace_beams", ids, parents)


@lowers("viterbi_decode", "viterbi_decode(Input, Transition, Length) -> Scores, Path")
def viterbi_decode(
    s: BlockBuilder, emissions: Var, transitions: Var, lengths: Var, *, include_bos_eos_tag: bool = True
) -> tuple[Var, Var]:
    scores, paths = s.ops("viterbi", emissions, transitions, lengths, bounded=include_bos_eos_tag, outputs=2)
    return scores, s.op("slice", paths, [0], s.op("reduce_max", lengths), [1])


@lowers("bincount", "bincount(X, Weights, minlength)")
def bincount(s: BlockBuilder, x: Var, weights: Var | None, minlength: Ints) -> Var:
    size = s.op("maximum", s.math("add", s.vector(s.op("reduce_max", x)), 1), minlength)
    amounts = (
        s.constant(1) if weights is None else s.cast(weights, "float32" if s.dtype(weights) == "float32" else "float64")
    )
    return s.op("scatter_nd", s.op("expand", s.like(0, amounts), size), s.reshape(x, -1, 1), amounts, reduction="add")


@lowers("unique_consecutive", "unique_consecutive -> Out, Index, Counts")
def unique_consecutive(
    s: BlockBuilder,
    x: Var,
    *,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Sequence[int] = (),
    dtype: DType = "int64",
) -> tuple[Var, Var, Var]:
    x, along, rank = (x, axis[0] % s.rank(x), s.rank(x)) if axis else (s.reshape(x, -1), 0, 1)
    others = [other for other in range(rank) if other != along]
    changes = s.op("reduce_any", s.op("not_equal", x, s.op("roll", x, [1], axes=[along])), others, empty_axes="none")
    is_first = s.op("logical_or", changes, s.math("equal", count_to(s, s.dim(x, along)), 0))
    firsts = s.reshape(s.op("nonzero", is_first), -1)
    counts = s.op(
        "sub",
        s.op("gather", s.vector(firsts, s.dim(x, along)), s.math("add", count_to(s, s.dim(firsts, 0)), 1)),
        firsts,
    )
    runs = s.math("sub", s.op("cumsum", s.cast(is_first, dtype), 0), 1)
    return s.op("gather", x, firsts, axis=along), runs, s.cast(counts, dtype)


@lowers("shard_index", "shard_index")
def shard_index(s: BlockBuilder, x: Var, *, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1) -> Var:
    size = -(-index_num // nshards)
    is_own = s.math("equal", s.math("floor_div", x, size), shard_id)
    return s.op("where", is_own, s.math("mod", x, size), s.like(ignore_value, x))
