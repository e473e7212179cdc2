"""Give an empty bin of a spectrum the phase 0.

ONNX has no atan2, so exporters write a phase as atan(imaginary / real) and then mend the quadrant. Where the signal is
flat, a bin is exactly 0 and that gives NaN, which spreads to all that follows. The source framework gave 0 there, and a
runtime with a rougher transform divides its rounding errors.
"""

from graphrt.ir.graph import Graph, Node
from graphrt.ir.schema import moved


def mend_phases(g: Graph) -> None:
    g.apply(_phase, "atan")


def _phase(g: Graph, atan: Node) -> str | None:
    """Only 0 / 0 changes, and only where both numbers come straight from one transform."""
    if not (ratio := g.producer(atan.inputs[0], "div")) or ratio.attr("axis") != -1:
        return None
    first, second = (_transform_of(g, name) for name in ratio.inputs)
    if first is None or first is not second:
        return None
    filled = g.op("logical_or", *(g.op("cast", part, dtype="bool") for part in ratio.inputs))
    return g.op("where", filled, *g.again(atan), ratio.inputs[0])


def _transform_of(g: Graph, name: str) -> Node | None:
    while (node := g.producers.get(name)) and moved(node) == [0]:
        name = node.inputs[0]
    return g.producer(name, "stft", "dft")
