"""What `finetune` trains for a tagger: the tags, a head on each token, and windows with a target for each word."""

import array
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks import fitting, heads
from graphrt.tasks.data.labels import Labels
from graphrt.tasks.data.texts import bucketed
from graphrt.tasks.dataset import Batch, Dataset
from graphrt.tasks.examples import Examples
from graphrt.tasks.fits import Fit
from graphrt.tasks.labelled import numbers_by_name, shown
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import head_behind, prepared
from graphrt.tasks.source import Source
from graphrt.tasks.tagging.tags import OUTSIDE, Entity
from graphrt.tasks.tagging.windows import Splitter, token_output
from graphrt.tasks.task import Job
from graphrt.training.spool import Spool

_LEAST_STEPS, _BATCH = 150, 16
_HIDDEN_INSIDE, _HIDDEN_OUTSIDE = 0.3, 0.05  # The shares of words that are hidden, in entities and elsewhere.


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    recipe, labels = prepared(source, options, training=True), Labels()
    assert recipe.text
    output, sample = token_output(source.model, recipe, options.fetch or recipe.output)
    if not any(example.truth for example in training):
        raise GraphrtError("No text to train on has an entity. Check which column has the tags; --target names it.")
    for example in itertools.chain(training, held_out):
        for entity in example.truth:
            labels.add(entity.label, example.where)
    labels.refuse_near_twins()
    tags = [OUTSIDE, *(f"{prefix}-{label}" for label in labels.classes() for prefix in "BI")]
    if head_behind(source.model, output) and "hidden" not in output.lower():
        known = numbers_by_name(tags, recipe.classes if len(recipe.classes) == sample.shape[2] else ())
        tags = sorted(tags, key=known.__getitem__) if len(known) == len(tags) == sample.shape[2] else tags
        headed = heads.resized(source.model, output, sample.shape[2], list(map(known.get, tags)))
    else:
        headed = heads.with_head(source.model, output, sample, len(tags), None)
    if headed.remark:
        options.report(headed.remark)
    data = _dataset(Splitter(headed.model, recipe.text), training, {tag: number for number, tag in enumerate(tags)})
    recipe = replace(recipe, classes=tuple(tags), characters=(), settings={})
    fit = Fit(headed.output, "classes", 2, classes=len(tags), ignored=-1)
    found = fitting.fitted_job(headed, recipe, fit, [data, data], np.zeros(0))
    epochs = max(5, math.ceil(_LEAST_STEPS / data.batches_per_epoch(options.batch_size or _BATCH)))
    return replace(
        found,
        loss=lambda outputs, targets: found.loss(outputs, targets)[0],  # The accuracy of tags would flatter.
        description=f"Tagging of {shown(labels.classes())}",
        defaults={"batch_size": _BATCH, "epochs": epochs, "patience": max(epochs // 2, 5)},
        held_out=None,
        figures=None,
        solvable=False,
    )


def _dataset(splitter: Splitter, examples: Examples, numbers: Mapping[str, int]) -> Dataset:
    """Given words are split further, as they are in a plain text, so that the result serves for both."""
    spool, lengths, encoder = Spool(), array.array("i"), splitter.encoder
    for example in examples:
        split = splitter.split(example.item if isinstance(example.item, str) else " ".join(example.item))
        tags = _tags(split.words, example.truth, numbers)
        for window in split.windows:
            spool.append((window.tokens, window.places, tags[window.words], window.owners))
            lengths.append(window.tokens.shape[1])
    padded = np.full(len(lengths), encoder.fixed) if encoder.fixed else bucketed(np.array(lengths), encoder.longest)

    def varied(row: int, rng: np.random.Generator | None) -> tuple[np.ndarray, ...]:
        """With some words hidden, the model cannot just learn the names by heart, and must read what is around them."""
        tokens, places, tags, owners = spool[row]
        if rng and splitter.hidden is not None:
            hidden = rng.random(len(tags)) < np.where(tags == numbers[OUTSIDE], _HIDDEN_OUTSIDE, _HIDDEN_INSIDE)
            tokens = np.stack([np.where(np.append(hidden, False)[owners], splitter.hidden, tokens[0]), tokens[1]])
        return tokens, places, tags

    def read(rows: np.ndarray, rng: np.random.Generator | None) -> Batch:
        windows, length = [varied(row, rng) for row in rows], padded[rows].max()
        targets = np.full((len(rows), length), -1, np.int32)
        for row, (tokens, places, tags) in zip(targets, windows, strict=True):
            row[encoder.place(tokens.shape[1], length)][places] = tags
        return encoder.padded([tokens for tokens, _, _ in windows], length), targets

    return Dataset(read, len(lengths), padded, augmented=splitter.hidden is not None)


def _tags(words: np.ndarray, entities: Sequence[Entity], numbers: Mapping[str, int]) -> np.ndarray:
    """A word that lies in an entity only in part counts as in it."""
    tags = np.full(len(words), numbers[OUTSIDE])
    for start, end, label in entities:
        inside = np.flatnonzero((words[:, 0] < end) & (words[:, 1] > start))
        tags[inside], tags[inside[:1]] = numbers[f"I-{label}"], numbers[f"B-{label}"]
    return tags
