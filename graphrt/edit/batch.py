"""Let a model that was exported with a fixed batch take any number of samples.

The program for one sample is found first, and then written anew for many, by the rules that its ops state.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphrt.edit.graph import derived, evaluated, require_model
from graphrt.edit.mapping import Mapped
from graphrt.edit.names import dim_names, nearest, unused_name, without
from graphrt.edit.narrowing import Narrowed, Place
from graphrt.edit.placing import STACKED
from graphrt.edit.samples import agree, drawn, first_run
from graphrt.errors import GraphrtError
from graphrt.ir import Dim, Output, Program
from graphrt.ir.facts import Fact, Shape, to_type, with_dim
from graphrt.ir.graph import Graph
from graphrt.ir.inference import infer
from graphrt.ir.schema import is_random, operands_in
from graphrt.model import Model

Axes = dict[str, int]
"""The axis of the batch, in each input or output that has one."""

_MOST_TRIALS = 32
_CUT = "Cut the model before that, or export it again with a dynamic batch."


class _Freed(NamedTuple):
    cost: int
    program: Program
    inputs: Axes
    outputs: Axes
    in_lanes: bool


def free_batch(model: Model, axes: Mapping[str, int | None] | None = None) -> Model:
    """A model that takes any number of samples, and gives for each what `model` gives for it alone.

    The batch is the first dim of the first input, and in other inputs the dim of that size. `axes` gives its axis in
    the inputs where that is otherwise, or is ambiguous; None stands for an input that all samples share.
    """
    program = require_model(model).program
    try:
        size, choices = _choices(program, dict(axes or {}))
        freed = _best(model, size, choices)
        is_same = _check(model, size, freed)
    except GraphrtError as error:
        raise GraphrtError(f"Cannot free the batch. {error}") from error
    return derived(model, program if is_same else freed.program, model.params)


def _choices(program: Program, given: dict[str, int | None]) -> tuple[Dim, dict[str, list[int]]]:
    """The size of the batch, and where each input may have it."""
    types = dict(program.inputs)
    for name, axis in given.items():
        if name not in types:
            raise GraphrtError(f"There is no input {name!r}. {nearest(name, types)}")
        rank = len(types[name].shape or ())
        if axis is not None and (type(axis) is not int or not -rank <= axis < rank):
            raise GraphrtError(f"Input {name!r} is {types[name]}, which has no axis {axis!r}.")
    shapes = {}
    for name, type_ in types.items():
        if given.get(name, 0) is not None and type_.shape != ():
            if type_.sequence or type_.optional or type_.shape is None:
                raise GraphrtError(f"Input {name!r} is {type_}, not a tensor of a known rank.")
            shapes[name] = type_.shape
    size = next((shape[given.get(name) or 0] for name, shape in shapes.items()), 0)
    if size == 0:
        raise GraphrtError("The model has no input with a first dim, so it has no batch to free.")
    choices, g = dict[str, list[int]](), Graph(program)
    for name, shape in shapes.items():
        if name in given or not choices:
            choices[name] = [(given.get(name) or 0) % len(shape)]
            if isinstance(found := shape[choices[name][0]], int) and found != (size if isinstance(size, int) else 1):
                raise GraphrtError(f"The batch is {size}, but axis {given[name]} of {name!r} is {found}.")
        elif not (shape == (1,) and _is_setting(g, name)):
            same = [axis for axis, n in enumerate(shape) if n is not None and n == size]
            dynamic = [axis for axis, n in enumerate(shape) if not (isinstance(size, int) or isinstance(n, int))]
            choices[name] = same or ([0] if 0 in dynamic else dynamic)
    return size, {name: places for name, places in choices.items() if places}


def _is_setting(g: Graph, name: str) -> bool:
    """Whether one number decides a shape or a branch, with the help of constants alone, as the k of a top-k does."""
    alone = {name}
    for node in g.nodes:
        if not alone.isdisjoint(node.inputs):
            conditions = node.inputs[: {"if": 1, "loop": 2}.get(node.kind, 0)]
            if not alone.isdisjoint([*operands_in(node, "static"), *conditions]):
                return True
            if all(x in alone or x in g.fixed for x in node.inputs):
                alone.update(node.outputs)
    return False


def _best(model: Model, size: Dim, choices: dict[str, list[int]]) -> _Freed:
    """Where an input has a choice, the graph tells: on the right axis its batch meets the others' without moving."""
    types, groups = dict(model.program.inputs), dict[object, list[str]]()
    for name, places in choices.items():  # Inputs of one type, such as a cache's layers, have it on one axis.
        groups.setdefault((types[name], *places), []).append(name)
    options = [choices[names[0]] for names in groups.values()]
    found, errors = [], []
    for chosen in itertools.product(*options) if math.prod(map(len, options)) <= _MOST_TRIALS else ():
        axes = {name: axis for names, axis in zip(groups.values(), chosen, strict=True) for name in names}
        try:
            found.append(_freed(model, size, {name: axes[name] for name in choices}))
        except GraphrtError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    best = [item for item in found if item.cost == min(other.cost for other in found)]
    for name, places in choices.items():
        left = sorted({item.inputs[name] for item in best}) or places
        if len(left) > 1 and (left[0] or not best):
            raise GraphrtError(
                f"Input {name!r} is {types[name]}, so its batch may be on axis {' or '.join(map(str, left))}. "
                f"Say which, with --batch-axis {name}={left[0]} or axes={{{name!r}: {left[0]}}}."
            )
        best = [item for item in best if item.inputs[name] == left[0]] if len(left) == 1 or not left[0] else best
    return best[0]


def _with_batch(program: Program, axes: Axes, size: Dim) -> Program:
    shapes = {name: type_.shape for name, type_ in program.inputs}
    return program.with_shapes({name: with_dim(shapes[name], axis, size) for name, axis in axes.items()})


def _for_one(model: Model, size: Dim, axes: Axes) -> tuple[Program, Axes]:
    """The program for one sample, and the axes of those outputs whose batch could be followed."""
    program = Graph(model.program).finish()
    if size == 1 or not isinstance(size, int):
        return _with_batch(program, axes, 1), {}
    inputs = drawn(program, (first_run(program, model.params) or (1,))[0], 0)

    def data(name: str) -> np.ndarray | None:
        with suppress(GraphrtError):
            return evaluated(replace(program, outputs=(Output(name, name),)), model.params, inputs)[name]
        return None

    try:
        narrowed = Narrowed(infer(program), {name: Place(axis) for name, axis in axes.items()}, size, data)
        places = {name: narrowed.places[value] for name, value, _ in program.outputs if value in narrowed.places}
        if mixed := [name for name, place in places.items() if place.rounds != 1]:
            raise GraphrtError(f"The samples take turns along an axis of output {mixed[0]!r}.")
        if numbered := [name for name, place in places.items() if place.offset]:
            raise GraphrtError(f"Output {numbered[0]!r} depends on a sample's place in the batch.")
    except GraphrtError as error:
        first, axis = next(iter(axes.items()))
        raise GraphrtError(
            f"{error} (The batch is axis {axis} of {first!r}; --batch-axis or `axes` names another.) {_CUT}"
        ) from error
    return _with_batch(narrowed.finish(), axes, 1), {name: place.axis for name, place in places.items()}


def _freed(model: Model, size: Dim, axes: Axes) -> _Freed:
    single, followed = _for_one(model, size, axes)
    b, (first, axis) = Mapped(infer(single), axes), next(iter(axes.items()))
    b.op("shape", first, start=axis, end=axis + 1, name=b.count)
    b.write()
    batch = size if isinstance(size, str) else unused_name("batch", dim_names(single))
    seen = functools.cache(lambda: (first_run(single, model.params) or (0, {}))[1])
    outputs, places = [], {}
    for name, value, declared in single.outputs:
        fact, is_fixed = b.facts[value], all(isinstance(n, int) for n in declared.shape or [None])
        if (cause := b.ragged.get(value)) and (fact.holder or not (is_fixed or cause.subprograms)):
            raise GraphrtError(f"The size of what the {cause.label} gives may depend on the data. {_CUT}")
        if value in b.places and not fact.holder:
            dims, shape = to_type(fact).shape if declared.shape is None else declared.shape, fact.shape
            if shape is None or not all(type(n) is int for n in shape):  # A run shows what inference leaves open.
                shape = seen()[name].shape if name in seen() else dims
            places[name] = place = followed[name] if name in followed else _output_place(b, value, shape, axes)
            if dims is not None:
                alone = place == STACKED or shape[place] == 1
                declared = replace(
                    declared, shape=(*dims[: max(place, 0)], batch if alone else None, *dims[place + 1 :])
                )
            value = b.at(value, place)
        outputs.append(Output(name, value, declared))
    program = replace(_with_batch(single, axes, batch), ops=b.ops_so_far(), outputs=tuple(outputs))
    return _Freed(b.cost, without(Graph(program).finish(), ["batch"]), axes, places, b.in_lanes)


def _output_place(b: Mapped, value: str, shape: Shape, axes: Axes) -> int:
    """A state goes out on the axis that it came in on. Else it is the first, unless that holds something else."""
    if not shape:
        return STACKED

    def takes_it(state: Fact) -> bool:
        fits = all(m == n or type(m) is not int for m, n in zip(state.shape, shape, strict=False))
        return fits and (state.dtype, len(state.shape)) == (b.facts[value].dtype or state.dtype, len(shape))

    held, states = b.places[value], [axis for name, axis in axes.items() if takes_it(b.facts[name])]
    if states:
        return held if held in states else states[-1]
    return held if shape[0] != 1 and held != STACKED and shape[held] == 1 else 0


def _check(model: Model, size: Dim, freed: _Freed) -> bool:
    """Hold the new program against the old on random samples. Returns whether the old one was as free already."""
    batch = size if isinstance(size, int) else 1
    old = _with_batch(model.program, freed.inputs, batch)
    if any(map(is_random, old.ops)) or not (run := first_run(old, model.params)):
        return False
    samples = [drawn(old, run[0], seed) for seed in range(3 if batch == 1 else 2)]
    samples = [samples[0] | {name: sample[name] for name in freed.inputs} for sample in samples]
    try:
        apart = [run[1], *(evaluated(old, model.params, sample) for sample in samples[1:])]
    except GraphrtError:
        return False
    inputs = samples[0] | {
        name: np.concatenate([x[name] for x in samples], axis) for name, axis in freed.inputs.items()
    }
    found = evaluated(freed.program, model.params, inputs)
    wanted = {
        name: np.stack(parts) if axis == STACKED else np.concatenate(parts, axis)
        for name, axis in freed.outputs.items()
        for parts in [[outputs[name] for outputs in apart]]
    }
    if wrong := [name for name in wanted if not agree(found[name], wanted[name])]:
        raise GraphrtError(f"On random samples, output {wrong[0]!r} is not what they give apart. {_CUT}")
    if isinstance(size, int) or not freed.in_lanes:
        return False
    with suppress(GraphrtError):
        found = evaluated(model.program, model.params, inputs)
        return all(agree(found[name], wanted[name]) for name in wanted)
    return False
