"""Random numbers and dropout."""

import zlib
from typing import Any

import numpy as np

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.convert.onnx.types import code_of, dtype_of
from graphrt.kernels.base import Ints


@lowers("RandomUniform")
def read_random_uniform(
    node: Node, *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> str:
    return _draw(node, "random_uniform", shape, seed, low=low, high=high, dtype=dtype_of(dtype))


def _draw(node: Node, kind: str, operand: Any, seed: float | None, **attrs: Any) -> str:
    """A seed fixes the numbers. In a subgraph it is dropped, or each step of a loop would draw the same ones."""
    fixed = None if seed is None or node.nested else zlib.crc32(repr(float(seed)).encode())
    return node.b.op(kind, operand, seed=fixed, **attrs)


@lowers("RandomUniformLike")
def read_random_uniform_like(
    node: Node, x: str, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> str:
    return _draw_like(node, "random_uniform", x, dtype, seed, low=low, high=high)


def _draw_like(node: Node, kind: str, x: str, dtype: int | None, seed: float | None, **attrs: Any) -> str:
    y = _draw(node, kind, node.b.op("shape", x), seed, dtype=dtype_of(dtype or 1), **attrs)
    return y if dtype else node.b.op("cast_like", y, x)


@lowers("RandomNormal")
def read_random_normal(
    node: Node, *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> str:
    return _draw(node, "random_normal", shape, seed, mean=mean, scale=scale, dtype=dtype_of(dtype))


@lowers("RandomNormalLike")
def read_random_normal_like(
    node: Node, x: str, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> str:
    return _draw_like(node, "random_normal", x, dtype, seed, mean=mean, scale=scale)


@writes("random_uniform", "random_normal")
def write_random(g: Writer, shape: Value, *, kind: str, dtype: str, seed: int | None, **attrs: float) -> Value:
    like = g.constant(0, "float64" if dtype == "float64" else "float32").expand(shape)
    op_type = {"random_uniform": "RandomUniformLike", "random_normal": "RandomNormalLike"}[kind]
    return g.node(op_type, like, dtype=code_of(like.dtype), seed=_seed(seed), **attrs).cast(dtype)


def _seed(seed: int | None) -> float | None:
    """ONNX's seed is a float32."""
    return None if seed is None else float(seed % 2**24)


@lowers("Bernoulli")
def read_bernoulli(node: Node, p: str, *, dtype: int | None = None, seed: float | None = None) -> str:
    b = node.b
    hits = b.op("less", read_random_uniform_like(node, p, dtype=1, seed=seed), b.op("cast", p, dtype="float32"))
    return b.op("cast", hits, dtype=dtype_of(dtype)) if dtype else b.op("cast_like", hits, p)


@lowers("Multinomial")
def read_multinomial(
    node: Node, logits: str, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> str:
    return _draw(node, "random_categorical", logits, seed, count=sample_size, dtype=dtype_of(dtype))


@writes("random_categorical")
def write_random_categorical(g: Writer, logits: Value, *, count: int, dtype: str, seed: int | None) -> Value:
    rows = g.op("as_matrix", logits.cast("float32"), axis=-1)
    drawn = g.node("Multinomial", rows, sample_size=count, dtype=code_of("int64"), seed=_seed(seed))
    return drawn.reshape(logits.dims(0, -1), count).cast(dtype)


@lowers("Dropout")
def read_dropout_7(node: Node, x: str, *, ratio: float = 0.5) -> tuple[str, str | None]:
    """Nothing is dropped outside training. Before opset 10 the mask has the dtype of `x`."""
    b = node.b
    x = b.op("identity", x, dropout=ratio) if 0 < ratio < 1 else x
    if not node.wants(1):
        return x, None
    return x, b.op("expand", b.scalar(1, x) if node.opset < 10 else True, b.op("shape", x))


@lowers("Dropout", since=12)
def read_dropout(
    node: Node, x: str, ratio: str | None = None, training: str | None = None, *, seed: int | None = None
) -> tuple[str, str | None]:
    b = node.b
    if training is None or ((known := node.known(training)) is not None and not known.any()):
        stored = np.float32(0.5) if ratio is None else node.known(ratio)
        return read_dropout_7(node, x, ratio=float(stored.item()) if stored is not None and stored.size == 1 else 0)
    node.untrainable(ratio)
    rate = b.op("where", training, b.op("cast", ratio or 0.5, dtype="float32"), np.float32(0))
    kept = b.op("greater_equal", read_random_uniform_like(node, x, dtype=1, seed=seed), rate)
    scaled = b.op("div", x, b.op("cast_like", b.op("sub", np.float32(1), rate), x))
    return b.op("where", kept, scaled, b.scalar(0, x)), kept
