"""Pad a dim of the inputs to one of a few sizes, so that few shapes are ever compiled. Only on request."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import is_jax, jax
from graphrt.ir import Input, Program, TensorType
from graphrt.runtime.compiled.recompiles import dim_names
from graphrt.runtime.dispatch import Env
from graphrt.runtime.exact import exact
from graphrt.runtime.inputs import check_inputs, refuse_unknown, require_mapping
from graphrt.runtime.lru import LRU
from graphrt.runtime.padding import Place, followers, quantises_by_range, unpadded_sizes
from graphrt.runtime.plan import Plan

Changes = dict[Place, tuple[int, int]]
"""Each axis of an input that was padded, with its size before and after."""


def dynamic_dims(program: Program) -> dict[str, list[tuple[str, int]]]:
    """Each dynamic dim's name, with the (input, axis) pairs that it stands for. "input:axis" is always a name."""
    places: dict[str, list[tuple[str, int]]] = {}
    for item in program.inputs:
        shape = () if item.type.sequence else item.type.shape or ()
        for axis, name in enumerate(dim_names(item, len(shape))[: len(shape)]):
            if not isinstance(shape[axis], int):
                places.setdefault(name, []).append((item.name, axis))
                places[f"{item.name}:{axis}"] = places[name]
    return places


class Buckets:
    def __init__(self, program: Program, sizes: Mapping[str, Iterable[int]], fill: Mapping[str, Any]) -> None:
        require_mapping(sizes, "buckets")
        require_mapping(fill, "pad_values")
        if not sizes:
            raise GraphrtError("`pad_values` has no effect without `buckets`. Give both, or neither.")
        self._places, types = dynamic_dims(program), dict(program.inputs)
        refuse_unknown("dynamic dim", sizes, list(self._places))
        refuse_unknown("input", fill, list(types))
        self._fill = check_inputs([Input(name, TensorType((), types[name].dtype)) for name in fill], fill)
        declared = {tuple(places): dim for dim, places in reversed(self._places.items())}
        self._sizes = {declared[tuple(self._places[dim])]: _checked_sizes(dim, item) for dim, item in sizes.items()}
        if quantises_by_range(program, {name for dim in self._sizes for name, _ in self._places[dim]}):
            self._sizes = {}
        self._followers: LRU[dict[Place, frozenset[Place]]] = LRU(64)
        self._unpadded: LRU[dict[Place, int | str]] = LRU(1024)

    def __bool__(self) -> bool:
        """Whether anything is ever padded."""
        return bool(self._sizes)

    def pad(self, inputs: Env) -> tuple[Env, Changes]:
        """Checked `inputs`, padded at the end of each dim."""
        inputs, changes = dict(inputs), {}
        for dim, sizes in self._sizes.items():
            for name, axis in self._places[dim]:
                if (array := inputs.get(name)) is not None:
                    size = array.shape[axis]
                    if (padded := next((n for n in sizes if n >= size), size)) > size:
                        widths = [(0, padded - size if i == axis else 0) for i in range(array.ndim)]
                        pad: Any = exact(jax.numpy.pad) if is_jax(array) else np.pad
                        inputs[name] = pad(array, widths, constant_values=self._fill.get(name, 0))
                        changes[name, axis] = size, padded
        return inputs, changes

    def crop(self, plan: Plan, inputs: Env, results: Env, changes: Changes) -> None:
        """Cut the padding off each axis of a result that has a padded dim's size. `inputs` are without padding."""
        program, grown = plan.source, {after for _, after in changes.values()}
        arrays = {name: array for name, array in results.items() if isinstance(array, np.ndarray) or is_jax(array)}
        axes = [(name, axis) for name, array in arrays.items() for axis, n in enumerate(array.shape) if n in grown]
        shapes = {name: value.shape for name, value in inputs.items() if hasattr(value, "shape")}
        known = self._followers.get(program.digest, followers, program)
        sizes: dict[Place, int | str] = {
            place: max(shapes[name][axis] for name, axis in known[place]) for place in axes if known.get(place)
        }
        if open_ := tuple(place for place in axes if place not in known):
            key = program.digest, tuple(shapes.items()), open_  # All that the answer depends on.
            sizes |= self._unpadded.get(key, unpadded_sizes, program, shapes, open_, plan.options.device)
        for (name, axis), size in sizes.items():
            padded = arrays[name].shape[axis]
            if isinstance(size, str):  # Of the inputs' dims of that name, the largest loses no real row.
                pairs = [changes.get((n, a), (shapes[n][a],) * 2) for n, a in self._places.get(size, ()) if n in shapes]
                size = max((before for before, after in pairs if after == padded), default=padded)
            if (size, padded) in changes.values():
                cut = operator.itemgetter((slice(None),) * axis + (slice(size),))
                results[name] = (exact(cut) if is_jax(results[name]) else cut)(results[name])


def _checked_sizes(dim: str, listed: Any) -> list[int]:
    sizes = list(listed) if isinstance(listed, Iterable) else []
    if not sizes or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
        raise GraphrtError(f"The buckets of {dim!r} are {listed!r}. Give a list of sizes, such as [32, 64, 128].")
    return sorted(map(int, sizes))


def sample_inputs(program: Program, sizes: Mapping[str, Any]) -> Env:
    """Inputs of zeros. `sizes` maps an input to its shape or to an array, or a dynamic dim to its size."""
    require_mapping(sizes, "shapes")
    places = dynamic_dims(program)
    refuse_unknown("input or dynamic dim", sizes, [*(item.name for item in program.inputs), *places])
    chosen = {place: size for dim, size in sizes.items() for place in places.get(dim, ())}
    inputs: Env = {}
    for name, type_ in program.inputs:
        shape = sizes.get(name)
        if hasattr(shape, "dtype") or type_.keys:
            inputs[name] = {} if shape is None else shape
            continue
        if not isinstance(shape, Iterable) and type_.shape is not None:
            shape = [chosen.get((name, axis), dim) for axis, dim in enumerate(type_.shape)]
        if shape is not None and all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
            inputs[name] = np.zeros(shape, "U" if type_.dtype == "string" else type_.dtype or "float32")
        elif not type_.optional:
            raise GraphrtError(f"{dict(sizes)} leaves input {name!r} ({type_}) without a shape. Add {name!r}: [...].")
    return inputs
