"""Reductions, rearrangements and indexing, along an axis of `n` elements."""

import itertools

import numpy as np

from graphrt.ir import Tensor
from tests.kernels.sweep.rows import between, flags, integers, normal, ort, rng, row, softmax


def reductions(n):
    simple = {"sum": np.sum, "max": np.max, "min": np.min, "mean": np.mean, "l2": np.linalg.norm}
    simple |= {"l1": lambda x, axis: abs(x).sum(axis), "logsumexp": lambda x, axis: np.log(np.exp(x).sum(axis))}
    for name, function in simple.items():
        yield row(f"reduce_{name}", normal(5, n) + 1, [1], want=lambda x, _, f=function: f(x, axis=1))
    yield row("reduce_sum", normal(n, 5) + 1, [0], want=lambda x, _: x.sum(0))
    yield row("reduce_max", normal(n, 5), [0], want=lambda x, _: x.max(0))
    yield row("reduce_prod", between(0.99, 1.01, 3, n), [1], want=lambda x, _: x.prod(1))
    yield row("reduce_all", rng.random((9, n)) > 0.5 / n, [1], want=lambda x, _: x.all(1))
    yield row("reduce_any", rng.random((9, n)) < 0.5 / n, [1], want=lambda x, _: x.any(1))
    yield row("argmax", normal(3, n), axis=1, want=lambda x: x.argmax(1))
    yield row("argmin", normal(n, 3).round(), axis=0, last=True, want=lambda x: n - 1 - x[::-1].argmin(0))
    yield row("softmax", normal(3, n), want=softmax)
    yield row("softmax", normal(2, n, 3), axis=1, want=lambda x: softmax(x, 1))
    yield row("log_softmax", normal(3, n), want=lambda x: np.log(softmax(x)))
    yield row("hardmax", normal(3, n), want=lambda x: 1.0 * (x == x.max(1, keepdims=True)))
    yield row("lp_normalize", normal(3, n), want=lambda x: x / np.linalg.norm(x, axis=1, keepdims=True))
    yield row("standardize", normal(n, 3), want=lambda x: (x - x.mean()) / x.std())

    def layer_norm(x, scale, bias):
        mean, inverse = x.mean(1, keepdims=True), (x.var(1, keepdims=True) + 1e-5) ** -0.5
        return (x - mean) * inverse * scale + bias, mean, inverse

    def rms_norm(x, scale):
        inverse = ((x**2).mean(1, keepdims=True) + 1e-5) ** -0.5
        return x * inverse * scale, inverse

    yield row("layer_norm", normal(3, n) + 1, normal(n), normal(n), want=layer_norm)
    yield row("rms_norm", normal(3, n), normal(n), want=rms_norm)


def scans(n):
    yield row("cumsum", normal(2, n), 1, want=lambda x, _: x.cumsum(1))
    yield row("cumsum", normal(n, 2), 0, exclusive=True, reverse=True, want=lambda x, _: x.sum(0) - x.cumsum(0))
    yield row("cumprod", between(0.9, 1.1, 2, n), 1, want=lambda x, _: x.cumprod(1))
    yield row("logcumsumexp", normal(n, 2), want=lambda x: np.log(np.exp(x).cumsum(0)))
    x = (3 * normal(2, n)).round()
    yield row("sort", x, want=ort("TopK", x, [n], largest=0, outputs=2))
    yield row("top_k", x, n // 9 + 1, want=ort("TopK", x, [n // 9 + 1], outputs=2))
    x, target, weight = normal(n, 5), integers(0, 5, n), between(1, 2, 5)
    yield row("nll_loss", x, target, weight, want=ort("NegativeLogLikelihoodLoss", x, target, weight))


def shapes(n):
    x = normal(2, 3, n)
    yield row("constant", value=Tensor.of(x), want=x)
    yield from (row(kind, x, want=x) for kind in ("identity", "stop_gradient"))
    yield row("shape", x, start=1, want=np.array([3, n]))
    yield row("size", x, want=np.array(6 * n))
    yield row("range", 3, 3 - 2 * n, -2, want=np.arange(3, 3 - 2 * n, -2))
    yield row("reshape", x, [0, -1], want=x.reshape(2, 3 * n))
    yield row("flatten", x, stop=1, want=x.reshape(6, n))
    yield row("as_matrix", x, want=x.reshape(2, 3 * n))
    yield row("squeeze", x[:1], [0], want=x[0])
    yield row("unsqueeze", x, [-1, 1], want=x[:, None, :, :, None])
    yield row("transpose", normal(n, 3, 19), perm=(2, 1, 0), want=np.transpose)
    yield row("move_axis", x, source=2, destination=0, want=x.transpose(2, 0, 1))
    yield row("expand", x[:, :1], [2, 1, 5, 1], want=x[:, :1] + np.zeros((2, 1, 5, 1)))
    yield row("tile", x, [1, 2, 3], want=np.tile)
    yield row("concat", x, normal(2, 3, 5), axis=2, want=lambda *parts: np.concatenate(parts, 2))
    yield row("stack", x, -x, axis=-1, want=lambda *parts: np.stack(parts, -1))
    yield row("split", x, [n // 3, -1], axis=2, want=(x[..., : n // 3], x[..., n // 3 :]))
    yield row("unstack", x, want=(x[0], x[1]))
    yield row("slice", x, [1, -1], [9, -(2**62)], [1, 2], [1, -2], want=x[:, 1:, ::-2])
    yield row("set_slice", x, normal(1), [0], [n], [2], [3], want=lambda x, y, *_: np.where(np.arange(n) % 3, x, y))
    yield row("flip", x, axes=(0, 2), want=x[::-1, :, ::-1])
    yield row("roll", x, [5], axes=(2,), want=x[..., (np.arange(n) - 5) % n])
    yield row("pad", x, [0, -1, 2, 1, 0, 3], want=np.pad(x[:, 1:], [(0, 1), (0, 0), (2, 3)]))
    for mode in ("reflect", "edge", "wrap"):
        yield row("pad", x, [0, 1, 9, 0, 0, 3], mode=mode, want=np.pad(x, [(0, 0), (1, 0), (9, 3)], mode))
    yield row("triangle", x, 1, upper=True, want=x * (np.arange(n) > np.arange(3)[:, None]))
    image = normal(1, 8, 2, 2 * n)
    yield row("depth_to_space", image, block=2, want=ort("DepthToSpace", image, blocksize=2))
    yield row("space_to_depth", image, block=2, want=ort("SpaceToDepth", image, blocksize=2))


def indexing(n):
    x, places = normal(3, n), integers(-n, n, 3, n)
    yield row("gather", x, places, axis=1, want=x[:, places])
    yield row("gather", normal(5, n), integers(-5, 5), want=lambda x, i: x[i])
    yield row("gather", x[:, :0], places[:2, :0], axis=1, want=np.zeros((3, 2, 0)))
    yield row("gather_elements", x, places, axis=1, want=ort("GatherElements", x, places, axis=1))
    yield row("gather_nd", x, places[..., None], batch_dims=1, want=ort("GatherND", x, places[..., None], batch_dims=1))
    for reduction in ("add", "mul", "max"):
        operands, attrs = (x, places, normal(3, n)), {"axis": 1, "reduction": reduction}
        yield row("scatter_elements", *operands, **attrs, want=ort("ScatterElements", *operands, **attrs))
    operands = normal(n, 3), rng.permutation(n)[: n // 2 + 1, None], normal(n // 2 + 1, 3)
    yield row("scatter_nd", *operands, want=ort("ScatterND", *operands))
    yield row("one_hot", places[:, :2], n, want=np.eye(n, dtype=bool)[places[:, :2]])
    lengths = integers(0, n + 1, 3)
    yield row("reverse_prefix", x, lengths, want=ort("ReverseSequence", x, lengths, batch_axis=0, time_axis=1))
    cache, update, starts = normal(2, n + 2, 3), normal(2, 2, 3), integers(0, n + 1, 2)
    written = np.stack([np.vstack([c[:i], u, c[i + 2 :]]) for c, u, i in zip(cache, update, starts, strict=True)])
    yield row("write_steps", cache, update, starts, axis=1, want=written)
    tokens, pairs = integers(0, 3, n + 1), np.array([[0, 1], [2, 2]])
    counts = [list(itertools.pairwise(tokens)).count(tuple(pair)) for pair in pairs]
    yield row("count_ngrams", tokens, pairs, want=np.float32(counts))
    mask, x = flags(3, n), integers(0, 9, n)
    yield row("nonzero", mask, want=ort("NonZero", mask))
    yield row("unique", x, sorted=False, want=ort("Unique", x, sorted=0, outputs=4)[1:])


def linear(n):
    yield row("matmul", normal(n + 6, n), normal(n, n + 2), want=np.matmul)
    yield row("matmul", normal(2, 3, 7, n), normal(3, n, n), transpose_b=True, want=lambda a, b: a @ b.mT)
    yield row("matmul", normal(n), normal(n, 35), want=np.matmul)
    yield row(
        "einsum", normal(2, n, 5), normal(n, 3), equation="abc,bd->dac", want=lambda a, b: (a.mT @ b).transpose(2, 0, 1)
    )
    matrices = np.eye(n, dtype=np.float32) + normal(2, n, n) / (4 * n)
    yield row("det", matrices, want=np.linalg.det)
    yield row("inverse", matrices, want=np.linalg.inv)

    def transform(x):
        y = x @ np.exp(-2j * np.pi / n * np.outer(range(n), range(n)))
        return np.stack([y.real, y.imag], -1)

    def frames(signal, step, window):
        return transform(np.stack([signal[:, i : i + n, 0] * window for i in range(0, 10, step)], 1))[
            :, :, : n // 2 + 1
        ]

    yield row("dft", normal(2, n, 2), want=lambda x: transform(x @ [1, 1j]))
    yield row("stft", normal(2, n + 9, 1), 3, normal(n), want=frames)
    yield row("cosine_window", n + 1, coefficients=(0.5, -0.5), want=np.hanning(n + 2)[:-1])
    operands = 8, 2 * n + 30, 16000, np.float32(0), np.float32(8000)
    yield row("mel_filters", *operands[:3], 0.0, 8000.0, want=ort("MelWeightMatrix", *operands))
