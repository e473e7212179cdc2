"""A vector for each item. Training brings the two texts of a pair together, and keeps other pairs' texts apart."""

import functools
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks import labelled
from graphrt.tasks.data.columns import text_pairs
from graphrt.tasks.data.tables import Row, read_table
from graphrt.tasks.data.texts import Encoder
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.examples import Example, Examples, text_key
from graphrt.tasks.fits import log_softmax
from graphrt.tasks.options import PICTURE_OPTIONS, TEXT_OPTIONS, Options
from graphrt.tasks.outputs import feeder_for, head_behind, is_vector, items_at_once, prepared, probe, takes_pictures
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor

SCALE = 20.0  # Of the cosines, before the softmax.
POOL = 1024  # The most held-out pairs that compete with each other.


def recognises(source: Source, data: Path | None, options: Options) -> bool:
    if data is not None:
        with suppress(GraphrtError):
            is_own = source.recipe.task in ("embeddings", None) and not (options.target or options.text_column)
            return is_own and len(_rows(source, data, options, by_name=True)[0]) == 2
        return False
    seen = probe(source, options)
    if is_vector(seen.sample):
        return not seen.scores
    are_states = re.search("hidden|feature|embed|token", seen.output.lower()) or not takes_pictures(source.model)
    return bool(are_states) and "logit" not in seen.output.lower() and not head_behind(source.model, seen.output)


def recipe(source: Source, options: Options) -> Recipe:
    if source.recipe.task == "embeddings" and source.recipe.output and not options.fetch:
        return prepared(source, options)
    return probe(source, options).recipe


def read(source: Source, path: Path, options: Options) -> Iterator[Example]:
    names, rows = _rows(source, path, options, by_name=False)
    options.report(f"Reading the columns {', '.join(map(repr, names))} of {path}.")
    return (Example(tuple(cells), None, where, text_key(sorted(cells))) for where, cells in rows)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks import fitting, heads

    if options.batch_size == 1:
        raise GraphrtError("Contrastive training compares the pairs of a batch, so a batch needs two or more.")
    if len(held_out) < 2:
        raise GraphrtError("One held-out pair has no rival to be told from. Raise --validation, or give more pairs.")
    seen = probe(source, options, training=True)
    encoder = feeder_for(source.model, seen.recipe)
    assert isinstance(encoder, Encoder)
    data = [encoder.dataset(side, _numbers(side).__getitem__, options, apart=True) for side in (training, held_out)]
    pooling = fitting.pooling_for(encoder, options)
    trained, output = heads.with_pooling(heads.with_free_batch(source.model), seen.output, seen.sample, pooling)
    return Job(
        source.model,
        replace(seen.recipe, settings={}),
        trained,
        [output],
        lambda outputs, targets: _loss(outputs[output], targets),
        data[0],
        f"Contrastive learning on {output!r}",
        held_out=data[1],
        figures=functools.partial(_figures, output),
    )


def pipeline(model: Model, recipe: Recipe, options: Options) -> Pipeline:
    feeder, text = feeder_for(model, recipe), recipe.text
    kind = text.pooling if text else options.pooling or "mean"

    def finish(rows: list[dict[str, Any]], place: Any) -> Result:
        states = rows[0][recipe.output or ""].astype(np.float32)
        if is_vector(states[None]) and not (text and states.ndim == 2):
            return {"embedding": states.reshape(-1).tolist()}
        if states.ndim > 2:  # A map of features.
            states = states if getattr(feeder, "layout", None) == "nhwc" else np.moveaxis(states, 0, -1)
        states = states[place] if text else states.reshape(-1, states.shape[-1])
        vector = {"cls": states[0], "last": states[-1]}[kind] if kind in ("cls", "last") else getattr(states, kind)(0)
        return {"embedding": (_unit(np, vector) if text and text.unit_length else vector).tolist()}

    return Pipeline(feeder.prepare, finish, [recipe.output or ""], **items_at_once(feeder))  # type: ignore[arg-type]


def report(predictor: "Predictor", examples: Examples) -> Report:
    worst, totals = labelled.Worst(), np.zeros(2)
    for places in np.array_split(np.arange(len(examples)), -(-len(examples) // POOL)):
        pool = list(pairs := examples.only(places))
        halves = (pair._replace(item=pair.item[side]) for side in (0, 1) for pair in pool)
        vectors = np.array([result["embedding"] for _, result in predictor.on(halves)]).reshape(2, len(pool), -1)
        loss, lead, rival = _measure(np, vectors, _numbers(pairs))
        totals += loss * len(pool), (lead > 0).sum()
        for place in np.flatnonzero(lead <= 0):
            first, second = pool[place].item
            worst.add(-lead[place], pool[place]._replace(item=first), second, pool[rival[place]].item[1])
    loss, recall = (totals / len(examples)).tolist()
    return Report({"loss": loss, "recall_at_1": recall}, "recall_at_1", mistakes=worst.listed())


def _rows(source: Source, path: Path, options: Options, by_name: bool) -> tuple[list[str], Iterator[Row]]:
    if takes_pictures(source.model):
        raise GraphrtError(f"--task {options.task or 'embeddings'} does not fit pictures: its data is pairs of texts.")
    if path.is_dir():
        raise GraphrtError(f"{path} is a folder, but the model takes texts. Give a CSV, TSV or JSON Lines file.")
    if len(options.text_column) == 1:
        raise GraphrtError("Give --text-column twice, for the two texts of a pair.")
    return read_table(path, functools.partial(text_pairs, texts=options.text_column, by_name=by_name))


def _numbers(pairs: Examples) -> np.ndarray:
    """A number for each text, which is the same for equal texts."""
    return np.array([[text_key(text) % 2**31 for text in pair.item] for pair in pairs], np.int32)


def _unit(xp: Any, vectors: Any) -> Any:
    return vectors / xp.sqrt((vectors * vectors).sum(-1, keepdims=True) + 1e-12)


def _measure(xp: Any, vectors: Any, texts: Any) -> tuple[Any, Any, Any]:
    """The cross-entropy of finding each text's partner, both ways. For each first text, its partner's lead over the
    best rival, and that rival. Two pairs that share a text are not rivals.
    """
    first, second = _unit(xp, vectors if vectors.dtype.itemsize >= 4 else vectors.astype("float32"))
    rivals, cosines = (texts[:, None] != texts[None]).all(-1), first @ second.T
    scores = xp.where(rivals | xp.eye(len(texts), dtype=bool), SCALE * cosines, -xp.inf)
    loss = -sum(xp.diagonal(log_softmax(xp, scores, axis)).mean() for axis in (0, 1)) / 2
    others = xp.where(rivals, cosines, -xp.inf)
    return loss, xp.diagonal(cosines) - others.max(1), others.argmax(1)


def _loss(vectors: Any, texts: Any) -> tuple[Any, dict[str, Any]]:
    import jax.numpy as jnp

    loss, lead, _ = _measure(jnp, vectors.reshape(2, len(texts), -1), texts)
    return loss, {"recall at 1": (lead > 0).mean()}


def _figures(output: str, model: Model, data: Dataset, batch_size: int, front: Any) -> dict[str, float]:
    batches, totals, count = data.in_order(batch_size, front), np.zeros(2), data.batches_per_epoch(batch_size)
    for pool in np.array_split(np.arange(count), min(-(-len(data) // POOL), count)):
        vectors, texts = [], []
        for (inputs, targets), size in itertools.islice(batches, len(pool)):
            vectors.append(model.run(inputs, [output], seed=0)[output].reshape(2, len(targets), -1)[:, :size])
            texts.append(targets[:size])
        loss, lead, _ = _measure(np, np.concatenate(vectors, 1), np.concatenate(texts))
        totals += loss * len(lead), (lead > 0).sum()
    return dict(zip(("loss", "recall at 1"), (totals / len(data)).tolist(), strict=True))


TASK = Task(
    keys=("embedding",),
    options=(*TEXT_OPTIONS, *PICTURE_OPTIONS),
    recognises=recognises,
    recipe=recipe,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
)
