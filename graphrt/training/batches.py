"""The caller's batches: which one belongs to each step, and how it gets to the device."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import jax
import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.runtime.devices import to_host
from graphrt.runtime.inputs import as_array

Batch: TypeAlias = tuple[Mapping[str, Any], Any]
Batches: TypeAlias = Iterable[Batch] | Callable[[int], Batch]

_FORMS = "a list of (inputs, targets) pairs, an iterator over such pairs, or a function from the step to one"
_COMPARED = 100  # The most batches that a function is asked for again, on a resume.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples keep step with no period.


class OtherBatch(Exception):
    """The batch of the step `args[0]` is not the one that the checkpoint's run had."""


def continued(batches: Batches, seen: Sequence[int], steps: int | None) -> tuple[Batch | None, Iterator[Batch]]:
    """The first step's batch if that step is done, and those that an unbroken run would have had for the steps left.

    `seen` has the `digest_of` each batch that is done, or 0. The first batch is None too where `batches` differ from
    one reading to the next, as a loader that shuffles does. Other batches than those seen raise `OtherBatch`.
    """
    if isinstance(batches, Mapping) or not (isinstance(batches, Iterable) or callable(batches)):
        raise GraphrtError(f"`batches` must be {_FORMS}, but is a {type(batches).__name__}.")
    if not isinstance(batches, Iterable) and steps is None:
        raise GraphrtError("`batches` is a function, so it never ends. Pass `steps`.")
    try:
        if not (seen and not seen[0] and _varies(batches, 0)):
            return _wound(batches, seen, steps)
    except OtherBatch as other:
        reordered = isinstance(batches, list | tuple) and {0, *map(digest_of, batches)} >= {*seen[: len(batches)]}
        if not (reordered or _varies(batches, other.args[0])):
            raise
    return None, _wound(batches, [0] * len(seen), steps)[1]


def digest_of(value: Any) -> int:
    """Of the numbers and texts in a pytree."""
    hasher = xxhash.xxh3_64()
    for leaf in jax.tree.leaves(_plain(value), is_leaf=_is_list_of_numbers):
        array = np.ascontiguousarray(to_host(leaf) if isinstance(leaf, jax.Array) else leaf)
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(
            ascii(array.tolist()).encode() if array.dtype.hasobject else array.reshape(-1).view(np.uint8).data
        )
    return hasher.intdigest()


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


def held_apart(batches: Batches, validation: Any, spread: bool) -> tuple[Batches, Iterable[Batch] | None]:
    """The batches to train on and those to validate on. No seed moves a share: it is `spread`, or the end."""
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
    out = _spread(batches, held) if spread else range(len(batches) - held, len(batches))
    return [batch for index, batch in enumerate(batches) if index not in out], [batches[index] for index in sorted(out)]


def _spread(batches: Sequence[Batch], count: int) -> set[int]:
    """One batch from each of `count` stretches of the list, but none that takes the last examples of a class."""
    classes = [_classes(as_pair(batch, index)[1]) for index, batch in enumerate(batches)]
    holders, out = Counter(label for labels in classes for label in labels), set()
    for number, stretch in enumerate(np.array_split(np.arange(len(batches)), count), 1):
        for index in np.roll(stretch, -int(number * _GOLDEN % 1 * len(stretch))).tolist():
            if all(holders[label] > 1 for label, examples in classes[index].items() if examples > 1):
                holders.subtract(classes[index].keys())
                out.add(index)
                break
    if not out:
        raise GraphrtError(
            "Each batch has a class that no other has, so none can be held out. "
            "Shuffle the examples before you cut them into batches, or give `validation` batches of its own."
        )
    return out


def _classes(targets: Any) -> Counter[int]:
    """The number of examples of each class, where the targets are class numbers."""
    labels = np.asarray(targets) if hasattr(targets, "shape") or _is_list_of_numbers(targets) else np.zeros(0)
    are_classes = labels.dtype.kind in "iu" and labels.squeeze().ndim < 2
    return Counter(map(int, labels.flat if are_classes else ()))


def _plain(value: Any) -> Any:
    """JAX looks into no mapping but a dict."""
    if isinstance(value, tuple | list) and not _is_list_of_numbers(value):
        return tuple(map(_plain, value))
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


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


def _wound(batches: Batches, seen: Sequence[int], steps: int | None) -> tuple[Batch | None, Iterator[Batch]]:
    """Only the first pass over a collection is compared, since the caller may reorder it between epochs."""
    done, first, step = len(seen), None, -1
    rest: Iterator[tuple[int, Batch]]
    if isinstance(batches, Iterable):
        rest = enumerate(batches if steps is None else itertools.islice(_passes(batches), max(steps, done)))
        past: Iterable[tuple[int, Batch]] = itertools.islice(rest, done)
    else:
        some = np.linspace(0, done - 1, min(done, _COMPARED)).round().astype(int).tolist()
        past, rest = (((step, batches(step)) for step in each) for each in (some, range(done, steps or 0)))
    for step, batch in past:
        first = first or as_pair(batch, step)
        compared = seen[step] and step < (len(batches) if isinstance(batches, Sized) else done)
        if compared and seen[step] != digest_of(batch):
            raise OtherBatch(step)
    if step + 1 < done:
        raise GraphrtError(
            f"The checkpoint has done {done} steps, but `batches` ended after {step + 1}. "
            "To resume, pass all the batches again, from the first."
        )
    following = list(itertools.islice(rest, 1))
    if not (done or following):
        raise GraphrtError("`batches` is empty. If it is an iterator, something may have used it up.")
    return first, (as_pair(batch, step) for step, batch in itertools.chain(following, rest))


def _varies(batches: Batches, step: int) -> bool:
    """Whether asking for the same batch again gives another."""
    if isinstance(batches, Iterator | list | tuple):
        return False
    readings = (next(iter(batches), None) if isinstance(batches, Iterable) else batches(step) for _ in range(8))
    return len(set(map(digest_of, readings))) > 1


def as_pair(batch: Any, step: int) -> Batch:
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping)):
        raise GraphrtError(
            f"The batch of step {step} is a {type(batch).__name__}, not a pair ({{input name: array}}, targets). "
            f"`batches` must be {_FORMS}."
        )
    return batch[0], batch[1]
