"""Attention over a cache, rotary embeddings, and the cache's growth."""

import functools
import math
from typing import Any

import numpy as np

from graphrt.cpu.direct.binding import Call, Operand
from graphrt.kernels.table import native_kernel
from graphrt.native import kernels

_FAR = 2**33 - 4  # No key is further from a query.
_SEEN, _UNSEEN = np.float32(0), np.float32(-np.inf)


@native_kernel("attention")
def attention(
    *_: Operand,
    heads: int | None,
    scale: float | None,
    before: int | None,
    after: int | None,
    softcap: float,
    **__: Any,
) -> Call:
    window = (_FAR if keys is None else min(keys, _FAR) for keys in (before, after))
    run = kernels.CachedAttention(heads or 0, math.nan if scale is None else scale, *window, softcap).run

    def call(
        q: Any, k: Any, v: Any, mask: Any = None, offset: Any = None, lengths: Any = None, sink: Any = None
    ) -> Any:
        selects = mask is not None and mask.dtype == bool
        if sink is not None and sink.size == 1 and (count := q.shape[1] if q.ndim == 4 else heads):
            sink = np.full(count, sink.item(), sink.dtype)
        return run(q, k, v, np.where(mask, _SEEN, _UNSEEN) if selects else mask, offset, lengths, sink, selects)

    return call


@native_kernel("rotary_embedding")
def rotary_embedding(*_: Operand, heads: int | None, size: int | None, interleaved: bool) -> Call | None:
    return None if size == 0 else functools.partial(kernels.rotary_embedding, heads or 0, size or 0, interleaved)


@native_kernel("_rotate_halves")
def rotate_halves(*_: Operand) -> Call:
    return kernels.rotate_halves


@native_kernel("extend_cache")
def extend_cache(*_: Operand) -> Call:
    def call(past: np.ndarray | None, new: np.ndarray, starts: np.ndarray, length: np.ndarray) -> Any:
        if past is not None and not past.size and past.shape == (*new.shape[:2], 0, *new.shape[3:]):
            past = None
        return kernels.extend_cache(past, new, starts, int(length.item()))

    return call


@native_kernel("_grow_cache")
def grow_cache(*_: Operand) -> Call:
    """It writes into a `room` that the caller has lent. That is what keeps the new steps for the next run."""

    def call(room: np.ndarray, new: np.ndarray, starts: np.ndarray, length: np.ndarray) -> Any:
        time, places = new.shape[2], starts.ravel().tolist()
        fits = new.shape == (*room.shape[:2], time, *room.shape[3:]) and max(places) + time <= room.shape[2]
        if not (room.flags.writeable and fits) or min(places) < 0:
            return NotImplemented
        if len(places) == 1:
            room[:, :, places[0] : places[0] + time] = new
        else:
            for cache, rows, start in zip(room, new, places, strict=True):
                cache[:, start : start + time] = rows
        grown = room[:, :, : length.item()]
        return grown if room.dtype == new.dtype else grown.astype(new.dtype)

    return call
