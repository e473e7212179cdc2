"""Run what lies behind a detector's last layers on made-up logits, to measure what its numbers mean."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.ir import Input, TensorType
from graphrt.ir.inference import infer_types
from graphrt.ir.node import Node
from graphrt.model import Model
from graphrt.passes.detectors import Detector
from graphrt.tasks.data.preprocessing import Preprocessing
from graphrt.tasks.dataset import fixed_batch
from graphrt.tasks.detection.batches import input_row

_OFF, _ON = -20, 4
Logits = dict[str, np.ndarray]


class Probe:
    def __init__(self, model: Model, detector: Detector, how: Preprocessing) -> None:
        self.model, self.detector, self.size = model, detector, how.size
        self.names = {layer: detector.linear_part(layer)[-1].outputs[0] for layer in detector.layers}
        row = input_row(how, model.program.inputs, np.zeros((*how.size, how.channels), np.uint8))
        self._inputs = {name: np.stack([value] * (fixed_batch(model.program) or 1)) for name, value in row.items()}

    @property
    def finest(self) -> Node:
        """The class layer with the most cells."""
        return min((layer for layer in self.names if self.class_rows(layer).size), key=self.stride)

    def stride(self, layer: Node) -> int:
        cells = np.delete(self._types[self.names[layer]].shape, [0, self.axis(layer)])
        return 2 ** round(math.log2(max(self.size) / max(cells)))

    def axis(self, layer: Node) -> int:
        return self.detector.trace.values[layer.outputs[0]].axis or 1

    def class_rows(self, layer: Node) -> np.ndarray:
        """[anchors, classes]: the layer's channels that are classes."""
        head = self.detector.head
        runs = next((item.runs for item in head.operands if item.node is layer), ())
        return np.array(runs, int)[:, None] + np.arange(head.classes)

    def channels(self, logits: Logits, layer: Node) -> np.ndarray:
        """A view of the layer's result, with its channels second."""
        return np.moveaxis(logits[self.names[layer]], self.axis(layer), 1)

    def blank(self) -> Logits:
        """Logits in which no class scores, and each box is its cell's own."""
        logits = {name: np.zeros(type_.shape, type_.dtype) for name, type_ in self._types.items()}
        for layer in self.names:
            self.channels(logits, layer)[:, self.class_rows(layer).ravel()] = _OFF
        return logits

    def one_candidate(self, label: int) -> Logits:
        """Those in which one cell of the finest level scores for one class, and for any score that goes with that."""
        logits = self.blank()
        for layer in (layer for layer in self.names if self.stride(layer) == self.stride(self.finest)):
            channels, rows = self.channels(logits, layer)[0], self.class_rows(layer)
            cell = channels[:, channels.shape[1] // 2, channels.shape[2] // 3]
            if rows.size:
                cell[rows[0, label]] = _ON
            if len(cell) == 1 or (rows.size and rows[0, 0] == 5):  # An objectness: by itself, or behind a box.
                cell[min(len(cell) - 1, 4)] = _ON
        return logits

    def run(self, logits: Logits, fetch: Sequence[str]) -> dict[str, Any]:
        return logits | self._tail.run(self._inputs | logits, list(dict.fromkeys(fetch)))

    @functools.cached_property
    def _tail(self) -> Model:
        program = self.model.program
        inputs = (*program.inputs, *(Input(name, TensorType()) for name in self._types))
        ops = tuple(op for op in program.ops if self._types.keys().isdisjoint(op.outputs))
        return Model(replace(program, inputs=inputs, ops=ops), self.model.params, "cpu", optimize=False)

    @functools.cached_property
    def _types(self) -> Mapping[str, Any]:
        """Those of the logits. The model is run only if inference leaves a dim open."""
        fixed = tuple(Input(name, TensorType(value.shape, value.dtype.name)) for name, value in self._inputs.items())
        types, names = infer_types(replace(self.model.program, inputs=fixed)), list(self.names.values())
        if all(types[name].dtype and all(isinstance(n, int) for n in types[name].shape or [None]) for name in names):
            return {name: types[name] for name in names}
        return {name: TensorType(x.shape, x.dtype.name) for name, x in self.model.run(self._inputs, names).items()}
