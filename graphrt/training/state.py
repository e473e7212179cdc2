"""All that a run needs in order to go on, and its checkpoint file."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.formats.checkpoint import read_header
from graphrt.formats.reading import PathLike
from graphrt.ir import Program
from graphrt.runtime.checkpoints import load_combine, save_combine
from graphrt.runtime.devices import Device, to_host
from graphrt.training import lora
from graphrt.training.history import History
from graphrt.training.origin import Origin, another_run, digest, extra_in, require_source

OWN = "graphrt.train/"  # Starts the name of every tensor that is not a weight.
STEP, LOSSES, HISTORY, BATCHES = f"{OWN}step", f"{OWN}losses", f"{OWN}history", f"{OWN}batches"
BEST = f"{OWN}best/"  # Starts the name of each weight as it was in the best epoch.

Snapshot = dict[str, np.ndarray]
"""A state on the host, by name, with its step and its history."""


class State(NamedTuple):
    """The arrays that a step consumes and replaces."""

    weights: dict[str, Any]  # The model's trained parameters, and the extra ones.
    optimizer: Any
    key: Any  # The data of a random key.
    statistics: dict[str, Any]  # The running means and variances that training mode updates.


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
    tensors[BATCHES] = np.array(history.batches[: history.steps], np.uint64)
    return tensors | {STEP: np.array(history.steps, np.int64), LOSSES: np.array(history.losses, np.float64)}


def save(tensors: Snapshot, path: PathLike, origin: Origin, device: Device) -> None:
    with jax.enable_x64(True):
        step = device.place(tensors[STEP])  # One array that spans the processes makes them commit the file together.
    save_combine(tensors | {STEP: step}, path, metadata=origin.metadata)


def model_weights(path: PathLike, source: Callable[[], tuple[Program, Mapping[str, Any]]]) -> dict[str, Any]:
    """The tensors of a checkpoint. Of one that `train` wrote, only the model's, from the best epoch if there is one.

    `source` gives the model that they are for, which must be the run's. LoRA's factors are merged into its weights.
    """
    header, extra = read_header(path), extra_in(path)
    names = {name: name for name in header.tensors if not name.startswith(OWN) and name not in extra}
    names |= {name: BEST + name for name in names if BEST + name in header.tensors}
    tensors = load_combine(path, list(names.values()), mmap=True)
    weights = {name: tensors[stored] for name, stored in names.items()}
    if "training_version" not in header.metadata:
        return weights
    program, params = source()
    require_source(path, program, params, lora.adapted_in(weights))
    return lora.merged(weights, params)


def read_history(history: History, path: PathLike) -> None:
    tensors = load_combine(path, list(filter(_is_record, read_header(path).tensors)))
    history.losses = tensors[LOSSES].tolist()
    history.batches = tensors[BATCHES].tolist() if BATCHES in tensors else []
    history.batches += [0] * (history.steps - len(history.batches))
    history.best = {name.removeprefix(BEST): array for name, array in tensors.items() if name.startswith(BEST)}
    if HISTORY in tensors:
        history.epochs, history.best_step = json.loads(tensors[HISTORY].tobytes())


def require_alike(like: State, path: PathLike) -> None:
    saved = {name: _type(entry) for name, entry in read_header(path).tensors.items() if not _is_record(name)}
    expected = {name: _type(leaf) for name, leaf in _named(like).items()}
    for name in expected | saved:
        if (then := saved.get(name, "absent")) != (now := expected.get(name, "absent")):
            found = f"{name!r} is {then} there, and {now} here"
            raise another_run(path, f"other trained weights or another kind of optimiser ({found})")


def restore(like: State, path: PathLike, device: Device) -> State:
    """The state in the checkpoint at `path`, which has the names, shapes and dtypes of `like`."""
    expected = list(_named(like))
    tensors = load_combine(path, expected)
    key_kinds = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in jax.tree.leaves(like)]

    def build(arrays: list[Any]) -> State:
        pairs = zip(arrays, key_kinds, strict=True)
        leaves = [jax.random.wrap_key_data(array, impl=kind) if kind else array for array, kind in pairs]
        return _copied(jax.tree.unflatten(jax.tree.structure(like), leaves))

    return jax.jit(build, out_shardings=device.sharding)(device.place([tensors[name] for name in expected]))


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


def _is_record(name: str) -> bool:
    return name in (STEP, LOSSES, HISTORY, BATCHES) or name.startswith(BEST)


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
