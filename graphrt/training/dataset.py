"""Examples: split, and cut into batches that are read ahead of the step. Also, those that arrays hold."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program, is_inexact
from graphrt.training.ahead import ahead
from graphrt.training.batches import Batch
from graphrt.training.front import Front
from graphrt.training.origin import digest

Read: TypeAlias = Callable[[np.ndarray, np.random.Generator | None], dict[str, Any]]
"""The model's inputs for some rows. With a generator, they may be varied at random."""
_Request: TypeAlias = tuple[
    np.ndarray, Hashable, np.random.Generator | None
]  # Positions, and the front's key for them.


@dataclass(frozen=True)
class Dataset:
    """The examples `rows` of a source."""

    read: Read
    targets: np.ndarray  # Of the whole source, like `lengths`.
    rows: np.ndarray
    content: str  # A digest of the source's inputs.
    lengths: np.ndarray | None = None  # What each text is padded to. Those of one length go into a batch together.
    augmented: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def digest(self) -> str:
        return digest({self.content: self.targets})

    def sample(self, size: int) -> dict[str, Any]:
        """The inputs of some batch."""
        return self.read(np.resize(self.rows[:size], size), None)

    def split(self, share: float, seed: int, by_class: bool = False) -> tuple["Dataset", "Dataset"]:
        """The training examples, and a random `share` that is held out. `by_class` takes that share of each class."""
        held = max(round(len(self) * share), 1)
        if held >= len(self):
            raise GraphrtError(f"Holding out {held} of {len(self)} examples leaves none to train on. Give more data.")
        rows = np.random.default_rng(seed).permutation(self.rows)
        out = _evenly(self.targets[rows], held) if by_class else np.arange(len(rows)) < held
        return replace(self, rows=rows[~out]), replace(self, rows=rows[out])

    def batches_per_epoch(self, size: int) -> int:
        return -(-len(self) // size)

    def shuffled(self, size: int, seed: int, steps: Iterable[int], front: Front | None = None) -> Iterator[Batch]:
        """The batch of each of `steps`. Behind a `front` that keeps its features, only the batches' order changes."""
        kept, count = front is not None and not self.augmented, self.batches_per_epoch(size)

        @functools.lru_cache(1)
        def plan(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            rng = np.random.default_rng([seed, epoch])
            batches = self._grouped((np.random.default_rng([seed, 0]) if kept else rng).permutation(len(self)), size)
            return batches, rng.permutation(count) if kept or self.lengths is not None else np.arange(count)

        def request(step: int) -> _Request:
            batches, order = plan(step // count)
            index = int(order[step % count])
            return batches[index], index if kept else None, np.random.default_rng([seed, step, 1])

        return self._batches(map(request, steps), front)

    def in_order(self, size: int, front: Front | None = None) -> Iterator[tuple[Batch, int]]:
        """Full batches, each with the number of its examples that do not merely fill it up."""
        batches = self._grouped(np.arange(len(self)), size)
        requests = ((positions, ("in order", index), None) for index, positions in enumerate(batches))
        for index, batch in enumerate(self._batches(requests, front)):
            yield batch, min(size, len(self) - index * size)

    def _grouped(self, positions: np.ndarray, size: int) -> np.ndarray:
        """A row for each batch. The last is filled up from the first, so that no other shape is compiled."""
        if self.lengths is not None:
            positions = positions[np.argsort(self.lengths[self.rows[positions]], kind="stable")]
        return positions.take(np.arange(self.batches_per_epoch(size) * size), mode="wrap").reshape(-1, size)

    def _batches(self, requests: Iterable[_Request], front: Front | None) -> Iterator[Batch]:
        def read(request: _Request) -> tuple[dict[str, Any], Hashable, np.ndarray]:
            positions, key, rng = request
            rows = self.rows[positions]
            return {} if front and front.has(key) else self.read(rows, rng), key, self.targets[rows]

        for inputs, key, targets in ahead(read, requests):
            yield front.features(inputs, key) if front else inputs, targets


def _evenly(labels: np.ndarray, count: int) -> np.ndarray:
    """A mask of about `count` examples, with the same share of each class. Every class leaves an example out of it."""
    sizes, order = np.bincount(labels), np.argsort(labels, kind="stable")
    places = np.empty(len(labels))
    places[order] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    spare = np.flatnonzero(places + 1 < sizes[labels])
    if not len(spare):
        raise GraphrtError("No label occurs twice, so no example can be held out. Check which column has the labels.")
    mask = np.zeros(len(labels), bool)
    mask[spare[np.argsort((places[spare] + 0.5) / sizes[labels[spare]], kind="stable")[:count]]] = True
    return mask


def dataset_for(program: Program, arrays: Mapping[str, np.ndarray], target: str | None) -> Dataset:
    """Inputs are found by name, and a model's only input may be called "x". The one other array is the target.

    The first dim of each array counts the examples, but a 0-d input is shared by all of them.
    """
    held = f"The data holds {', '.join(map(repr, arrays)) or 'no arrays'}"
    keys = {item.name: item.name for item in program.inputs + program.overrides if item.name in arrays}
    missing = [name for name, type_ in program.inputs if name not in keys and not type_.optional]
    if len(program.inputs) == len(missing) == 1 and "x" in arrays:
        keys[missing.pop()] = "x"
    if missing:
        raise GraphrtError(f"The model's input {missing[0]!r} needs an array of that name. {held}.")
    others = [key for key in arrays if key not in keys.values()]
    if target is None and len(others) != 1:
        advice = "Choose one with --target." if others else "Add one, such as 'y'."
        raise GraphrtError(f"Besides the inputs, the data needs one array of targets. {held}. {advice}")
    if (target := others[0] if target is None else target) not in arrays:
        raise GraphrtError(f"There is no array {target!r} to use as the target. {held}.")
    count = len(arrays[target]) if arrays[target].ndim else 0
    if count < 2:
        raise GraphrtError(f"{target!r} has shape {list(arrays[target].shape)}. It needs a row for each example.")
    for key in (*keys.values(), target):
        _check(key, arrays[key], count, target)
    inputs = {name: arrays[key] for name, key in keys.items()}

    def read(rows: np.ndarray, _: Any) -> dict[str, Any]:
        return {name: array[rows] if array.ndim else array for name, array in inputs.items()}

    return Dataset(read, arrays[target], np.arange(count), digest(inputs))


def batch_size_for(program: Program, asked: int | None, examples: int) -> int:
    """A model that was exported with a fixed batch size keeps it."""
    for name, type_ in program.inputs:
        if type_.shape and isinstance(fixed := type_.shape[0], int):
            if asked not in (None, fixed):
                raise GraphrtError(f"Input {name!r} is {type_}, so the batch size must be {fixed}, not {asked}.")
            return fixed
    return min(asked or 32, examples)


def _check(key: str, array: np.ndarray, count: int, target: str) -> None:
    if array.dtype.kind not in "biuf":
        raise GraphrtError(f"{key!r} is {array.dtype}, but must hold real numbers. Number the classes from 0.")
    if array.ndim and len(array) != count:
        raise GraphrtError(f"{key!r} has {len(array)} rows, but {target!r} has {count}. Give each one per example.")
    if is_inexact(array.dtype) and (bad := ~np.isfinite(array) if key == target else np.isnan(array)).any():
        row = np.argmax(bad.reshape(count, -1).any(axis=1)) if array.ndim else 0
        raise GraphrtError(f"{key!r} holds {array[bad].flat[0]} in row {row}. Remove or correct that example.")
