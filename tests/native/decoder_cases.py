"""Families of random cases for what decoders are made of. `cases` describes `c`."""

import numpy as np

from graphrt.kernels.quantized.gguf import _BYTES


def _bytes(c, shape):
    """Any, or only the extreme ones, whose products would saturate a 16-bit sum."""
    shape = c.values(shape).shape
    codes = c.rng.choice([0, 255], shape) if c.flip(0.2) else c.rng.integers(0, 256, shape)
    array = c.laid_out(codes.astype(np.uint8))
    return c.given(array) if c.flip(0.05) else c.b.constant(array)


def _on_a_grid(c, shape, block):
    """Values whose rounding by block cannot fall the other way: each block has 127 steps, and none is near a half."""
    steps = np.clip(np.rint(c.values(shape) * 60), -126, 126)
    if steps.ndim:
        steps = np.where(c.flip(0.2), np.full_like(steps, 126), steps) + c.rng.uniform(-0.4, 0.4, steps.shape)
        steps[..., ::block] = 127
        steps *= c.rng.uniform(0.5, 2, steps.shape[-1]).repeat(block)[: steps.shape[-1]] / 60
    return c.given(c.laid_out(np.asarray(steps, np.float32)))


def block_matmul(c):
    rows, depth, columns = [c.size(3), c.pick(1, c.size(110))][c.pick(0, 1, 1) :], c.size(700), c.size(500)
    bits, block, rounds = c.pick(4, 4, 8), c.pick(16, 32, 32, 48, 64, 256), c.flip()
    blocks = -(-depth // block)
    codes = _bytes(c, c.pick([columns, blocks, block * bits // 8], [columns, -(-depth * bits // 8)]))
    scales = c.weight(c.pick([columns * blocks], [columns, blocks]), 0.05, scale=2.0**-bits * depth**-0.5)
    packed, plain = (
        _bytes(c, [columns, -(-blocks * bits // 8)]),
        c.weight([columns, blocks], 0.05, scale=2 ** (bits - 1)),
    )
    x = _on_a_grid(c, [*rows, depth], block) if rounds else c.input([*rows, depth])
    layout = {"rows": columns, "columns": depth, "bits": bits, "block_size": block, "rounds": rounds}
    return c.steps(c.b.op("_block_matmul", x, codes, scales, c.pick(None, packed, plain), **layout), [*rows, columns])


def gguf_blocks(rng, format, count):
    """Random bytes, but for the scales, which are small and finite."""
    blocks = rng.integers(0, 256, (count, _BYTES[format])).astype(np.uint8)
    if format == "mxfp4":
        blocks[:, 0] = rng.integers(118, 123, count)
    else:
        at = {"q2_k": 80, "q3_k": 108, "q6_k": 208}.get(format, 0)
        blocks[:, at + 1 : at + 4 : 2] &= 0x8F if format.endswith("_k") else 0x9B
    return blocks.reshape(-1)


def gguf_matmul(c):
    format, rows, columns = c.pick(*_BYTES), [c.size(2), c.pick(1, c.size(110))][c.pick(0, 1) :], c.size(200)
    count, numbers = c.size(4), 256 if format.endswith("_k") else 32
    data, shape = c.laid_out(gguf_blocks(c.rng, format, columns * count)), (c.number(columns, columns), count * numbers)
    y = c.b.op("_gguf_matmul", c.input([*rows, shape[1]]), data, format=format, shape=shape)
    return c.steps(y, [*rows, columns], 2)


def one_row(c):
    depth, columns = 200 + c.size(300), 330 + c.size(900)
    return c.steps(c.b.op("matmul", c.input([1, depth], scale=depth**-0.5), c.weight([depth, columns])), [1, columns])


def _counts(c, batch, low, high):
    return c.given(np.array(c.numbers(batch, low, high)).astype(c.pick("int64", "int64", "int32")))


def _heads(c, batch, heads, time, width):
    return c.input(c.pick([batch, heads, time, width], [batch, time, heads * width]))


def _cache(c, shape):
    """A single query reads a cache where it lies, if its rows are dense."""
    return c.input(shape) if c.flip(0.3) else c.given(np.ascontiguousarray(c.values(shape)))


def cached_attention(c):
    batch, groups, time, keys = c.size(3), c.size(3), c.pick(1, c.size(70)), c.size(200)
    heads, width, mask = groups * c.size(4), c.size(140), None
    q = _heads(c, batch, heads, time, width)
    k, v = (_cache(c, [batch, groups, keys, n]) for n in (width, c.pick(width, c.size(140))))
    if c.flip():
        mask = c.values(
            [*[c.pick(n, 1) for n in (batch, heads, time)][c.pick(0, 0, 2, 3) :], c.pick(keys, c.size(220))]
        )
        mask[mask < -1] = c.pick(-np.inf, -30)
        mask = c.given(c.pick(mask, mask > 0))
    offset, lengths = (c.pick(None, _counts(c, c.pick(1, batch), low, keys + 3)) for low in (-3, 0))
    sink = c.pick(None, None, c.given(np.ascontiguousarray(c.values([c.pick(1, heads)]))))
    attrs = {"before": c.pick(None, c.number(0, 50)), "after": c.pick(None, 0, 0, c.number(0, 9))}
    attrs |= {"scale": c.pick(None, 0.11), "softcap": c.pick(0.0, 0.0, 1.5), "heads": heads}
    return c.b.op("attention", q, k, v, mask, offset, lengths, sink, **attrs)


def shared_heads(c):
    batch, groups, repeats, time, keys, width = (
        c.size(2),
        c.size(3),
        c.size(4),
        c.pick(1, c.size(60)),
        c.size(99),
        c.size(70),
    )
    q, mask = c.input([batch, groups * repeats, time, width]), c.input([c.pick(1, groups * repeats), time, keys])
    k, v = (_cache(c, [c.pick(1, batch), groups, keys, width]) for _ in range(2))
    k = c.b.constant(c.inputs[k].swapaxes(-1, -2)) if c.flip(0.1) else c.given(c.inputs[k].swapaxes(-1, -2))
    return c.b.op("_attention", q, k, v, c.pick(None, mask), scale=width**-0.5, repeats=repeats)


def rotary_embedding(c):
    batch, heads, time, pairs = c.size(3), c.size(5), c.size(40), c.size(40)
    size, width = c.pick(None, c.number(2 * pairs, 2 * pairs)), 2 * pairs + c.pick(0, 0, 5)
    places = np.reshape(c.numbers(batch * time, 0, 50), (batch, time))[: c.pick(1, batch)]
    positions = c.pick(None, c.given(c.laid_out(places)), _counts(c, c.pick(1, batch), 0, 10))
    shape = [*([51] if positions else [c.pick(1, batch), time]), pairs + (c.pick(0, 3) if size else 0)]
    attrs = {"heads": c.pick(heads, heads if width > 2 * pairs else None), "size": size, "interleaved": c.flip()}
    y = c.b.op(
        "rotary_embedding", _heads(c, batch, heads, time, width), c.weight(shape), c.weight(shape), positions, **attrs
    )
    tables = (c.input([c.pick(n, 1) for n in (batch, heads, time)][c.pick(0, 2) :] + [2 * pairs]) for _ in range(2))
    return y, c.b.op("_rotate_halves", c.input([batch, heads, time, 2 * pairs]), *tables)


def extend_cache(c):
    batch, heads, time, kept, width = c.size(3), c.size(4), c.size(20), c.pick(0, c.size(99), c.size(99)), c.size(70)
    new = c.b.op("split_heads", _heads(c, batch, heads, time, width), heads=heads)
    length = c.pick(kept + time, kept + time + 3, time)
    starts = _counts(c, batch, 0, max(length, kept) - time)
    past = c.input([batch, heads, kept, width])
    return c.b.op("extend_cache", past, new, starts, np.array(length))


def grow_cache(c):
    """The kernel writes only into a room that may be written to, as one that is computed may."""
    batch, heads, time, steps, width = c.size(3), c.size(4), c.size(20), c.size(99), c.size(70)
    room, new = c.b.op("neg", c.input([batch, heads, steps + time, width])), c.input([batch, heads, time, width])
    return c.b.op(
        "_grow_cache", room, new, _counts(c, c.pick(1, batch), 0, steps), np.array(c.pick(time, steps + time))
    )


def long_cache(c):
    """One query, on more keys than a thread takes at once."""
    batch, groups, keys, width = c.size(2), c.size(3), 129 + c.size(400), c.size(140)
    q = _heads(c, batch, heads := groups * (1 + c.size(4)), 1, width)
    k, v = (c.given(np.ascontiguousarray(c.values([batch, groups, keys, n]))) for n in (width, c.pick(width, 70)))
    offset, lengths = (_counts(c, batch, 0, keys) for _ in range(2))
    attrs = {"before": c.pick(None, c.number(0, 300)), "after": c.pick(None, 0), "heads": heads}
    return c.b.op("attention", q, k, v, c.pick(None, c.input([batch, 1, 1, keys])), offset, lengths, **attrs)


FAMILIES = [block_matmul, gguf_matmul, one_row, cached_attention, shared_heads, rotary_embedding, extend_cache]
FAMILIES += [grow_cache, long_cache]
