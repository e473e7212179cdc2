"""Gathers, scatters and searches."""

from typing import Any, Literal

import numpy as np

from graphrt.convert.onnx.registry import Node, lowers
from graphrt.errors import GraphrtError
from graphrt.kernels.base import Ints

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@lowers("Gather")
def gather(node: Node, x: str, indices: str, *, axis: int = 0) -> str:
    return node.b.op("gather", x, indices, axis=axis)


@lowers("GatherElements")
def gather_elements(node: Node, x: str, indices: str, *, axis: int = 0) -> str:
    return node.b.op("gather_elements", x, indices, axis=axis)


@lowers("GatherND")
def gather_nd(node: Node, x: str, indices: str, *, batch_dims: int = 0) -> str:
    return node.b.op("gather_nd", x, indices, batch_dims=batch_dims)


@lowers("Scatter", "ScatterElements")
def scatter(node: Node, x: str, indices: str, updates: str, *, axis: int = 0, reduction: Reduction = "none") -> str:
    return node.b.op("scatter_elements", x, indices, updates, axis=axis, reduction=reduction)


@lowers("ScatterND")
def scatter_nd(node: Node, x: str, indices: str, updates: str, *, reduction: Reduction = "none") -> str:
    return node.b.op("scatter_nd", x, indices, updates, reduction=reduction)


@lowers("TensorScatter")
def tensor_scatter(
    node: Node,
    cache: str,
    update: str,
    starts: str | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> str:
    return node.b.op("write_steps", cache, update, starts, axis=axis, wrap=mode == "circular")


@lowers("OneHot")
def one_hot(node: Node, indices: str, depth: str, values: str, *, axis: int = -1) -> str:
    b = node.b
    node.untrainable(indices, values)
    return b.op(
        "where", b.op("one_hot", indices, depth, axis=axis), b.op("gather", values, 1), b.op("gather", values, 0)
    )


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: str, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> str:
    return node.b.op(node.op_type.lower(), x, axis=axis, keepdims=bool(keepdims), last=bool(select_last_index))


@lowers("TopK")
def top_k_1(node: Node, x: str, *, k: int, axis: int = -1) -> tuple[str, ...]:
    return top_k(node, x, node.b.constant(k), axis=axis)


@lowers("TopK", since=10)
def top_k(node: Node, x: str, k: str, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[str, ...]:
    return node.b.ops("top_k", x, k, axis=axis, largest=bool(largest), outputs=2)  # Unsorted allows any order.


@lowers("TfIdfVectorizer")
def tf_idf(
    node: Node,
    tokens: str,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> str:
    b, counts = node.b, []
    if pool_strings:
        terms: Any = _terms(pool_strings, ngram_counts, ngram_indexes, range(min_gram_length, max_gram_length + 1))
        y = b.op("count_terms", tokens, width=max(ngram_indexes) + 1, max_skip=max_skip_count, **terms)
        return _weighted(node, y, mode, weights, ngram_indexes)
    for length, part in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        found = b.op("count_ngrams", tokens, part.reshape(-1, length), max_skip=max_skip_count)
        counts.append(b.op("affine", found, scale=int(min_gram_length <= length <= max_gram_length)))
    if sorted(ngram_indexes) != list(range(len(ngram_indexes))):
        raise GraphrtError("ngram_indexes with gaps or repeats is not supported.")
    y = b.op("gather", b.op("concat", *counts, axis=-1), np.argsort(ngram_indexes), axis=-1)
    return _weighted(node, y, mode, weights, ngram_indexes)


def _terms(pool: tuple[str, ...], starts: Ints, columns: Ints, wanted: range) -> dict[str, np.ndarray]:
    """The n-grams of the `wanted` lengths. `starts` says where those of each length begin in the pool."""
    sizes, each = np.diff([*starts, len(pool)]), np.arange(1, len(starts) + 1)
    if starts[:1] != (0,) or (sizes < 0).any() or (sizes % each).any() or (sizes // each).sum() != len(columns):
        raise GraphrtError("Its ngram_counts and ngram_indexes do not fit its pool_strings.")
    lengths = np.repeat(each, sizes // each)
    kept = (lengths >= wanted.start) & (lengths < wanted.stop)
    words = np.array(pool, object)[np.repeat(kept, lengths)]
    return {"words": words, "lengths": lengths[kept], "columns": np.array(columns, np.int64)[kept]}


def _weighted(node: Node, counts: str, mode: str, weights: tuple[float, ...], columns: Ints) -> str:
    """Each n-gram has a weight and a column."""
    y = node.b.op("sign", counts) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return y
    if len(weights) != len(columns) or len(set(columns)) != len(columns) or max(columns) >= 1 << 24:
        raise GraphrtError("Its weights need one each of ngram_indexes, which differ and are below 16,777,216.")
    factors = np.zeros(max(columns) + 1, np.float32)
    factors[list(columns)] = weights
    return node.b.op("mul", y, factors)


@lowers("NonZero")
def nonzero(node: Node, x: str) -> str:
    return node.b.op("nonzero", x)


@lowers("Compress")
def compress(node: Node, x: str, condition: str, *, axis: int | None = None) -> str:
    b = node.b
    positions = b.op("squeeze", b.op("nonzero", condition), [0])
    return b.op("gather", b.op("flatten", x) if axis is None else x, positions, axis=axis or 0)


@lowers("Unique")
def unique(node: Node, x: str, *, axis: int | None = None, sorted: int = 1) -> tuple[str, ...]:
    b = node.b
    first, inverse, counts = b.ops("unique", x, axis=axis, sorted=bool(sorted), outputs=3)
    return b.op("gather", b.op("flatten", x) if axis is None else x, first, axis=axis or 0), first, inverse, counts
