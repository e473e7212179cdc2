"""Recurrent layers, attention and decoding, `n` wide or long."""

import numpy as np

from tests.kernels.sweep.rows import between, flags, integers, normal, ort, row, softmax


def recurrent(n):
    x, lengths, h, c = normal(5, 3, n + 2), np.int32([5, 2, 4]), normal(3, n), normal(3, n)
    for kind, gates, states in (("rnn", 1, [h]), ("gru", 3, [h]), ("lstm", 4, [h, c])):
        w, r, biases = normal(gates * n, n + 2) / n, normal(gates * n, n) / n, normal(2, gates * n)
        operands = x, w[None], r[None], biases.reshape(1, -1), lengths, *(state[None] for state in states)
        y, *last = ort(kind.upper(), *operands, hidden_size=n, outputs=1 + len(states))
        yield row(kind, x, w, r, *biases, lengths, *states, want=(y[:, 0], *(state[0] for state in last)))


def attention(n):
    def attend(q, k, v, mask):
        scores = q @ k.repeat(2, 1).mT / np.sqrt(q.shape[3]) + mask
        return softmax(scores) @ v.repeat(2, 1)

    def causal(q, k, v):
        return attend(q, k, v, np.where(np.tri(n), 0, -np.inf))

    yield row("attention", normal(2, 4, 5, n), normal(2, 2, 9, n), normal(2, 2, 9, n + 1), normal(5, 9), want=attend)
    yield row("attention", normal(1, 2, n, 8), normal(1, 1, n, 8), normal(1, 1, n, 8), after=0, want=causal)
    x = normal(2, 3, 2 * n)
    yield row("split_heads", x, heads=2, want=np.stack([x[..., :n], x[..., n:]], 1))
    yield row("projection_bias", x, normal(2 * n), want=np.add)
    mask = flags(2, n).astype(np.int32)
    yield row("key_bias", mask, normal(2, 1, n, 1), fill=-9.0, want=9.0 * (mask[:, None, None] - 1))
    past, new, starts = normal(2, 2, n, 3), normal(2, 2, 1, 3), integers(0, n + 1, 2)
    grown = [np.hstack([p[:, :i], q, np.zeros((2, n - i, 3))]) for p, q, i in zip(past, new, starts, strict=True)]
    yield row("extend_cache", past, new, starts, n + 1, want=np.stack(grown))
    operands = normal(2, 2, 3, 2 * n), normal(7, n), normal(7, n), integers(0, 7, 2, 3)
    yield row("rotary_embedding", *operands, want=ort("RotaryEmbedding", *operands, opset=23))

    def linear(q, k, v):
        return np.tril(q @ k.mT) @ v / np.sqrt(n), (k.mT @ v)[:, None]

    yield row("linear_attention", normal(2, 4, n), normal(2, 4, n), normal(2, 4, 5), heads=(1, 1, 1), want=linear)


def decoding(n):
    ids, parents = integers(0, 99, 4, 1, n), integers(0, n, 4, 1, n)
    paths = np.zeros_like(ids)
    for beam in range(n):
        current = beam
        for step in (3, 2, 1, 0):
            paths[step, 0, beam], current = ids[step, 0, current], parents[step, 0, current]
    yield row("trace_beams", ids, parents, want=paths)
    emissions, transitions = between(0, 1, 1, 3, n), normal(n, n)
    first, second, third = emissions[0].astype(float)
    totals = (first[:, None] + transitions + second)[:, :, None] + transitions + third
    best = np.unravel_index(totals.argmax(), totals.shape)
    yield row("viterbi", emissions, transitions, np.array([3]), want=(totals.max()[None], np.array([best])))
