"""Rules for trees, categories, maps, strings and pictures."""

from typing import Any

from graphrt.ir import Tensor
from graphrt.ir.facts import UNKNOWN, Fact, broadcast, dim, inserted, rule, with_dim


@rule()
def as_float(x: Fact) -> Fact:
    return Fact(x.dtype and ("float64" if x.dtype == "float64" else "float32"), x.shape)


@rule()
def tree_ensemble(x: Fact, *, bias: Tensor, dtype: str | None, **_: Any) -> Fact:
    return Fact(dtype or x.dtype, (dim(x, 0), *bias.shape))


@rule()
def find(x: Fact, **_: Any) -> Fact:
    return Fact("int64", x.shape)


@rule()
def swap_labels(x: Fact, **_: Any) -> Fact:
    return Fact(x.dtype and ("int64" if x.dtype == "string" else "string"), x.shape)


@rule()
def zip_map(scores: Fact, **_: Any) -> Fact:
    return Fact(holder="sequence", item=UNKNOWN)


@rule()
def look_up(keys: Fact, values: Fact, *, wanted: Tensor) -> Fact:
    return Fact(values.dtype, wanted.shape)


@rule()
def squared_distances(x: Fact, y: Fact) -> Fact:
    return Fact(x.dtype, (dim(x, 0), dim(y, 0)))


@rule()
def couple_pairs(wins: Fact, *, classes: int) -> Fact:
    return Fact(wins.dtype, (dim(wins, 0), classes))


@rule()
def string_concat(x: Fact, y: Fact) -> Fact:
    return Fact("string", broadcast(x.shape, y.shape))


@rule()
def string_split(x: Fact, **_: Any) -> tuple[Fact, Fact]:
    return tokenize(x), Fact("int64", x.shape)


@rule()
def full_match(x: Fact, **_: Any) -> Fact:
    return Fact("bool", x.shape)


@rule()
def normalize_strings(x: Fact, **_: Any) -> Fact:
    return Fact("string", with_dim(x.shape, -1, None))


@rule()
def tokenize(x: Fact, **_: Any) -> Fact:
    return Fact("string", inserted(x.shape, -1, None))


@rule()
def count_terms(tokens: Fact, *, width: int, **_: Any) -> Fact:
    return Fact("float32", with_dim(tokens.shape, -1, width))


@rule()
def murmur_hash(x: Fact, *, dtype: str, **_: Any) -> Fact:
    return Fact(dtype, x.shape)


@rule()
def decode_image(data: Fact, *, channels: str) -> Fact:
    return Fact("uint8", (None, None, 1 if channels == "grey" else 3))
