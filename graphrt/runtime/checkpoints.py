"""Checkpoints to and from devices, meshes and several processes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import jax
from graphrt.formats import checkpoint
from graphrt.runtime.devices import MAPPED, DeviceLike, put, resolve, to_host

if TYPE_CHECKING:
    from jax.sharding import Sharding


def load_combine(
    path: str | os.PathLike[str], names: Sequence[str] | None = None, device: DeviceLike = None, *, mmap: bool = False
) -> dict[str, Any]:
    """The tensors of a checkpoint, or those in `names`, verified. They are NumPy arrays unless `device` is given.

    `device` may also be a `jax.sharding.Sharding`, or a function from (name, shape) to one. Tensors are placed as they
    are read, so the host never holds the whole set. With `mmap`, the file is mapped read-only instead of copied.
    """
    if device is None:
        return checkpoint.read_checkpoint(path, names, mmap=mmap)
    as_given = isinstance(device, jax.sharding.Sharding) or (
        callable(device) and not isinstance(device, jax.sharding.Mesh)
    )
    where = device if as_given else resolve(device).sharding

    def place(name: str, array: np.ndarray) -> jax.Array:
        sharding = where(name, array.shape) if callable(where) else _where_it_fits(where, array.shape)
        try:
            placed = put(array, sharding).block_until_ready()
        except ValueError as error:
            raise GraphrtError(f"{path}: tensor {name!r} cannot be placed under {sharding}: {error}") from error
        if mmap and placed.is_fully_addressable and any(item.platform == "cpu" for item in placed.devices()):
            MAPPED[id(placed)] = placed
        return placed

    with jax.enable_x64(True):
        return checkpoint.read_checkpoint(path, names, mmap=mmap, place=place)


def _where_it_fits(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """One sharding rarely suits a whole set: a tensor whose dims it does not divide is replicated over its mesh."""
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return sharding
    try:
        sharding.check_compatible_aval(shape)
        sharding.shard_shape(shape)
    except ValueError:
        return jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
    return sharding


def save_combine(
    params: Mapping[str, Any], path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write named arrays as one checkpoint, atomically and durably.

    If an array spans several processes, all of them must call this. The first writes the file, and all return once it
    is committed.
    """
    arrays = params.values() if isinstance(params, Mapping) else ()
    if all(getattr(array, "is_fully_addressable", True) for array in arrays):
        return checkpoint.save_combine(params, path, metadata=metadata)
    from jax.experimental.multihost_utils import broadcast_one_to_all

    gathered, failure = _Gathered(params), None
    if jax.process_index() == 0:
        try:
            checkpoint.save_combine(gathered, path, metadata=metadata)
        except GraphrtError as error:
            failure = error
    gathered.finish()
    if broadcast_one_to_all(np.array(failure is not None)):
        raise failure or GraphrtError(f"Process 0 could not write {path}. Its own error has the cause.")


class _Gathered(Mapping[str, np.ndarray]):
    """Brings each array to the host when the writer asks for it. Every process must gather all, in the same order."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params, self._waiting = params, dict(params)

    def __getitem__(self, name: str) -> np.ndarray:
        return to_host(self._waiting.pop(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def finish(self) -> None:
        for name in list(self._waiting):
            self[name]
