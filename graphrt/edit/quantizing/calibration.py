"""Samples, and what they show of a model's values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.edit.quantizing.stages import Stages, Values
from graphrt.errors import GraphrtError
from graphrt.ir import Program
from graphrt.runtime.inputs import check_inputs, refuse_unknown

_MOST_SAMPLES = 4  # In a piece.
_LEAST_PIECES = 8
_MOST_HELD_OUT = 16  # Pieces.

Place = tuple[str, int]
"""A value, and the axis of its channels."""


@dataclass
class Channels:
    """For each channel of a value: its extremes, with 0 between them, and the sums of its elements and squares."""

    low: np.ndarray
    high: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    count: int  # Of the elements in a channel.

    @staticmethod
    def of(value: np.ndarray, axis: int) -> "Channels":
        rows = np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis])
        total, squares = np.ones(len(rows), rows.dtype) @ rows, np.einsum("nc,nc->c", rows, rows)
        return Channels(rows.min(0, initial=0), rows.max(0, initial=0), total, squares.astype(np.float64), len(rows))

    def __add__(self, other: "Channels") -> "Channels":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(low, high, self.total + other.total, self.squares + other.squares, self.count + other.count)

    def __truediv__(self, factors: Any) -> "Channels":
        low, high, total = (array / factors for array in (self.low, self.high, self.total))
        return Channels(low, high, total, self.squares / factors**2, self.count)

    @property
    def mean(self) -> np.ndarray:
        return self.total / max(self.count, 1)

    @property
    def size(self) -> int:
        return self.count * len(self.low)


def observed(stages: Stages, places: Iterable[Place], batches: Sequence[Values]) -> dict[Place, Channels]:
    """Those of the places that lie between two stages."""
    wanted, found = set(places), dict[Place, Channels]()
    for batch in batches:
        left = set(wanted)
        for _, (values,) in stages.sweep([batch]):
            for name, axis in [place for place in left if place[0] in values]:
                left.remove(place := (name, axis))
                channels = Channels.of(values[name], axis)
                if not np.isfinite(channels.high - channels.low).all():
                    raise GraphrtError(f"A calibration sample makes {name!r} infinite or NaN. Give typical inputs.")
                found[place] = found[place] + channels if place in found else channels
    return found


def checked_pieces(program: Program, batches: Any, what: str) -> list[Values]:
    """The batches in small pieces. A batch is a dict of inputs, or an array for a model's only input.

    A lone batch needs no list around it.
    """
    inputs = program.inputs
    is_array = len(inputs) == 1 and getattr(batches, "ndim", None) == len(inputs[0].type.shape or ())
    if isinstance(batches, Mapping) or is_array:
        batches = [batches]
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise GraphrtError(f"`{what}` must be a list of batches, each {{input: array}}, but is {batches!r}.")
    batches = [{inputs[0].name: x} if len(inputs) == 1 and not isinstance(x, Mapping) else x for x in batches]
    if not batches:
        raise GraphrtError(f"`{what}` has no batches. Give a few, or None.")
    step = min(max(sum(_length(program, batch) or 1 for batch in batches) // _LEAST_PIECES, 1), _MOST_SAMPLES)
    found = []
    for number, batch in enumerate(batches, 1):
        try:
            if not isinstance(batch, Mapping):
                raise GraphrtError(f"It is a {type(batch).__name__}, but the model takes a dict of inputs.")
            refuse_unknown("input", batch, [item.name for item in inputs])
            found += [check_inputs(inputs, piece) for piece in _pieces(program, batch, step)]
        except GraphrtError as error:
            raise GraphrtError(f"{what.replace('_', '-').capitalize()} batch {number}: {error}") from error
    return found


def split(pieces: list[Values]) -> tuple[list[Values], list[Values]]:
    """The pieces to take ranges from, and a quarter to check on, from all over. A lone piece is only checked on."""
    every = max(4, -(-len(pieces) // _MOST_HELD_OUT))
    held_out = range(len(pieces) - 1, -1, -every)
    return [piece for index, piece in enumerate(pieces) if index not in held_out], [pieces[i] for i in held_out]


def _length(program: Program, batch: Any) -> int | None:
    """The number of samples, if every input has them along its first axis."""
    shapes = [item.type.shape for item in program.inputs]
    if not isinstance(batch, Mapping) or not all(shapes) or not all(getattr(x, "ndim", 0) for x in batch.values()):
        return None
    lengths, dims = {len(x) for x in batch.values()}, {shape[0] for shape in shapes if shape}
    return lengths.pop() if len(lengths) == len(dims) == 1 else None


def _pieces(program: Program, batch: Mapping[str, Any], step: int) -> list[Mapping[str, Any]]:
    """Of the size that the model takes, or else of `step` samples. What is left over by a fixed size is not used."""
    if not (length := _length(program, batch)):
        return [batch]
    if isinstance(fixed := (program.inputs[0].type.shape or ())[0], int) and fixed:
        step, length = fixed, length - length % fixed or length
    return [{name: x[start : start + step] for name, x in batch.items()} for start in range(0, length, step)]
