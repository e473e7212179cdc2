"""Training mode: batch norm on the statistics of the batch, and dropout where the importer marked one."""

import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from graphrt.ir import Op, Output, Program, Tensor
from graphrt.passes.rewrite import Rewrite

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
    new, updates = Rewrite(program), []
    for op in program.ops:
        new.origin = op.origin
        if op.kind == "batch_norm" and op.inputs[3] in statistics:
            moments = new.add_many("channel_moments", 2, op.inputs[0], layout=op.attrs.get("layout", "nchw"))
            new.keep(replace(op, inputs=(*op.inputs[:3], *moments)))
            for name, moment in zip(op.inputs[3:], moments, strict=True):
                kept = new.add("affine", new.add("cast_like", name, moment), scale=MOMENTUM)
                updates.append(
                    Output(UPDATED + name, new.add("add", kept, new.add("affine", moment, scale=1 - MOMENTUM)))
                )
        elif is_dropout(op):
            x, rate = op.inputs[0], op.attrs["dropout"]
            drawn = new.add("random_uniform", new.add("shape", x))
            kept = new.add("greater_equal", drawn, new.add("constant", value=Tensor.of(np.float32(rate))))
            factor = new.add("affine", new.add("cast_like", kept, x), scale=1 / (1 - rate))
            new.keep(Op("mul", (x, factor), op.outputs, origin=op.origin))
        else:
            new.keep(op)
    return replace(new.finish(), outputs=program.outputs + tuple(updates))
