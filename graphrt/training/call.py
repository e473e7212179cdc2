"""`train`: the caller's loss, batches and optimiser."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from graphrt.edit.schemes import scheme_of
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.forks import claim_jax
from graphrt.formats.reading import PathLike, as_path
from graphrt.model import Model
from graphrt.runtime.compiled.trace import semantics
from graphrt.training.batches import (
    Batch,
    Batches,
    OtherBatch,
    as_pair,
    continued,
    digest_of,
    held_apart,
    narrowed_tree,
)
from graphrt.training.history import Figures
from graphrt.training.loop import Epochs, Loop, Saving, Trained, matches_paths
from graphrt.training.losses import examples_in, figures_of, weighted_means
from graphrt.training.origin import another_run, follows
from graphrt.training.state import Snapshot
from graphrt.training.tuning import Choice, Tuning


def train(
    model: Model,
    loss: Callable[..., Any],
    batches: Batches,
    optimizer: Any,
    *,
    steps: int | None = None,
    fetch: Sequence[str] | None = None,
    freeze: str | Iterable[str] = (),
    extra: Mapping[str, Any] | None = None,
    recompute: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_every: int = 100,
    seed: int = 0,
    progress: bool = True,
    train_only: str | Iterable[str] = (),
    lora: int | None = None,
    training_mode: bool = False,
    validation: Iterable[Batch] | float | None = None,
    epoch_steps: int | None = None,
    monitor: str = "loss",
    patience: int | None = None,
    callback: Callable[[Figures], Any] | None = None,
    better: str | None = None,
) -> Trained:
    """Train a copy of the model's weights with an optax optimiser, on the model's device. The model is not changed.

    A batch is a pair (inputs, targets). `batches` is a collection of them, repeated until `steps`; an iterator; or a
    function from the step to one. `loss(outputs, targets)` gets the outputs, or the values named in `fetch`, and
    returns a float, or a float and a dict of metrics. If it has arguments named `extra`, `params` or `key`, it gets the
    extra parameters, the trained ones, or a fresh random key.

    `freeze` and `train_only` hold patterns of parameter names or layer paths, with * for any text. With `lora`, only
    changes of that rank to the matrices are trained. Batch norm and dropout are in inference mode, unless
    `training_mode`. `recompute` trades time for memory.

    An epoch is `epoch_steps` steps: by default a pass over a collection, or else 100. After each, the `validation`
    batches (or that share of `batches`) are scored, and `callback` gets the figures; a true result stops the run. So
    do `patience` epochs without a better `monitor`. The best epoch's weights are returned. `better` is "lower" or
    "higher", and is needed unless the figure has a well-known name.

    The file `checkpoint` is written every `checkpoint_every` steps and at the end; if it exists, the run resumes.
    That of a run with another model, loss or batches is refused.
    """
    claim_jax()
    counts = {"steps": steps, "lora": lora, "epoch_steps": epoch_steps, "patience": patience}
    _check_arguments(model, loss, optimizer, counts | {"checkpoint_every": checkpoint_every or 0})
    if scheme := scheme_of(model.program):
        warnings.warn(
            f"The model is quantised ({scheme}), and weights that are stored as integers do not train. "
            "To train those, use graphrt.edit.dequantize first, and graphrt.edit.quantize afterwards.",
            stacklevel=2,
        )
    if validation is None and (patience or monitor != "loss"):
        raise GraphrtError("`patience` and `monitor` go by held-out figures, so they need `validation`.")
    if not (callback is None or callable(callback)):
        raise GraphrtError(f"`callback` must be a function of an epoch's figures, but is {callback!r}.")
    path = None if checkpoint is None else as_path(checkpoint)
    batches, held_out = held_apart(batches, validation, spread := follows(path, "spread"))
    saving = Saving(path, checkpoint_every, _facts(batches, held_out), {"spread": spread}) if path else None
    choice = Choice(freeze, train_only, lora, training_mode, by_path=matches_paths(path))
    tuning = Tuning(model, fetch, choice, {} if extra is None else extra, seed)
    count = len(batches) if isinstance(batches, Sized) else 0
    if isinstance(batches, list | tuple) and 0 < count < (steps or 0):
        fed = {name for index, batch in enumerate(batches) for name in as_pair(batch, index)[0]}
        if fed == batches[0][0].keys():
            tuning.split_front(batches[0][0])

    validate = None if held_out is None else _validator(tuning, loss, held_out)
    epochs = Epochs(epoch_steps or count or 100, validate, monitor, patience, callback, better)
    loop = Loop(tuning, optimizer, epochs, saving, seed)
    first, remaining = _batches_for(loop, batches, steps)
    trained = loop.run(loss, remaining, steps or count or None, recompute, progress, first)
    if steps is not None and len(trained.losses) < steps and not loop.stopped:
        warnings.warn(f"The batches ran out after {len(trained.losses)} of {steps} steps.", stacklevel=2)
    return trained


def _facts(batches: Batches, held_out: Iterable[Batch] | None) -> dict[str, Any]:
    """Held-out batches that differ between two readings have no digest."""
    facts: dict[str, Any] = {"batches": len(batches)} if isinstance(batches, Sized) else {}
    if held_out is not None:
        one, other = ([digest_of(batch) for batch in held_out] for _ in range(2))
        facts |= {"held-out batches": digest_of(np.array(sorted(one), np.uint64))} if one == other else {}
    return facts


def _batches_for(loop: Loop, batches: Batches, steps: int | None) -> tuple[Batch | None, Iterator[Batch]]:
    """What `Loop.run` takes as `first` and `batches`."""
    seen, tuning = loop.history.batches, loop.tuning
    try:
        first, remaining = continued(batches, seen, steps)
    except OtherBatch as other:
        assert loop.saving
        raise another_run(loop.saving.path, f"other batches (that of step {other.args[0]} differs)") from None
    if seen and first is None:
        loop.changed = "batches that came in another order, or differ from one reading to the next"

    def recorded(batch: Batch) -> Batch:
        seen.append(digest_of(batch) if loop.saving else 0)
        return _fed(tuning, batch[0]), batch[1]

    return first and (_fed(tuning, first[0]), first[1]), map(recorded, remaining)


def _fed(tuning: Tuning, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A front's features are kept under their inputs' digest, since the caller may reorder or change the batches."""
    return tuning.front.features(inputs, digest_of(inputs)) if tuning.front else inputs


def _validator(tuning: Tuning, loss: Callable[..., Any], batches: Iterable[Batch]) -> Callable[[Snapshot], Figures]:
    """The model runs as for inference, so only the loss is compiled."""

    @jax.jit
    def measure(outputs: Any, targets: Any, weights: Any) -> Any:
        with semantics(tuning.model._options.precision):
            return figures_of(loss, outputs, targets, weights, tuning.extra, jax.random.key(0))

    def validate(trained: Snapshot) -> Figures:
        model, scored = tuning.model_with(trained), []
        weights = jax.device_put({name: trained[name] for name in tuning.weights})
        for index, batch in enumerate(batches):
            inputs, targets = as_pair(batch, index)
            outputs = model.run(_fed(tuning, inputs), seed=0)
            scored.append((measure(outputs, narrowed_tree("A target", targets), weights), examples_in(inputs)))
        if not scored:
            raise GraphrtError("`validation` is empty.")
        return weighted_means(scored)

    return validate


def _check_arguments(model: Any, loss: Any, optimizer: Any, counts: Mapping[str, Any]) -> None:
    require("optax", extra="train")
    if not isinstance(model, Model):
        raise GraphrtError(f"`model` must be a Model, such as graphrt.load(path), but is a {type(model).__name__}.")
    if not callable(loss):
        raise GraphrtError(f"`loss` must be a function of (outputs, targets), but is a {type(loss).__name__}.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise GraphrtError(f"`optimizer` must be an optax optimiser, such as optax.adam(1e-4), but is {optimizer!r}.")
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int | np.integer) or count < 1):
            raise GraphrtError(f"`{name}` must be a positive integer, but is {count!r}.")
