"""A model's inputs, from the files and shapes on the command line."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from graphrt.cli.terminal import printable, tell
from graphrt.errors import GraphrtError
from graphrt.formats.arrays import read_npy, read_npz, storable
from graphrt.ir import DTYPES, Dim, Program, TensorType, dtype_name, is_inexact
from graphrt.runtime.buckets import dynamic_dims
from graphrt.runtime.inputs import check_inputs, refuse_unknown

Sizes = Sequence[tuple[str, tuple[int, ...]]]

DEFAULT_SIZE = 32  # Of a dynamic dim after the first. Most vision models need a multiple of their total stride.


def inputs_from(args: Namespace, program: Program, *, random: bool) -> dict[str, Any]:
    """The checked inputs in `args.inputs`. With `random`, the others are drawn."""
    declared = dict(program.inputs + program.overrides)
    if maps := [name for name, type_ in declared.items() if type_.keys]:
        raise GraphrtError(f"Input {maps[0]!r} is a dict, which no array file holds. Run this model from Python.")
    inputs = read_inputs(args.inputs, program)
    for name, type_ in declared.items():
        if type_.sequence and (keys := list(takewhile(inputs.__contains__, (f"{name}[{i}]" for i in count())))):
            inputs[name] = [_restored(inputs.pop(key), type_) for key in keys]
        elif name in inputs:
            inputs[name] = _restored(inputs[name], type_)
    refuse_unknown("input", inputs, list(declared))
    inputs = check_inputs([item for item in program.inputs + program.overrides if item.name in inputs], inputs)
    if random:
        known = [(name, array.shape) for name, array in inputs.items() if isinstance(array, np.ndarray)]
        sizes = [*args.shape, *(pair for pair in known if pair[0] in dict(program.inputs))]
        shapes, rng = _completed(shapes_from(sizes, program)), np.random.default_rng(args.seed)
        for name, type_ in program.inputs:
            if name not in inputs and (name in dict(sizes) or not type_.optional):
                array = _drawn(name, shapes.get(name), type_.dtype or "float32", rng)
                tell(f"Random input {printable(name)}: {TensorType(array.shape, dtype_name(array.dtype))}")
                inputs[name] = [array] if type_.sequence else array
    return inputs


def shapes_from(sizes: Sizes, program: Program) -> dict[str, tuple[Dim, ...]]:
    """The inputs' shapes as far as `sizes` and the program tell. A size is for an input, or else for a dynamic dim."""
    types, places = dict(program.inputs), dynamic_dims(program)
    refuse_unknown("input or dynamic dim", dict(sizes), [*types, *places])
    shapes = {name: list(type_.shape) for name, type_ in types.items() if type_.shape is not None}

    def fix(name: str, axis: int, size: int) -> None:
        if isinstance(before := shapes[name][axis], int) and before != size:
            raise GraphrtError(f"Axis {axis} of input {name!r} ({types[name]}) cannot be both {before} and {size}.")
        shapes[name][axis] = size

    for name, shape in sizes:
        if name in types:
            if len(shapes.setdefault(name, list(shape))) != len(shape):
                raise GraphrtError(f"Input {name!r} is {types[name]}, so it cannot have the shape {list(shape)}.")
            for axis, size in enumerate(shape):
                fix(name, axis, size)
        elif len(shape) == 1:
            for place in places[name]:
                fix(*place, *shape)
        else:
            raise GraphrtError(f"{name!r} is a dim, so it takes one size, not {list(shape)}.")
    for alike in places.values():  # Dims of one name may differ in size, but those left open follow the others.
        given = [shapes[name][axis] for name, axis in alike if isinstance(shapes[name][axis], int)]
        for name, axis in alike:
            if given and not isinstance(shapes[name][axis], int):
                shapes[name][axis] = given[0]
    return {name: tuple(shape) for name, shape in shapes.items()}


def files_of(items: Sequence[str]) -> list[str]:
    """The paths in the values of --inputs."""
    return [_split(item)[1] for item in items]


def _split(item: str) -> tuple[str | None, str]:
    """NAME=FILE or FILE, either of which may hold an equals sign."""
    splits = [(None, item), *((item[:i], item[i + 1 :]) for i, character in enumerate(item) if character == "=")]
    return next((split for split in splits if os.path.isfile(split[1])), splits[-1])


def read_inputs(items: Sequence[str], program: Program) -> dict[str, Any]:
    """The arrays in these values of --inputs, as they are."""
    arrays: dict[str, Any] = {}
    names = [item.name for item in program.inputs]
    for name, path in map(_split, items):
        if name is None and path.lower().endswith(".npy"):
            if len(names) != 1:
                raise GraphrtError(f"The model has the inputs {names}. Say which one {path} is: NAME={path}.")
            name = names[0]
        found = read_npz(path) if name is None else {name: read_npy(path)}
        if list(found) == ["arr_0"] and len(names) == 1:  # What np.savez calls an array without a name.
            found = {names[0]: found["arr_0"]}
        if twice := arrays.keys() & found.keys():
            raise GraphrtError(f"Input {min(twice)!r} is given twice, the second time by {path}.")
        arrays |= found
    return arrays


def _restored(array: np.ndarray, type_: TensorType) -> np.ndarray:
    """For a dtype that NumPy lacks, take the raw bytes that `np.save` writes, and the wider dtype that we do."""
    if type_.dtype is None or storable(dtype := DTYPES[type_.dtype]) == dtype:
        return array
    if array.dtype.kind == "V" and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    return array.astype("float64") if array.dtype.kind == "f" else array  # The runtime narrows it, if it fits.


def _drawn(name: str, shape: tuple[int, ...] | None, dtype: str, rng: np.random.Generator) -> np.ndarray:
    """Normal floats. Integers are 0 or 1, which any mask, and an index into any table, may be."""
    if shape is None:
        raise GraphrtError(f"The model does not declare the shape of input {name!r}. Give it: --shape {name}=1,3,...")
    try:
        values = rng.standard_normal(shape, "float32") if is_inexact(dtype) else rng.integers(0, 2, shape, "uint8")
    except ValueError as error:
        raise GraphrtError(f"Input {name!r} cannot have the shape {list(shape)}: {error}") from error
    return np.asarray(values, str if dtype == "string" else None).astype(DTYPES[dtype], copy=False)


def _completed(shapes: Mapping[str, Sequence[Dim]]) -> dict[str, tuple[int, ...]]:
    """Give each dim that is still open a size: 1 where it comes first in some input, as a batch does.

    A decoder's cache starts empty, so that its mask, which spans the cache and the new tokens, fits.
    """
    first = {shape[0] for shape in shapes.values() if shape} - {None}

    def size(name: str, axis: int, dim: Dim) -> int:
        is_cache = name.startswith("past") and ".encoder." not in name and "_cross" not in name
        return dim if isinstance(dim, int) else 1 if dim in first or not axis else 0 if is_cache else DEFAULT_SIZE

    return {name: tuple(size(name, *item) for item in enumerate(shape)) for name, shape in shapes.items()}
