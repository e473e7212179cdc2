"""Rotary position embeddings."""

from typing import Any

from graphrt.convert.onnx.ops import Node, Value, Writer, lowers, writes
from graphrt.errors import GraphrtError


@lowers("RotaryEmbedding", since=23)
def read_rotary_embedding(
    node: Node,
    x: str,
    cos: str,
    sin: str,
    positions: str | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> str:
    node.untrainable(cos, sin)
    attrs: Any = {"heads": num_heads or None, "size": rotary_embedding_dim or None, "interleaved": bool(interleaved)}
    return node.b.op("rotary_embedding", x, cos, sin, positions, **attrs)


@writes("rotary_embedding")
def write_rotary_embedding(
    g: Writer,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    heads: int | None,
    size: int | None,
    interleaved: bool,
) -> Value:
    from graphrt.convert.onnx.ops.attention import in_form_of, in_heads

    half = cos.dim(-1) if size is None else g.vector(size // 2)
    split = (x if x.rank == 4 else in_heads(x, g.vector(heads or x.dim(2) / (half * 2)))).widened()
    if positions is not None:
        if positions.rank < 2:
            positions = positions.cast("int64").reshape(-1, 1) + g.count(split.dim(2))
        cos, sin = cos.take(positions), sin.take(positions)
    cos, sin = (split.like(table if size is None else table.cut(-1, 0, half)).unsqueeze(1) for table in (cos, sin))
    if interleaved:
        a, b = (split.cut(3, start, half * 2, 2) for start in (0, 1))
        turned = [g.op("stack", a * cos - b * sin, a * sin + b * cos, axis=4).reshape(0, 0, 0, half * 2)]
    else:
        a, b = split.cut(3, 0, half), split.cut(3, half, half * 2)
        turned = [a * cos - b * sin, a * sin + b * cos]
    y = g.op("concat", *turned, split.cut(3, half * 2), axis=3)
    y.refine(split.type)
    return in_form_of(y, x)


@lowers("com.microsoft.RotaryEmbedding")
def read_rotary_embedding_by_position(
    node: Node,
    x: str,
    positions: str,
    cos: str,
    sin: str,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> str:
    if scale != 1:
        raise GraphrtError(f"scale={scale} is not supported. The attribute takes 1.0.")
    return read_rotary_embedding(
        *(node, x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
