"""Attention and what goes with it: heads, masks, caches and rotary embeddings.

A tensor of rank 4 is [batch, heads, time, width]. One of rank 3 is [batch, time, heads * width].
"""

import functools
from typing import Any, Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir.facts import Fact, Shape, broadcast, like_first, with_dim
from graphrt.ir.lanes import Lane, rows
from graphrt.ir.sizes import product, quotient
from graphrt.kernels.arrays import ON_NUMPY, lax, on_accelerators, vmap, xp
from graphrt.kernels.base import Array, Shaped, Static
from graphrt.kernels.checks import require
from graphrt.kernels.layers.half_attention import fits_half_attention, half_attention
from graphrt.kernels.operands import widened
from graphrt.kernels.table import op


def _split_heads_type(x: Fact, *, heads: int | None) -> Fact:
    if x.shape is None or len(x.shape) == 4:
        return Fact(x.dtype, x.shape or (None,) * 4)
    return Fact(x.dtype, (x.shape[0], heads, x.shape[1], quotient(x.shape[2:], [heads])))


@op(moves=True, types=_split_heads_type, batch=rows(0))
def split_heads(x: Array, *, heads: int | None = None) -> Array:
    """`x` in its rank-4 form."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise GraphrtError(f"A tensor of shape {x.shape} does not split into {heads} attention heads.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _projection_bias_type(x: Fact, bias: Fact) -> Fact:
    if x.shape is not None and len(x.shape) != 3:
        return Fact(x.dtype, x.shape)
    return Fact(x.dtype if x.dtype == bias.dtype else None, broadcast(x.shape, bias.shape))


@op(types=_projection_bias_type, batch=lambda x, bias: [Lane({0: 0}, 0)] if len(bias.shape) < 3 else [])
def projection_bias(x: Array, bias: Array) -> Array:
    """Add `bias` to a projection of rank 3. One of rank 4 comes from a cache, and has its bias already."""
    return x + bias if x.ndim == 3 else x


def _attention_type(q: Fact, k: Fact, v: Fact, *, heads: int | None) -> tuple[Fact, Fact]:
    batch, count, time = _split_heads_type(q, heads=heads).shape[:3]
    shape: Shape = (batch, count, time, v.dim(3))
    if q.shape is None or len(q.shape) == 3:
        shape = q.shape and (batch, time, product((count, v.dim(3))))
    return Fact(q.dtype, shape), Fact(q.dtype, (None, count, time, k.dim(2)))


def _attention_lanes(*operands: Fact | None) -> list[Lane]:
    own = [at for at, least in ((3, 4), (4, 1), (5, 1)) if (x := operands[at]) and len(x.shape) >= least]
    return [Lane(dict.fromkeys([0, 1, 2, *own], 0), 0, own)]


@op(types=_attention_type, batch=_attention_lanes)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    offset: Array | None = None,
    lengths: Array | None = None,
    sink: Array | None = None,
    *,
    heads: int | None = None,
    scale: float | None = None,
    before: int | None = None,
    after: int | None = None,
    softcap: float = 0.0,
    scores: Literal["product", "capped", "masked", "softmax"] = "product",
) -> tuple[Array, Array]:
    """softmax(scale * q k^T + mask) v, in the form of `q`; and the scores at one stage. `k` and `v` have rank 4.

    Several query heads may share a key head. `mask` is added, or if boolean says which keys count; keys past its end,
    or past a sample's `lengths`, never count. Query i lies at key `offset` + i, and sees `before` keys before that
    and `after` keys after it (0 is causal). `sink` is one more logit per head. A query that sees no key gives zeros.
    """
    queries = widened(split_heads(q, heads=heads))
    (batch, heads, time, width), (_, groups, keys, _) = queries.shape, k.shape
    if heads % groups or k.shape[:3] != v.shape[:3] or k.shape[3] != width:
        raise GraphrtError(f"Queries {queries.shape}, keys {k.shape} and values {v.shape} do not fit together.")
    grouped = (batch, groups, heads // groups * time)
    queries = queries.reshape(*grouped, width) * (width**-0.5 if scale is None else scale)
    product = (queries @ widened(k).swapaxes(2, 3)).reshape(batch, heads, time, keys)
    capped = softcap * xp.tanh(product / softcap) if softcap > 0 else product
    masked, bias, seen = capped, None, _visible(time, keys, offset, lengths, before, after)
    if mask is not None:
        mask = mask[..., :keys]
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        if mask.dtype == bool:
            seen.append(xp.pad(mask, missing))
        else:
            bias = xp.pad(mask.astype(masked.dtype), missing, constant_values=-np.inf)
            masked = masked + bias
    for allowed in seen:
        masked = xp.where(allowed, masked, -np.inf)
    weights = _softmax(masked, sink)
    y = (weights.reshape(*grouped, keys) @ v.astype(weights.dtype)).reshape(batch, heads, time, v.shape[3])
    if not ON_NUMPY.get() and softcap <= 0 and sink is None and fits_half_attention(q, k, v):
        in_half = functools.partial(half_attention, split_heads(q, heads=heads), k, v, bias, seen, scale)
        y = on_accelerators(in_half, y.astype(q.dtype))
    stages = {"product": product, "capped": capped, "masked": masked, "softmax": weights}
    return _in_form_of(y, q), stages[scores].astype(q.dtype)


@op(types=lambda mask, keys: Fact(keys.dtype, (None, 1, None, keys.dim(2))))
def key_bias(mask: Array, keys: Shaped, *, fill: float) -> Array:
    """An additive mask for `attention`, in the dtype of `keys`: `fill` at the padding, and 0 elsewhere.

    `mask` is 1 at real keys and 0 at padding; or a vector of each sample's end, perhaps followed by each one's start,
    or by 2 * batch + 2 offsets that are not needed.
    """
    batch, _, count, _ = keys.shape
    if mask.ndim == 1:
        if len(mask) not in (sizes := (batch, 2 * batch, 3 * batch + 2)):
            raise GraphrtError(f"A mask index for {batch} samples has one of the lengths {sizes}, not {len(mask)}.")
        place = xp.arange(count)
        mask = (place < mask[:batch, None]) & (place >= (mask[batch:, None] if len(mask) == 2 * batch else 0))
    if mask.ndim > 3:
        raise GraphrtError(f"A key mask of shape {mask.shape} is not supported. It has rank 1, 2 or 3.")
    real = (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    return xp.where(xp.broadcast_to(real, (*real.shape[:3], count)), 0, fill).astype(keys.dtype)


def _extend_cache_type(past: Fact | None, new: Fact, starts: Fact, length: Fact) -> Fact:
    sizes = 0 if past is None else past.dim(2), length.single
    time = max(sizes) if all(type(n) is int for n in sizes) else None
    return Fact(new.dtype, with_dim((past or new).shape or (None,) * 4, 2, time))


@op(types=_extend_cache_type)
def extend_cache(past: Array | None, new: Array, starts: Array, length: Static) -> Array:
    """Each sample's `past` up to its start, then `new`, then zeros: as long as `past`, and at least `length`."""
    past = new[:, :, :0] if past is None else past
    size = max(past.shape[2], int(length.item()))
    require((starts >= 0) & (starts + new.shape[2] <= size), f"The new keys do not fit a cache of length {size}.")
    kept = xp.where((xp.arange(past.shape[2]) < starts[:, None])[:, None, :, None], past, 0)
    grown = xp.pad(kept, ((0, 0), (0, 0), (0, size - past.shape[2]), (0, 0)))
    return vmap(lambda cache, rows, at: lax.dynamic_update_slice_in_dim(cache, rows, at, 1))(grown, new, starts)


def _rotary_lanes(x: Fact, cos: Fact, sin: Fact, positions: Fact | None) -> list[Lane]:
    own = [1, 2] if positions is None else [3] if positions.shape != () else []
    return [Lane(dict.fromkeys([0, *own], 0), 0, own)]


@op(types=like_first, batch=_rotary_lanes)
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    heads: int | None = None,
    size: int | None = None,
    interleaved: bool = False,
) -> Array:
    """Rotate pairs among the first `size` elements of each head: neighbours if `interleaved`, else the two halves.

    `cos` and `sin` are [batch, time, size / 2], or tables with a row per position. `positions` is [batch, time], or
    gives only the first position, of all samples or of each. Without `heads`, a head is as wide as the rotation.
    """
    half = cos.shape[-1] if size is None else size // 2
    split = widened(split_heads(x, heads=heads or x.shape[-1] // (2 * half)))
    if positions is not None:
        if positions.ndim < 2:
            positions = positions.reshape(-1, 1) + xp.arange(split.shape[2], dtype=positions.dtype)
        require((positions >= 0) & (positions < len(cos)), f"A position is outside the table's {len(cos)} rows.")
        cos, sin = cos[positions], sin[positions]
    cos, sin = (table[:, None, :, :half].astype(split.dtype) for table in (cos, sin))
    turning, rest = split[..., : 2 * half], split[..., 2 * half :]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else (turning[..., :half], turning[..., half:])
    turned = xp.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(turning.shape)
    return _in_form_of(xp.concatenate([turned, rest], axis=-1), x)


def _linear_attention_type(q: Fact, k: Fact, v: Fact, state: Fact | None) -> list[Fact]:
    kept = (state or q).dtype
    return [Fact(q.dtype, (q.dim(0), q.dim(1), None)), Fact(kept, (None,) * 4), Fact(kept, (None,) * 5)]


@op(mixes_floats=True, types=_linear_attention_type, batch=rows(0, 1, 2, 3, 4, 5))
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    heads: tuple[int, int, int],
    scale: float | None = None,
    keep_states: bool = False,
) -> tuple[Array, ...]:
    """Read each query from a running sum of outer products of keys and values. All three have rank 3.

    At each step the state, [batch, value heads, key width, value width], shrinks by exp(`decay`). With `beta`, the
    value written is beta * (value - what the key reads already). `heads` counts the heads of q, k and v, but a key
    head is always as wide as a query head, so `k` may have fewer.
    Gives the output, the last state and, with `keep_states`, the state after every step.
    """

    def steps(x: Array, count: int, wanted: int = 0) -> Array:
        """[time, batch, heads, width], with each head repeated until there are `wanted`."""
        return xp.repeat(xp.moveaxis(split_heads(widened(x), heads=count), 2, 0), max(1, wanted // count), axis=2)

    key_heads = k.shape[2] * heads[0] // q.shape[2]
    queries, keys, values = steps(q, heads[0], heads[2]), steps(k, key_heads, heads[2]), steps(v, heads[2])
    shape = (*keys.shape[1:], values.shape[3])
    kept = q.dtype if state is None else state.dtype

    def step(memory: Array, row: Any) -> tuple[Array, Any]:
        query, key, value, shrink, rate = row
        if shrink is not None:
            memory = memory * xp.exp(shrink)[..., None]
        if rate is not None:
            value = rate * (value - xp.einsum("bhk,bhkv->bhv", key, memory))
        memory = memory + key[..., None] * value[..., None, :]
        read = query.reshape(*shape[:2], -1, shape[2]) @ memory
        return memory, (read.reshape(shape[0], -1), memory.astype(kept) if keep_states else None)

    shrinks = None if decay is None else steps(decay, heads[2])
    rates = None if beta is None else steps(beta, beta.shape[2])
    start = xp.zeros(shape, queries.dtype) if state is None else state.astype(queries.dtype)
    last, (reads, states) = lax.scan(step, start, (queries, keys, values, shrinks, rates))
    y = reads.swapaxes(0, 1) * (shape[2] ** -0.5 if scale is None else scale)
    return y.astype(q.dtype), last.astype(kept), *([] if states is None else [states.swapaxes(0, 1)])


def _visible(
    time: int, keys: int, offset: Array | None, lengths: Array | None, before: int | None, after: int | None
) -> list[Array]:
    """The conditions for a query to see a key, each of which broadcasts to [batch, heads, time, keys]."""
    key = xp.arange(keys)
    ahead = key - xp.arange(time)[:, None] - (0 if offset is None else offset.reshape(-1, 1, 1, 1))
    conditions = [] if lengths is None else [key < lengths.reshape(-1, 1, 1, 1)]
    if before is not None:
        conditions.append(ahead >= -before)
    if after is not None:
        conditions.append(ahead <= after)
    return conditions


def _softmax(logits: Array, sink: Array | None) -> Array:
    extra = -np.inf if sink is None else sink.astype(logits.dtype).reshape(-1, 1, 1)
    top = lax.stop_gradient(xp.maximum(logits.max(-1, keepdims=True, initial=-np.inf), extra))
    top = xp.where(top == -np.inf, 0, top)
    powers = xp.exp(logits - top)
    total = powers.sum(-1, keepdims=True) + (0 if sink is None else xp.exp(extra - top))
    return powers / xp.where(total == 0, 1, total)


def _in_form_of(y: Array, like: Array) -> Array:
    batch, heads, time, width = y.shape
    return (y if like.ndim == 4 else y.swapaxes(1, 2).reshape(batch, time, heads * width)).astype(like.dtype)
