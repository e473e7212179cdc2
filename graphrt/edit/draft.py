"""What the edits share: a builder that rewrites a model op by op, and makes a new model of the result."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Op, Output, Program
from graphrt.model import Model
from graphrt.passes.flow import Flow
from graphrt.passes.prune import prune
from graphrt.runtime.buckets import dynamic_dims

CLASS_METADATA = ("labels", "character", "names", "id2label", "label2id", "classes", "num_classes")
"""The keys under which files list what their classes mean."""


def require_model(model: Any, what: str = "model") -> Model:
    if not isinstance(model, Model):
        raise GraphrtError(f"`{what}` must be a Model, but is a {type(model).__name__}. Open one with graphrt.load.")
    return model


def nearest(name: Any, known: Iterable[str]) -> str:
    """A sentence with the names that `name` may be a slip for."""
    names = [item for item in dict.fromkeys(known) if not item.startswith("%")][:20_000]
    holding = [item for item in names if str(name).lower() in item.lower()][::-1]  # A part of a path; the last first.
    close = list(dict.fromkeys(difflib.get_close_matches(str(name), names, n=3) + holding[:3]))
    close = close or difflib.get_close_matches(str(name), names, 3, 0)
    return f"Nearest names: {', '.join(map(repr, close))}." if close else "There are none."


def named_values(program: Program) -> dict[str, Output]:
    """Every value as an output, by its own name and by that of each output that returns it."""
    values = (*program.arguments, *(name for op in program.ops for name in op.outputs if name))
    return {name: Output(name, name) for name in values} | {output.name: output for output in program.outputs}


def dim_names(program: Program) -> set[str]:
    """The names of the dynamic dims of the inputs and outputs."""
    types = [item.type for item in program.inputs] + [item.type for item in program.outputs]
    return {dim for type_ in types for dim in type_.shape or () if isinstance(dim, str)}


def unused_name(wanted: str, taken: Collection[str]) -> str:
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name


def without(program: Program, keys: Collection[str]) -> Program:
    """The program without this metadata."""
    return replace(program, metadata=tuple(pair for pair in program.metadata if pair[0] not in keys))


def derived(model: Model, program: Program, params: Mapping[str, Any]) -> Model:
    """A model with the device and options of `model`. Of `params` it takes those that the program has."""
    settings, dims, inputs = model._settings, dynamic_dims(program), dict(program.inputs)
    buckets = {dim: sizes for dim, sizes in (settings.get("buckets") or {}).items() if dim in dims}
    fill = {name: value for name, value in (settings.get("pad_values") or {}).items() if buckets and name in inputs}
    own = {param.name: params[param.name] for param in program.params}
    options: dict[str, Any] = settings | {"buckets": buckets, "pad_values": fill}
    return Model(program, own, model.device, **options)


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


def evaluated(program: Program, params: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The program's outputs, computed op for op on the CPU."""
    own = {param.name: params[param.name] for param in program.params}
    return Model(program, own, "cpu", optimize=False).run(inputs or {}, seed=0)
