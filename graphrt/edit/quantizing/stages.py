"""A float model cut at its layers, so that a run can be watched, and can start again at any layer with a change."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing.weights import Weight
from graphrt.ir import Input, Op, Output, Param, Program, TensorType
from graphrt.model import Model
from graphrt.passes.prune import prune

Values = dict[str, Any]
Rounder = Callable[[np.ndarray], np.ndarray]


@dataclass
class Change:
    """What a trial does differently."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # In the place of weights and biases.
    operands: dict[str, tuple[str, Rounder]] = field(default_factory=dict)  # For the layer of a weight: its input.
    results: dict[str, Rounder] = field(default_factory=dict)  # For all readers of a value.


class Stages:
    """A stage starts at each op that reads a weight, and after each convolution's activation."""

    def __init__(self, g: ModelGraph, weights: Sequence[Weight], watched: Collection[str]) -> None:
        self._arrays = {name: np.asarray(array) for name, array in g.arrays.items()}
        self._arrays |= {weight.name: weight.array for weight in weights}
        starts = {id(node) for weight in weights for node in weight.uses}
        ends = {layer.activated for weight in weights for layer in weight.layers if layer.is_conv}
        fixed: list[Op] = []
        parts: list[list[Op]] = [[]]
        for node in g.nodes:
            if g.fixed.issuperset(node.outputs):
                outputs = ["" if name in self._arrays else name for name in node.outputs]
                fixed.append(replace(node.finish(), outputs=tuple(outputs)))
                continue
            if parts[-1] and (id(node) in starts or node.op.subprograms or parts[-1][-1].outputs[0] in ends):
                parts.append([])
            parts[-1].append(node.finish())
        params = tuple(Param(name, TensorType(x.shape, g.facts[name].dtype)) for name, x in self._arrays.items())
        self._programs: list[Program] = []
        self._needed: list[set[str]] = []  # After each stage.
        needed = set(watched)
        for ops in reversed(parts):
            made = {name: None for op in ops for name in op.outputs}
            read = dict.fromkeys(name for op in ops for name in op.inputs if name not in g.fixed and name not in made)
            inputs = tuple(Input(name, _unnamed(g.type(name))) for name in read)
            outputs_ = tuple(Output(name, name) for name in made if name in needed)
            if outputs_:
                self._programs.insert(0, prune(Program(inputs, params, (*fixed, *ops), outputs_)))
                self._needed.insert(0, needed)
                needed = needed - made.keys() | {item.name for item in self._programs[0].inputs}
        self._models: dict[int, Model] = {}

    def __len__(self) -> int:
        return len(self._programs)

    def reads(self, index: int) -> list[str]:
        """The stored arrays of a stage."""
        return [param.name for param in self._programs[index].params]

    def sweep(self, batches: Sequence[Values]) -> Iterator[tuple[int, list[Values]]]:
        """Each stage's number with the values that are alive ahead of it, in each batch; then those at the end."""
        values = list(batches)
        for index in range(len(self)):
            yield index, values
            values = [self._step(index, item, Change()) for item in values]
        yield len(self), values

    def finish(self, start: int, batches: Sequence[Values], change: Change) -> list[Values]:
        """The watched values of each batch, from those that are alive ahead of stage `start`."""
        values = list(batches)
        for index in range(start, len(self)):
            changed = not change.arrays.keys().isdisjoint(self.reads(index))
            model = self._model(index, change.arrays) if changed else None
            values = [self._step(index, item, change, model) for item in values]
        return values

    def _model(self, index: int, arrays: Mapping[str, np.ndarray]) -> Model:
        own = {name: arrays[name] if name in arrays else self._arrays[name] for name in self.reads(index)}
        return Model(self._programs[index], own, "cpu")

    def _step(self, index: int, values: Values, change: Change, model: Model | None = None) -> Values:
        inputs: Values = {item.name: values.get(item.name) for item in self._programs[index].inputs}
        if model is None:
            model = self._models.get(index) or self._models.setdefault(index, self._model(index, {}))
        else:
            for name, rounder in (change.operands[name] for name in self.reads(index) if name in change.operands):
                inputs[name] = rounder(inputs[name])
        results = model.run(inputs, seed=0)
        results |= {name: change.results[name](results[name]) for name in results.keys() & change.results.keys()}
        return {name: value for name, value in (values | results).items() if name in self._needed[index]}


def _unnamed(type_: TensorType) -> TensorType:
    return replace(type_, shape=type_.shape and tuple(n if type(n) is int else None for n in type_.shape))
