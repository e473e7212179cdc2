"""Run a model op by op on two samples, one at a time and both at once, to see where the batch is in each value."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.ir import DTYPES, Input, Op, Output, Program, TensorType, is_inexact
from graphrt.model import Model

Values = dict[str, Any]

_ORDINARY = 1e4  # A larger number is the fill of a mask, which says nothing about the rounding of the rest.


class Place(NamedTuple):
    """Where the batch is: along `axis`, the samples take turns with `run` positions each.

    A batch that has an axis to itself has runs of its own size. Merged with 12 heads after it, they are 12 times that.
    """

    axis: int
    run: int


def joined(samples: Sequence[np.ndarray], place: Place) -> np.ndarray:
    """The value that the samples' values make together."""
    shape, axis = samples[0].shape, place.axis
    runs = [
        sample.reshape(*shape[:axis], shape[axis] // place.run, place.run, *shape[axis + 1 :]) for sample in samples
    ]
    return np.stack(runs, axis + 1).reshape(*shape[:axis], len(samples) * shape[axis], *shape[axis + 1 :])


def place_in(together: np.ndarray, samples: Sequence[np.ndarray], likely: Iterable[int]) -> Place | None:
    """How `together` is made of the samples, if it is. Where several runs fit, the first of `likely` wins."""
    shape = samples[0].shape
    if together.ndim != len(shape) or any(sample.shape != shape for sample in samples):
        return None
    axes = [axis for axis, size in enumerate(shape) if together.shape[axis] != size]
    if len(axes) != 1 or together.shape[axes[0]] != len(samples) * (size := shape[axes[0]]):
        return None
    runs = dict.fromkeys(run for run in (*likely, *range(size, 0, -1)) if not size % run)
    places = (Place(axes[0], run) for run in runs)
    return next((place for place in places if agree(together, joined(samples, place))), None)


def agree(first: Any, second: Any, slack: float = 1.0) -> bool:
    """Whether the two are equal, but for the rounding of floats."""
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)) or first.shape != second.shape:
        return False
    if first.tobytes() == second.tobytes() if first.size < 4096 else np.array_equal(first, second):
        return True
    if not is_inexact(first.dtype):
        return False
    share = slack * (1e-4 if first.dtype.itemsize >= 4 else 2e-2)
    first, second = (x if x.dtype.itemsize >= 4 else x.astype(np.float32) for x in (first, second))
    sizes = np.abs(second)
    scale = sizes.max(initial=0, where=sizes < _ORDINARY)
    return bool(np.allclose(first, second, rtol=share, atol=share * scale, equal_nan=True))


def after_reshape(before: Sequence[int], place: Place, after: Sequence[int], batch: int) -> Place | None:
    """Where a reshape puts the batch. One of size 1 fits in several places, of which this takes the usual one."""
    group = place.run * math.prod(before[place.axis + 1 :])  # The elements that lie together in a whole batch.
    places = []
    for axis, size in enumerate(after):
        step = math.prod(after[axis + 1 :])
        if step and group and not group % (step * batch) and not size * step % group:
            places.append(Place(axis, group // step))
    own = [place for place in places if after[place.axis] == batch]
    before_the_features = [place for place in places if place.axis < len(after) - 1]
    return next(iter(own or before_the_features[::-1] or places), None)


def run_ops(ops: Sequence[Op], values: Mapping[str, Any]) -> Values:
    """The results of `ops`, whose other operands are in `values`."""
    made = [name for op in ops for name in op.outputs if name]
    given = {name: values[name] for op in ops for name in op.inputs if name and name not in made}
    types = {name: TensorType(sequence=isinstance(x, list), optional=x is None) for name, x in given.items()}
    outputs = tuple(Output(name, name) for name in made)
    program = Program(tuple(Input(*item) for item in types.items()), (), tuple(ops), outputs)
    return Model(program, None, "cpu", optimize=False).run(given, seed=0)


def drawn(type_: TensorType, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Normal floats. Integers are 0 or 1, which any mask, and an index into any table, may be."""
    dtype = type_.dtype or "float32"
    if is_inexact(dtype):
        return rng.standard_normal(shape, np.float32).astype(DTYPES[dtype])
    is_picture = dtype == "uint8" and len(shape) > 2
    return rng.integers(0, 256 if is_picture else 2, shape).astype(DTYPES[dtype])
