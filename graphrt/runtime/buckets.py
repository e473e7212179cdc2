"""Pad a dim of the inputs to one of a few sizes, so that few shapes are ever compiled. Only on request."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program
from graphrt.kernels.base import namespace
from graphrt.runtime.inputs import refuse_unknown, require_mapping
from graphrt.runtime.recompiles import dim_names
from graphrt.runtime.trace import Env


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
        self._places, self._fill = dynamic_dims(program), dict(fill)
        refuse_unknown("dynamic dim", sizes, list(self._places))
        refuse_unknown("input", fill, [item.name for item in program.inputs])
        self._sizes = {dim: _checked_sizes(dim, listed) for dim, listed in sizes.items()}

    def pad(self, inputs: Env) -> dict[str, tuple[int, int]]:
        """Pad checked `inputs` in place, at the end of each dim. Returns dim -> (its size, its padded size)."""
        changes = {}
        for dim, sizes in self._sizes.items():
            for name, axis in self._places[dim]:
                if (array := inputs.get(name)) is not None:
                    size = array.shape[axis]
                    padded = next((n for n in sizes if n >= size), size)
                    widths = [(0, padded - size if i == axis else 0) for i in range(array.ndim)]
                    inputs[name] = namespace(array).pad(array, widths, constant_values=self._fill.get(name, 0))
                    changes[dim] = size, padded
        return changes

    def crop(self, program: Program, results: Env, changes: Mapping[str, tuple[int, int]]) -> None:
        """Cut the padding off each output that declares a padded dim by name."""
        for name, _, type_ in program.outputs:
            array = results[name]
            if isinstance(array, jax.Array | np.ndarray) and len(type_.shape or ()) == array.ndim:
                pairs = zip(type_.shape or (), array.shape, strict=True)
                index = tuple(slice(changes[d][0] if d in changes and changes[d][1] == n else n) for d, n in pairs)  # type: ignore[index]
                results[name] = array[index]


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
        if hasattr(shape, "dtype"):
            inputs[name] = shape
            continue
        if not isinstance(shape, Iterable) and type_.shape is not None:
            shape = [chosen.get((name, axis), dim) for axis, dim in enumerate(type_.shape)]
        if shape is not None and all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
            inputs[name] = np.zeros(shape, type_.dtype or "float32")
        elif not type_.optional:
            raise GraphrtError(f"{dict(sizes)} leaves input {name!r} ({type_}) without a shape. Add {name!r}: [...].")
    return inputs
