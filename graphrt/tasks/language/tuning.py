"""Fine-tuning a decoder: its batches, and a loss that takes the logits a few tokens at a time."""

import array
import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.data.texts import bucketed
from graphrt.tasks.dataset import Dataset, fixed_batch
from graphrt.tasks.examples import Examples
from graphrt.tasks.language.examples import windows_of
from graphrt.tasks.language.layout import Layout, layout_of
from graphrt.tasks.language.settings import recipe_of
from graphrt.tasks.language.tokens import Language
from graphrt.tasks.options import Options
from graphrt.tasks.source import Source, variant
from graphrt.tasks.task import Job
from graphrt.training.spool import Spool

RANK, RATE, BATCH_SIZE = 8, 1e-3, 4
LEAST_STEPS, LEAST_EPOCHS, MOST_EPOCHS = 48, 2, 24
USUAL_LENGTH = 1024  # Tokens: of the longest example, and of a batch.
AT_ONCE = 64  # The tokens whose logits exist at a time.
_IGNORED = -1


def job_for(source: Source, training: Examples, _: Examples, options: Options) -> Job:
    """The model trains as it is, with an empty cache. The loss gets the head's input and weights, which stay."""
    model, recipe = source.model, recipe_of(source, options)
    layout = layout_of(model.program)
    data = _dataset(Language(recipe, layout), layout, training, options.max_length or USUAL_LENGTH)
    head = variant(model, layout.head_of(model.program))
    assert data.lengths is not None
    longest = int(data.lengths.max())
    size = fixed_batch(model.program) or options.batch_size or min(max(USUAL_LENGTH // longest, 1), BATCH_SIZE)
    epochs = min(max(-(-LEAST_STEPS // data.batches_per_epoch(size)), LEAST_EPOCHS), MOST_EPOCHS)
    defaults = {"lora": RANK, "learning_rate": RATE, "batch_size": size, "epochs": epochs}
    kinds = {type(example.item) for example in training}
    settings = {**recipe.settings, "completes": True} if kinds == {tuple} else dict(recipe.settings)
    if list in kinds:
        settings.pop("completes", None)
    return Job(
        model,
        replace(recipe, settings=settings),
        model,
        [layout.hidden, *head.params],
        functools.partial(_loss, head),
        data,
        "A language model",
        frozen=tuple(head.params),
        scores_factors=True,
        defaults=defaults | {"recompute": size * longest > USUAL_LENGTH or longest > USUAL_LENGTH // 2},
    )


def _dataset(language: Language, layout: Layout, examples: Examples, longest: int) -> Dataset:
    """The target at each position is the next token, or `_IGNORED`."""
    spool, lengths = Spool(), array.array("i")
    for example in examples:
        for tokens, scored in windows_of(language, example, longest, ended=True):
            end = int(np.flatnonzero(scored)[-1])
            spool.append(np.array([tokens[:end], np.where(scored, tokens, _IGNORED)[1 : end + 1]], np.int32))
            lengths.append(end)
    if not lengths:
        raise GraphrtError("No example has a token to learn: a text needs at least two.")
    padded = bucketed(np.array(lengths), max(lengths))

    def read(rows: np.ndarray, _: Any) -> tuple[dict[str, Any], np.ndarray]:
        ids = np.zeros((len(rows), padded[rows].max()), np.int64)
        targets = np.full(ids.shape, _IGNORED, np.int32)
        for at, row in enumerate(rows):
            ids[at, : lengths[row]], targets[at, : lengths[row]] = spool[row]
        return layout.whole_inputs(ids), targets

    return Dataset(read, len(lengths), padded)


def _loss(head: Model, outputs: dict[str, Any], targets: Any) -> Any:
    """The mean cross entropy of the tokens that count, which are put first."""
    labels, hidden = targets.ravel(), outputs[head.program.inputs[0].name].reshape(targets.size, -1)
    order = jnp.pad(jnp.argsort(labels == _IGNORED), (0, -len(labels) % AT_ONCE))
    labels = jnp.where(jnp.arange(len(order)) < len(labels), labels[order], _IGNORED)
    parts = hidden[order].reshape(-1, AT_ONCE, hidden.shape[1]), labels.reshape(-1, AT_ONCE)
    total = _summed(head, *parts, {name: outputs[name] for name in head.params})
    return total / (labels != _IGNORED).sum().astype(jnp.float32)


def _with_gradient(head: Model, rows: Any, labels: Any, weights: dict[str, Any]) -> tuple[Any, Any]:
    """The summed loss and its gradient by `rows`, part by part, so that no logits are kept or computed twice."""

    def logits_of(part: Any) -> Any:
        return head.apply(weights, {head.program.inputs[0].name: part[None]})["logits"][0].astype(jnp.float32)

    def add_part(index: Any, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        (logits, pull_back), wanted = jax.vjp(logits_of, rows[index]), labels[index][:, None]
        logs, counts = jax.nn.logsumexp(logits, 1, keepdims=True), wanted != _IGNORED
        losses = jnp.where(counts, logs - jnp.take_along_axis(logits, wanted, 1), 0)
        slopes = jnp.where(counts, jnp.exp(logits - logs) - (jnp.arange(logits.shape[1]) == wanted), 0)
        return sums[0] + losses.sum(), sums[1].at[index].set(*pull_back(slopes))

    return jax.lax.fori_loop(0, (labels[:, 0] != _IGNORED).sum(), add_part, (jnp.float32(0), jnp.zeros_like(rows)))


_summed = jax.custom_vjp(lambda head, rows, labels, weights: _with_gradient(head, rows, labels, weights)[0], (0,))
_summed.defvjp(_with_gradient, lambda _, gradient, scale: ((scale * gradient).astype(gradient.dtype), None, None))
