"""Put back together what exporters take apart: norms, activations and attention."""

from graphrt.ir.graph import Graph
from graphrt.passes.fusion import activations, attention, decoders, norms
from graphrt.passes.fusion.patterns import apply_fusions

_FUSIONS = (*norms.FUSIONS, *activations.FUSIONS, *attention.FUSIONS)


def fuse(g: Graph, direct: bool = False, halves: bool = False) -> None:
    apply_fusions(g, (*_FUSIONS, *decoders.FUSIONS * direct, *[attention.half_attention] * halves))
