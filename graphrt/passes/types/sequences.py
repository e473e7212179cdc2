"""Rules for sequences and optionals. A sequence's `item` says what holds for each of its tensors."""

import functools
from typing import Any

from graphrt.ir.facts import UNKNOWN, Fact, either, inserted, rule, with_dim


def _item(items: Fact) -> Fact | None:
    return items.item if items.holder == "sequence" else UNKNOWN


def _of(*items: Fact | None) -> Fact:
    known = [item for item in items if item]
    return Fact(holder="sequence", item=functools.reduce(either, known, known[0]) if known else None)


rule("sequence")(_of)


@rule("sequence_insert", "sequence_put")
def sequence_insert(items: Fact, item: Fact, position: Fact | None) -> Fact:
    return _of(_item(items), item)


@rule("sequence_erase", "sequence_slice")
def sequence_erase(items: Fact, *_: Any) -> Fact:
    return _of(_item(items))


@rule()
def sequence_at(items: Fact, position: Fact) -> Fact:
    return _item(items) or UNKNOWN


@rule()
def sequence_length(items: Fact) -> Fact:
    return Fact("int64", ())


@rule()
def sequence_concat(items: Fact, *, axis: int, new_axis: bool) -> Fact:
    item = _item(items) or UNKNOWN
    return Fact(item.dtype, (inserted if new_axis else with_dim)(item.shape, axis, None))


@rule()
def split_to_sequence(x: Fact, sizes: Fact | None, *, axis: int, keepdims: bool) -> Fact:
    dims = [None] if sizes is not None else [1] * keepdims
    return _of(Fact(x.dtype, with_dim(x.shape, axis, *dims)))


@rule()
def none() -> Fact:
    return Fact(holder="optional")


@rule()
def has_value(optional: Fact) -> Fact:
    return Fact("bool", ())


@rule()
def unwrap(optional: Fact) -> Fact:
    return optional.item or UNKNOWN if optional.holder == "optional" else optional
