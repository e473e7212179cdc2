"""What the edits share: the graph of a model, which also has its weights, and makes a new model of the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.edit.names import unused_name
from graphrt.errors import GraphrtError
from graphrt.ir import Param, Program, TensorType, dtype_name
from graphrt.ir.facts import from_type
from graphrt.ir.graph import Graph
from graphrt.model import Model
from graphrt.runtime.buckets import dynamic_dims


def require_model(model: Any, what: str = "model") -> Model:
    if not isinstance(model, Model):
        raise GraphrtError(f"`{what}` must be a Model, but is a {type(model).__name__}. Open one with graphrt.load.")
    return model


def derived(model: Model, program: Program, params: Mapping[str, Any]) -> Model:
    """A model with the device and options of `model`. Of `params` it takes those that the program has."""
    settings, dims, inputs = model._settings, dynamic_dims(program), dict(program.inputs)
    buckets = {dim: sizes for dim, sizes in (settings.get("buckets") or {}).items() if dim in dims}
    fill = {name: value for name, value in (settings.get("pad_values") or {}).items() if buckets and name in inputs}
    own = {param.name: params[param.name] for param in program.params}
    options: dict[str, Any] = settings | {"buckets": buckets, "pad_values": fill}
    return Model(program, own, model.device, **options)


def evaluated(program: Program, params: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The program's outputs, computed op for op on the CPU."""
    own = {param.name: params[param.name] for param in program.params}
    return Model(program, own, "cpu", optimize=False).run(inputs or {}, seed=0)


class ModelGraph(Graph):
    def __init__(self, model: Model) -> None:
        super().__init__(require_model(model).program)
        self.model, self.arrays = model, dict(model._current_weights().values)

    def store(self, wanted: str, array: np.ndarray, *, trainable: bool) -> str:
        """Add a parameter, under the name `wanted` if that is free."""
        name = unused_name(wanted, self._taken)
        self.arrays[name] = array
        return self.param(name, array.shape, array.dtype, trainable=trainable)

    def overwrite(self, name: str, array: np.ndarray, *, trainable: bool) -> None:
        """Give a parameter other data, which may have another shape or dtype."""
        type_ = TensorType(array.shape, dtype_name(array.dtype))
        self.arrays[name], self.facts[name] = array, from_type(type_)
        self._params = [Param(name, type_, trainable) if item.name == name else item for item in self._params]
        self._overrides = [item._replace(type=type_) if item.name == name else item for item in self._overrides]

    def data(self, name: str) -> np.ndarray:
        """The elements of a value that is `fixed`, as the graph now has it."""
        if name in self.arrays:
            return np.asarray(self.arrays[name])
        if node := self.producer(name, "constant"):
            return node.attrs["value"].array
        return evaluated(self.part(name), self.arrays)[name]

    def root(self, name: str) -> str:
        """The stored tensor that the fixed value `name` is made of, to name a new parameter after."""
        while (node := self.producers.get(name)) and node.inputs:
            name = node.inputs[0]
        return name

    def with_element(self, shape: str, index: int, value: int | str) -> str:
        """The vector `shape` with another element at `index`: a number, or an int64 vector of one."""
        literals = self.literals(shape) if shape in self.fixed else None
        if literals and None not in literals and isinstance(value, int):
            return self.constant([*literals[:index], value, *literals[index + 1 :]])
        shape = self.op("cast", shape, dtype="int64")
        before, after = self.op("slice", shape, [0], [index]), self.op("slice", shape, [index + 1], [2**31 - 1])
        return self.op("concat", before, [value] if isinstance(value, int) else value, after)

    def to_model(self, **changes: Any) -> Model:
        """The new model, without the weights that it no longer reads. `changes` are to fields of the program."""
        program = self.finish(**changes)
        read = {name for op in program.ops for name in op.inputs} | {output.value for output in program.outputs}
        params = tuple(param for param in program.params if param.name in read)
        overrides = tuple(item for item in program.overrides if item.name in read)
        return derived(self.model, replace(program, params=params, overrides=overrides), self.arrays)
