"""Examples held in arrays: matched to a model's inputs, split, and cut into batches."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program, is_inexact
from graphrt.training.batches import Batch


@dataclass(frozen=True)
class Dataset:
    """The examples `rows` of arrays whose first dim counts examples. A 0-d input is shared by all of them."""

    inputs: Mapping[str, np.ndarray]
    targets: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, positions: np.ndarray) -> Batch:
        rows = self.rows[positions]
        return {name: array[rows] if array.ndim else array for name, array in self.inputs.items()}, self.targets[rows]

    def split(self, share: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """The training examples, and a random `share` that is held out."""
        held = max(round(len(self) * share), 1)
        if held >= len(self):
            raise GraphrtError(f"Holding out {held} of {len(self)} examples leaves none to train on. Give more data.")
        rows = np.random.default_rng(seed).permutation(self.rows)
        return Dataset(self.inputs, self.targets, rows[held:]), Dataset(self.inputs, self.targets, rows[:held])

    def batches_per_epoch(self, size: int) -> int:
        return -(-len(self) // size)

    def shuffled(self, size: int, seed: int) -> Callable[[int], Batch]:
        """The batch of each step. An epoch's last one is filled up from its first, so that one shape is compiled."""

        @functools.lru_cache(1)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(len(self))

        def batch(step: int) -> Batch:
            epoch, index = divmod(step, self.batches_per_epoch(size))
            return self.batch(order(epoch).take(range(index * size, (index + 1) * size), mode="wrap"))

        return batch

    def in_order(self, size: int) -> Iterator[tuple[Batch, int]]:
        """Full batches, each with the number of its examples that do not merely fill it up."""
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, start + size) % len(self)), min(size, len(self) - start)


def dataset_for(program: Program, arrays: Mapping[str, np.ndarray], target: str | None) -> Dataset:
    """Inputs are found by name, and a model's only input may be called "x". The one other array is the target."""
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
    return Dataset({name: arrays[key] for name, key in keys.items()}, arrays[target], np.arange(count))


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
