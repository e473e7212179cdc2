"""Have products read weights that are quantised by block as they are, so that those never become floats."""

from graphrt import native
from graphrt.passes.fusion.graph import Graph, Node

_INT8 = 4  # The accuracy level that lets activations be rounded.


def use_block_products(g: Graph) -> None:
    """Without the native kernels it is better to dequantise once than in each run."""
    if native.kernels and "matmul" not in g.opaque:
        for node in list(g.walk()):
            if node.kind == "matmul" and _draft(g, node):
                g.commit(node, "block products")


def _draft(g: Graph, product: Node) -> str | None:
    x, w = product.inputs
    flipped = product.attr("transpose_b")
    if (turn := g.producer(w, "transpose")) and turn.attr("perm") in (None, (1, 0)):
        w, flipped = turn.inputs[0], not flipped
    if not flipped or product.attr("transpose_a") or {g.facts[x].dtype, g.facts[w].dtype} != {"float32"}:
        return None
    if (source := g.producer(w, "dequantize_packed")) and _has_kernel(g, source):
        layout = {name: source.attrs[name] for name in ("rows", "columns", "bits", "block_size")}
        return g.op("_block_matmul", x, *source.inputs, **layout, rounds=source.attr("accuracy_level") == _INT8)
    return None


def _has_kernel(g: Graph, source: Node) -> bool:
    codes = g.facts[source.inputs[0]]
    fits = source.attrs["bits"] in (4, 8) and source.attrs["block_size"] > 0 and source.attrs["block_size"] % 16 == 0
    return fits and codes.dtype == "uint8" and 0 not in (codes.shape or ())
