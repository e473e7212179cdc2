"""The frozen front of a model: what no trained weight affects. It needs no gradient, and runs once for each batch."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphrt.ir import Input, Program, TensorType
from graphrt.ir.graph import Graph
from graphrt.ir.schema import READ, SIGNATURES, operands_in
from graphrt.model import Model
from graphrt.passes.prune import prune
from graphrt.training.spool import Spool

_SHAPE = "/graphrt.shape"  # Ends the name of an empty array that stands for a value whose shape alone is read.


@dataclass(frozen=True, eq=False)
class Front:
    """Gives the inputs of the rest of the model. Whole batches are kept, so no axis need count the examples."""

    model: Model
    values: list[str]
    shaped: list[str]  # The rest reads only the shapes and dtypes of these.
    _spool: Spool = field(default_factory=Spool)
    _kept: dict[Hashable, int] = field(default_factory=dict)

    def has(self, key: Hashable) -> bool:
        return key in self._kept

    def features(self, inputs: Mapping[str, Any], key: Hashable = None) -> dict[str, Any]:
        """Those of a batch with a `key` are kept on disk, while there is room. Then `inputs` is not read again."""
        if self.has(key):
            return self._spool[self._kept[key]]
        results = self.model.run(inputs, self.values + self.shaped)
        features = {name: results[name] for name in self.values}
        features |= {name + _SHAPE: _stand_in(results[name]) for name in self.shaped}
        if key is not None and not self._spool.is_crowded:
            self._kept[key] = self._spool.append(features)
        return features


def split(program: Program, changing: Collection[str]) -> tuple[list[str], list[str], Program]:
    """The values that the front must give, those whose shapes it must give, and the rest of `program`.

    `changing` are the parameters and values that differ between two passes over one batch. The front is what depends
    on the inputs' data and on none of these. Arithmetic on shapes stays in the rest too, where it folds to constants.
    """
    front, varying, rest = {item.name for item in program.inputs}, set(changing), []
    for op in program.ops:
        signature = SIGNATURES[op.kind]
        if signature.context or signature.effects or not varying.isdisjoint(op.inputs + op.outputs):
            varying.update(filter(None, op.outputs))
        elif not front.isdisjoint(operands_in(op, *READ)):
            front.update(filter(None, op.outputs))
            continue
        rest.append(op)
    ops = prune(replace(program, ops=tuple(rest))).ops
    read = {name for op in ops for name in operands_in(op, *READ)} | {output.value for output in program.outputs}
    values, shaped = sorted(front & read), sorted(front.intersection(n for op in ops for n in op.inputs) - read)

    inputs = tuple(Input(name, TensorType()) for name in values + shaped)
    g = Graph(Program(inputs, program.params, ops, program.outputs))
    g.at(next(iter(g.nodes), g.end))
    for name in shaped:
        empty = g.input(name + _SHAPE)
        zeros = g.op("expand", g.scalar(0, empty), g.op("shape", empty, end=-1))
        for node in dict.fromkeys(g.readers[name]):
            g.rewire(node, [zeros if value == name else value for value in node.inputs])
    return values, shaped, prune(g.finish())


def _stand_in(value: Any) -> np.ndarray | None:
    return np.empty((*value.shape, 0), value.dtype) if isinstance(value, np.ndarray) else None
