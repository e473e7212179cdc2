"""What the edits share: a builder that rewrites a model op by op, and makes a new model of the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.edit.graph import derived, evaluated, require_model
from graphrt.edit.names import CLASS_METADATA, dim_names, named_values, nearest, unused_name, without  # noqa: F401
from graphrt.ir import Builder, Op, Output
from graphrt.model import Model
from graphrt.passes.flow import Flow
from graphrt.passes.prune import prune


class Draft(Builder):
    """The new ops of a model. The edit goes through `flow.program.ops`, and keeps each or adds others in its place."""

    def __init__(self, model: Model) -> None:
        self.model, self.flow = require_model(model), Flow(model.program)
        super().__init__(named_values(self.flow.program))
        self.arrays = dict(model._current_weights().values)
        self._params = list(self.flow.program.params)

    def keep(self, op: Op, operands: Mapping[int, str] | None = None) -> None:
        """Add `op`, with other operands at these positions."""
        inputs = tuple((operands or {}).get(position, name) for position, name in enumerate(op.inputs))
        self._ops.append(op if inputs == op.inputs else replace(op, inputs=inputs))

    def store(self, wanted: str, array: np.ndarray, *, trainable: bool) -> str:
        """Add a parameter, under the name `wanted` if that is free."""
        name = unused_name(wanted, self._taken)
        self.arrays[name] = array
        return self.param(name, array.shape, array.dtype, trainable=trainable)

    def overwrite(self, name: str, array: np.ndarray, *, trainable: bool) -> None:
        """Give a parameter another shape or dtype."""
        place = [param.name for param in self._params].index(name)
        self.arrays[name] = array
        self.param(name, array.shape, array.dtype, trainable=trainable)
        self._params[place] = self._params.pop()

    def data(self, name: str) -> np.ndarray:
        """The elements of one of the old values that are `flow.fixed`."""
        if name in self.flow.params:
            return np.asarray(self.model.params[name])
        if (value := self.flow.constant(name)) is not None:
            return value
        program = prune(replace(self.flow.program, outputs=(Output(name, name),)))
        return evaluated(program, self.model.params)[name]

    def root(self, name: str) -> str:
        """The stored tensor that the fixed value `name` is made of, to name a new parameter after."""
        while (op := self.flow.producers.get(name)) and op.inputs:
            name = op.inputs[0]
        return name

    def with_element(self, shape: str, index: int, value: int | str) -> str:
        """The old value `shape` with another element at `index`: a number, or an int64 vector of one."""
        literals = self.flow.literals(shape)
        if literals and None not in literals and isinstance(value, int):
            return self.constant([*literals[:index], value, *literals[index + 1 :]])
        shape = self.op("cast", shape, dtype="int64")
        before, after = self.op("slice", shape, [0], [index]), self.op("slice", shape, [index + 1], [2**31 - 1])
        return self.op("concat", before, [value] if isinstance(value, int) else value, after)

    def finish(self, **changes: Any) -> Model:
        """The new model, without what it no longer reads, but with all its inputs. `changes` are the program's."""
        old = self.flow.program
        whole = replace(old, params=tuple(self._params), ops=tuple(self._ops), **changes)
        types = {param.name: param.type for param in whole.params}
        overrides = tuple(item._replace(type=types.get(item.name, item.type)) for item in whole.overrides)
        program = replace(prune(replace(whole, overrides=overrides)), inputs=whole.inputs)
        return derived(self.model, program, self.arrays)
