"""Examples as arrays: cut into batches, which are read ahead of the step."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program
from graphrt.tasks.ahead import ahead
from graphrt.training.spool import Spool

if TYPE_CHECKING:
    from graphrt.training.front import Front

Batch: TypeAlias = tuple[dict[str, Any], Any]
Read: TypeAlias = Callable[[np.ndarray, np.random.Generator | None], Batch]
"""The model's inputs and the targets for some rows. With a generator, both may be varied at random."""
_Request: TypeAlias = tuple[np.ndarray, Hashable, np.random.Generator | None]  # Rows, and the front's key for them.


@dataclass(frozen=True, eq=False)
class Dataset:
    read: Read  # It runs on other threads.
    count: int  # Of rows. An example may give several.
    lengths: np.ndarray | None = None  # What each text is padded to. Those of one length go into a batch together.
    augmented: bool = False  # Whether `read` has a use for its generator.
    _targets: Spool = field(default_factory=Spool)  # Of the batches whose features a front keeps.
    _kept: dict[Hashable, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.count

    def sample(self, size: int) -> dict[str, Any]:
        """The inputs of some batch."""
        return self.read(np.arange(size) % len(self), None)[0]

    def batches_per_epoch(self, size: int) -> int:
        return -(-len(self) // size)

    def shuffled(self, size: int, seed: int, steps: Iterable[int], front: "Front | None" = None) -> Iterator[Batch]:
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

    def in_order(self, size: int, front: "Front | None" = None) -> Iterator[tuple[Batch, int]]:
        """Full batches, each with the number of its rows that do not merely fill it up."""
        batches = self._grouped(np.arange(len(self)), size)
        requests = ((rows, ("in order", index), None) for index, rows in enumerate(batches))
        for index, batch in enumerate(self._batches(requests, front)):
            yield batch, min(size, len(self) - index * size)

    def _grouped(self, rows: np.ndarray, size: int) -> np.ndarray:
        """A row for each batch. The last is filled up from the first, so that no other shape is compiled."""
        if self.lengths is not None:
            rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        return rows.take(np.arange(self.batches_per_epoch(size) * size), mode="wrap").reshape(-1, size)

    def _batches(self, requests: Iterable[_Request], front: "Front | None") -> Iterator[Batch]:
        def read(request: _Request) -> tuple[Batch, Hashable]:
            rows, key, rng = request
            return ({}, self._targets[self._kept[key]]) if front and key in self._kept else self.read(rows, rng), key

        for (inputs, targets), key in ahead(read, requests):
            features = front.features(inputs, key) if front else inputs
            if front and front.has(key) and key not in self._kept:
                self._kept[key] = self._targets.append(targets)
            yield features, targets


def fixed_batch(program: Program) -> int | None:
    """The batch size that a model was exported with, if it takes no other."""
    firsts = (type_.shape[0] for _, type_ in program.inputs if type_.shape)
    return next((size for size in firsts if isinstance(size, int)), None)


def batch_size_for(program: Program, asked: int | None, otherwise: int, rows: int) -> int:
    if (fixed := fixed_batch(program)) and asked not in (None, fixed):
        raise GraphrtError(
            f"The model was exported for batches of {fixed}, so the batch size must be that, not {asked}."
        )
    return fixed or min(asked or otherwise, rows)
