"""Have products and lookups read weights that are quantised by block as they are, so that those never become floats."""

from graphrt import native
from graphrt.ir.graph import Graph, Node

_INT8 = 4  # The accuracy level that lets activations be rounded.
_FLOATS = ("float32", "float16", "bfloat16")


def use_block_products(g: Graph) -> None:
    """Without the native kernels it is better to dequantise once than in each run."""
    if native.kernels:
        g.tally["block weights"] += g.apply(_product, "matmul") + g.apply(_lookup, "gather")


def _product(g: Graph, product: Node) -> str | None:
    """A product of 16-bit floats is computed in float32."""
    x, w = product.inputs
    dtype, flipped = g.facts[x].dtype, product.attr("transpose_b")
    if product.attr("transpose_a") or dtype not in _FLOATS or g.facts[w].dtype != dtype:
        return None
    while step := g.producer(w, "transpose", "cast"):
        if g.rank(step.inputs[0]) != 2 or g.facts[w].dtype not in (dtype, "float32"):
            return None
        w, flipped = step.inputs[0], flipped ^ (step.kind == "transpose" and (step.attr("perm") or (1,))[0] % 2 == 1)
    if not flipped or not (source := _packed(g, w) or _gguf(g, w)):
        return None
    x = x if dtype == "float32" else g.op("cast", x, dtype="float32")
    if source.kind == "dequantize_gguf":
        y = g.op("_gguf_matmul", x, *source.inputs, **source.attrs)
    else:
        codes, scales, *zeros = source.inputs
        scales = scales if g.facts[scales].dtype == "float32" else g.op("cast", scales, dtype="float32")
        layout = {name: source.attrs[name] for name in ("rows", "columns", "bits", "block_size")}
        y = g.op("_block_matmul", x, codes, scales, *zeros, **layout, rounds=source.attr("accuracy_level") == _INT8)
    return y if dtype == "float32" else g.op("cast", y, dtype=dtype)


def _lookup(g: Graph, gather: Node) -> str | None:
    table, indices = gather.inputs
    source = _gguf(g, table) if gather.attr("axis") in (0, -2) else None
    return g.op("_gguf_rows", *source.inputs, indices, **source.attrs) if source else None


def _packed(g: Graph, name: str) -> Node | None:
    if not (source := g.producer(name, "dequantize_packed")) or g.facts[name].dtype not in _FLOATS:
        return None
    codes, block = g.facts[source.inputs[0]], source.attrs["block_size"]
    fits = source.attrs["bits"] in (4, 8) and block > 0 and block % 16 == 0
    return source if fits and codes.dtype == "uint8" and 0 not in (codes.shape or ()) else None


def _gguf(g: Graph, name: str) -> Node | None:
    source = g.producer(name, "dequantize_gguf")
    return source if source and len(source.attrs["shape"]) == 2 and all(source.attrs["shape"]) else None
