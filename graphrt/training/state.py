"""All that a run needs in order to go on, and its checkpoint file."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.checkpoint import read_header
from graphrt.formats.reading import PathLike
from graphrt.runtime.checkpoints import load_combine, save_combine
from graphrt.runtime.devices import Device, to_host

VERSION = "1"
OWN = "graphrt.train/"  # Starts the name of every tensor that is not a weight.
STEP, LOSSES = f"{OWN}step", f"{OWN}losses"

Snapshot = dict[str, np.ndarray]
"""A state on the host, by name, with its step and the losses so far."""


class State(NamedTuple):
    """The arrays that a step consumes and replaces."""

    weights: dict[str, Any]  # The model's trained parameters, and the extra ones.
    optimizer: Any
    key: Any  # The data of a random key.


class Origin(NamedTuple):
    """What a run starts from. Its checkpoint holds only the trained weights, so it is of no use with another model."""

    params: str  # The `digest` of the model's parameters that the run reads, before the first step.
    extra: list[str]  # The names of the weights that are not the model's.


def initial(weights: Mapping[str, Any], optimizer: Any, key: np.ndarray, device: Device) -> State:
    """A state in buffers of its own, which may be donated."""

    def build(weights: dict[str, Any], key: Any) -> State:
        return _copied(State(weights, optimizer.init(weights), key))

    return jax.jit(build, out_shardings=device.sharding)(*device.place((dict(weights), key)))


def snapshot(state: State, losses: list[float]) -> Snapshot:
    # On a CPU the host array is a view, which the next step would overwrite.
    tensors = {name: to_host(leaf).copy() for name, leaf in _named(state).items()}
    return tensors | {STEP: np.array(len(losses), np.int64), LOSSES: np.array(losses, np.float64)}


def save(tensors: Snapshot, path: PathLike, origin: Origin, device: Device) -> None:
    with jax.enable_x64(True):
        step = device.place(tensors[STEP])  # One array that spans the processes makes them commit the file together.
    metadata = {"training_version": VERSION, "initial_params": origin.params, "extra_params": "\0".join(origin.extra)}
    save_combine(tensors | {STEP: step}, path, metadata=metadata)


def model_weights(path: PathLike) -> dict[str, Any]:
    """The tensors of a checkpoint. Of one that `train` wrote, only those that belong to the model."""
    header = read_header(path)
    extra = header.metadata.get("extra_params", "").split("\0")
    names = [name for name in header.tensors if not name.startswith(OWN) and name not in extra]
    return load_combine(path, names, mmap=True)


def restore(like: State, path: PathLike, origin: Origin, device: Device) -> tuple[State, list[float]]:
    """The state in the checkpoint at `path`, and its losses. It must have the names, shapes and dtypes of `like`."""
    header, expected = read_header(path), _named(like)
    version = header.metadata.get("training_version")
    if version != VERSION:
        found = "was not written by `train`" if version is None else f"has version {version}; this graphrt reads 1"
        raise GraphrtError(f"Cannot resume from {path}: it {found}. It is left as it is. Choose another path.")
    saved = {name: _type(entry) for name, entry in header.tensors.items() if name not in (STEP, LOSSES)}
    difference = _difference(saved, {name: _type(leaf) for name, leaf in expected.items()})
    if difference or header.metadata.get("initial_params") != origin.params:
        raise GraphrtError(
            f"{path} belongs to another run: {difference or 'the parameters that it began with had other values'}. "
            "Resume with the same model, `fetch`, `freeze`, `extra` and kind of optimiser, or choose another path."
        )
    tensors = load_combine(path, [*expected, LOSSES])
    key_kinds = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in jax.tree.leaves(like)]

    def build(arrays: list[Any]) -> State:
        pairs = zip(arrays, key_kinds, strict=True)
        leaves = [jax.random.wrap_key_data(array, impl=kind) if kind else array for array, kind in pairs]
        return _copied(jax.tree.unflatten(jax.tree.structure(like), leaves))

    state = jax.jit(build, out_shardings=device.sharding)(device.place([tensors[name] for name in expected]))
    return state, tensors[LOSSES].tolist()


def digest(tensors: Mapping[str, Any]) -> str:
    hasher = xxhash.xxh3_64()
    for name in sorted(tensors):
        hasher.update(os.fsencode(name))
        hasher.update(np.ascontiguousarray(to_host(tensors[name])).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def require_same_everywhere(state: State, losses: list[float], origin: Origin, device: Device) -> None:
    """XLA takes the copies of a state on a mesh to be equal. If processes start apart, they would stay apart."""
    if device.sharding.is_fully_addressable:
        return
    from jax.experimental.multihost_utils import process_allgather

    mine = np.frombuffer(bytes.fromhex(origin.params + digest(snapshot(state, losses))), np.uint8)
    if (process_allgather(mine) != mine).any():
        raise GraphrtError(
            f"The processes start from different states; process {jax.process_index()} is at step {len(losses)}. "
            "Give all of them the same model, `extra` and `seed`, and a checkpoint path that all of them can read."
        )


def _named(state: State) -> dict[str, Any]:
    """The arrays in the order of the state's leaves. Weights keep their names."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        place = jax.tree_util.keystr(path, simple=True, separator="/")
        name = place.removeprefix("weights/") if place.startswith("weights/") else OWN + place
        named[name] = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return named


def _copied(state: State) -> State:
    """Without weak types, too: they do not survive a file, and a resumed run must compute in the same types."""
    return jax.tree.map(lambda leaf: jnp.copy(leaf) if _is_key(leaf) else jnp.array(leaf, jnp.result_type(leaf)), state)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _type(tensor: Any) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _difference(saved: dict[str, str], expected: dict[str, str]) -> str | None:
    for name in expected | saved:
        if saved.get(name) != expected.get(name):
            return f"{name!r} is {saved.get(name, 'absent')} there, and {expected.get(name, 'absent')} here"
    return None
