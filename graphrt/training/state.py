"""All that a run needs in order to go on, and its checkpoint file."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.formats.checkpoint import read_header
from graphrt.formats.reading import PathLike, damaged
from graphrt.runtime.checkpoints import load_combine, save_combine
from graphrt.runtime.devices import Device, to_host
from graphrt.training import lora
from graphrt.training.history import History

VERSION = "1"
OWN = "graphrt.train/"  # Starts the name of every tensor that is not a weight.
STEP, LOSSES, HISTORY = f"{OWN}step", f"{OWN}losses", f"{OWN}history"
BEST = f"{OWN}best/"  # Starts the name of each weight as it was in the best epoch.

Snapshot = dict[str, np.ndarray]
"""A state on the host, by name, with its step and its history."""


class State(NamedTuple):
    """The arrays that a step consumes and replaces."""

    weights: dict[str, Any]  # The model's trained parameters, and the extra ones.
    optimizer: Any
    key: Any  # The data of a random key.
    statistics: dict[str, Any]  # The running means and variances that training mode updates.


class Origin(NamedTuple):
    """What a run starts from. Its checkpoint holds only the trained weights, so it is of no use with another model."""

    params: str  # The `digest` of the model's parameters that the run reads, before the first step.
    extra: list[str]  # The names of the weights that are not the model's.
    notes: Mapping[str, Any]  # What else must stay the same over a resume. Whoever writes a note checks it.


def initial(
    weights: Mapping[str, Any], statistics: Mapping[str, Any], optimizer: Any, key: np.ndarray, device: Device
) -> State:
    """A state in buffers of its own, which may be donated."""

    def build(weights: dict[str, Any], key: Any, statistics: dict[str, Any]) -> State:
        return _copied(State(weights, optimizer.init(weights), key, statistics))

    return jax.jit(build, out_shardings=device.sharding)(*device.place((dict(weights), key, dict(statistics))))


def host_weights(state: State) -> Snapshot:
    return {name: to_host(array).copy() for name, array in (state.weights | state.statistics).items()}


def snapshot(state: State, history: History) -> Snapshot:
    # On a CPU the host array is a view, which the next step would overwrite.
    tensors = {name: to_host(leaf).copy() for name, leaf in _named(state).items()}
    tensors |= {BEST + name: array for name, array in history.best.items()}
    tensors[HISTORY] = np.frombuffer(json.dumps([history.epochs, history.best_step]).encode(), np.uint8)
    return tensors | {STEP: np.array(history.steps, np.int64), LOSSES: np.array(history.losses, np.float64)}


def save(tensors: Snapshot, path: PathLike, origin: Origin, device: Device) -> None:
    with jax.enable_x64(True):
        step = device.place(tensors[STEP])  # One array that spans the processes makes them commit the file together.
    metadata = {"training_version": VERSION, "initial_params": origin.params, "extra_params": "\0".join(origin.extra)}
    save_combine(tensors | {STEP: step}, path, metadata=metadata | {"notes": json.dumps(origin.notes)})


def notes_in(path: PathLike) -> dict[str, Any]:
    try:
        return dict(json.loads(read_header(path).metadata.get("notes", "{}")))
    except (ValueError, TypeError) as error:
        raise damaged(path, f"its notes are not a JSON object ({error})") from error


def losses_in(path: PathLike) -> list[float]:
    """One for each step that the checkpoint has done."""
    _require_version(path)
    return load_combine(path, [LOSSES])[LOSSES].tolist()


def extra_in(path: PathLike) -> list[str]:
    """The names of a checkpoint's weights that are not the model's."""
    return list(filter(None, read_header(path).metadata.get("extra_params", "").split("\0")))


def model_weights(path: PathLike, source: Callable[[], Mapping[str, Any]] = dict) -> dict[str, Any]:
    """The tensors of a checkpoint. Of one that `train` wrote, only the model's, from the best epoch if there is one.

    `source` gives the weights that the run began with, which LoRA's factors are merged into.
    """
    saved, extra = read_header(path).tensors, extra_in(path)
    names = {name: name for name in saved if not name.startswith(OWN) and name not in extra}
    names |= {name: BEST + name for name in names if BEST + name in saved}
    tensors = load_combine(path, list(names.values()), mmap=True)
    weights = {name: tensors[stored] for name, stored in names.items()}
    return lora.merged(weights, source()) if lora.adapted_in(weights) else weights


def restore(like: State, history: History, path: PathLike, origin: Origin, device: Device) -> State:
    """The state in the checkpoint at `path`, with the names, shapes and dtypes of `like`. It fills in `history`."""
    _require_version(path)
    header, expected = read_header(path), _named(like)
    records = [name for name in header.tensors if name in (STEP, LOSSES, HISTORY) or name.startswith(BEST)]
    saved = {name: _type(entry) for name, entry in header.tensors.items() if name not in records}
    difference = _difference(saved, {name: _type(leaf) for name, leaf in expected.items()})
    if difference or header.metadata.get("initial_params") != origin.params:
        raise GraphrtError(
            f"{path} belongs to another run: {difference or 'the parameters that it began with had other values'}. "
            "Resume with the same model, output, trained weights and kind of optimiser, or choose another path."
        )
    tensors = load_combine(path, [*expected, *records])
    history.losses = tensors[LOSSES].tolist()
    history.best = {name.removeprefix(BEST): tensors[name] for name in records if name.startswith(BEST)}
    if HISTORY in tensors:
        history.epochs, history.best_step = json.loads(tensors[HISTORY].tobytes())
    key_kinds = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in jax.tree.leaves(like)]

    def build(arrays: list[Any]) -> State:
        pairs = zip(arrays, key_kinds, strict=True)
        leaves = [jax.random.wrap_key_data(array, impl=kind) if kind else array for array, kind in pairs]
        return _copied(jax.tree.unflatten(jax.tree.structure(like), leaves))

    return jax.jit(build, out_shardings=device.sharding)(device.place([tensors[name] for name in expected]))


def digest(tensors: Mapping[str, Any]) -> str:
    hasher = xxhash.xxh3_64()
    for name in sorted(tensors):
        hasher.update(os.fsencode(name))
        hasher.update(np.ascontiguousarray(to_host(tensors[name])).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def require_same_everywhere(state: State, history: History, origin: Origin, device: Device) -> None:
    """XLA takes the copies of a state on a mesh to be equal. If processes start apart, they would stay apart."""
    if device.sharding.is_fully_addressable:
        return
    from jax.experimental.multihost_utils import process_allgather

    mine = np.frombuffer(bytes.fromhex(origin.params + digest(snapshot(state, history))), np.uint8)
    if (process_allgather(mine) != mine).any():
        raise GraphrtError(
            f"The processes start from different states; process {jax.process_index()} is at step {history.steps}. "
            "Give all of them the same model, `extra` and `seed`, and a checkpoint path that all of them can read."
        )


def _require_version(path: PathLike) -> None:
    version = read_header(path).metadata.get("training_version")
    if version != VERSION:
        found = "was not written by training" if version is None else f"has version {version}; this graphrt reads 1"
        raise GraphrtError(f"Cannot resume from {path}: it {found}. It is left as it is. Choose another path.")


def _named(state: State) -> dict[str, Any]:
    """The arrays in the order of the state's leaves. Weights and statistics keep their names."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        place = jax.tree_util.keystr(path, simple=True, separator="/")
        part, _, name = place.partition("/")
        name = name if part in ("weights", "statistics") else OWN + place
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
