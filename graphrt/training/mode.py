"""Training mode: batch norm on the statistics of the batch, and dropout where the importer marked one."""

import warnings
from collections import Counter
from collections.abc import Collection

import numpy as np

from graphrt.ir import Op, Program
from graphrt.ir.graph import Graph

UPDATED = "graphrt.updated/"  # Starts the name of the output that holds a running statistic's next value.
MOMENTUM = 0.9  # The share of a running statistic that a step keeps.


def is_dropout(op: Op) -> bool:
    return op.kind == "identity" and op.attrs.get("dropout", 0) > 0


def running_statistics(program: Program, frozen: Collection[str]) -> list[str]:
    """The means and variances to update: those of each batch norm that has its own, unless they are `frozen`."""
    vectors = {param.name for param in program.params if len(param.type.shape or ()) == 1}
    uses = Counter(name for op in program.ops for name in op.inputs)
    norms = [op for op in program.ops if op.kind == "batch_norm"]
    own = [op for op in norms if all(name in vectors and uses[name] == 1 for name in op.inputs[3:])]
    computed = sum(op.kind == "channel_moments" for op in program.walk())  # These are in training mode already.
    if (left := sum(op.kind == "batch_norm" for op in program.walk()) - len(own) - computed) > 0:
        warnings.warn(
            f"{left} batch norms stay in inference mode: their statistics are shared, constant or in control flow.",
            stacklevel=4,
        )
    elif not norms and not any(map(is_dropout, program.ops)):
        warnings.warn("Training mode changes nothing: the model's file has no batch norm or dropout.", stacklevel=4)
    return [name for op in own if not any(name in frozen for name in op.inputs[3:]) for name in op.inputs[3:]]


def in_training_mode(program: Program, statistics: Collection[str]) -> Program:
    """The program as it would train. It also gives the next value of each of `statistics`."""
    g = Graph(program)
    for node in g.nodes:
        g.at(node)
        if node.kind == "batch_norm" and node.inputs[3] in statistics:
            moments = g.ops("channel_moments", node.inputs[0], outputs=2, layout=node.attr("layout"))
            for name, moment in zip(node.inputs[3:], moments, strict=True):
                kept = g.op("affine", g.op("cast_like", name, moment), scale=MOMENTUM)
                g.output(UPDATED + name, g.op("add", kept, g.op("affine", moment, scale=1 - MOMENTUM)))
            g.rewire(node, (*node.inputs[:3], *moments))
        elif is_dropout(node.op):
            x, rate = node.inputs[0], node.attrs["dropout"]
            kept = g.op("greater_equal", g.op("random_uniform", g.op("shape", x)), np.float32(rate))
            g.replace(node, g.op("mul", x, g.op("affine", g.op("cast_like", kept, x), scale=1 / (1 - rate))))
    return g.finish()
