"""The caller's batches: which one belongs to each step, and how it gets to the device."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.runtime.inputs import as_array

Batch: TypeAlias = tuple[Mapping[str, Any], Any]
Batches: TypeAlias = Iterable[Batch] | Callable[[int], Batch]

_FORMS = "a list of (inputs, targets) pairs, an iterator over such pairs, or a function from the step to one"


def numbered(batches: Batches, start: int, steps: int | None) -> Iterator[tuple[int, Batch]]:
    """Each step from `start` on, with the batch that an unbroken run would have had there."""
    if isinstance(batches, Mapping) or not (isinstance(batches, Iterable) or callable(batches)):
        raise GraphrtError(f"`batches` must be {_FORMS}, but is a {type(batches).__name__}.")
    if not isinstance(batches, Iterable):
        if steps is None:
            raise GraphrtError("`batches` is a function, so it never ends. Pass `steps`.")
        return ((step, as_pair(batches(step), step)) for step in range(start, steps))
    return _skipping(itertools.islice(batches if steps is None else _passes(batches), steps), start)


def narrowed(label: str, value: Any) -> Any:
    """`value` in a dtype that JAX holds under the caller's x64 flag. Floats are rounded; integers must fit."""
    array = as_array(label, value)
    if isinstance(array, jax.Array):
        return array
    result = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and result.dtype != array.dtype and (lost := result != array).any():
        raise GraphrtError(
            f"{label} holds {array[lost].flat[0]}, which does not fit {result.dtype}, and JAX's 64-bit mode is off. "
            "Call `train` inside `with jax.enable_x64():`."
        )
    return np.asarray(result)


def narrowed_tree(label: str, value: Any) -> Any:
    """`narrowed` for each array of a pytree."""
    return jax.tree.map(lambda leaf: narrowed(label, leaf), value, is_leaf=_is_list_of_numbers)


def held_apart(batches: Batches, validation: Any) -> tuple[Batches, Iterable[Batch] | None]:
    """The batches to train on and those to validate on. A share is taken from the end, so no seed can move it."""
    if validation is None:
        return batches, None
    if not isinstance(validation, float):
        if not isinstance(validation, Iterable) or isinstance(validation, Iterator | Mapping | str):
            raise GraphrtError(
                "`validation` must be a share such as 0.2, or a collection of (inputs, targets) pairs that can be "
                f"read again in each epoch, but is a {type(validation).__name__}."
            )
        return batches, validation
    if not (isinstance(batches, list | tuple) and 0 < validation < 1):
        raise GraphrtError("A share as `validation` must lie between 0 and 1, and needs `batches` to be a list.")
    if (held := max(round(len(batches) * validation), 1)) >= len(batches):
        raise GraphrtError(f"Holding out {held} of {len(batches)} batches leaves none to train on. Give more data.")
    return batches[:-held], batches[-held:]


def _is_list_of_numbers(value: Any) -> bool:
    """Such a list is one array. A list of arrays is a sequence."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, int | float | complex) or (isinstance(first, list) and _is_list_of_numbers(first))


def _passes(batches: Iterable[Batch]) -> Iterator[Batch]:
    """A collection again and again. An iterator, or an empty collection, ends."""
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            return


def _skipping(batches: Iterable[Batch], start: int) -> Iterator[tuple[int, Batch]]:
    step = -1
    for step, batch in enumerate(batches):
        if step >= start:
            yield step, as_pair(batch, step)
    if step + 1 < start:
        raise GraphrtError(
            f"The checkpoint has done {start} steps, but `batches` ended after {step + 1}. "
            "To resume, pass all the batches again, from the first."
        )
    if step < 0:
        raise GraphrtError("`batches` is empty. If it is an iterator, something may have used it up.")


def as_pair(batch: Any, step: int) -> Batch:
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping)):
        raise GraphrtError(
            f"The batch of step {step} is a {type(batch).__name__}, not a pair ({{input name: array}}, targets). "
            f"`batches` must be {_FORMS}."
        )
    return batch[0], batch[1]
