"""Reading a line of text from its picture, trained with connectionist temporal classification."""

import functools
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.inference import infer_types
from graphrt.model import Model
from graphrt.tasks import labelled
from graphrt.tasks.data import dictionary, pictures
from graphrt.tasks.data.columns import labelled_pictures
from graphrt.tasks.data.dictionary import BLANK
from graphrt.tasks.data.preprocessing import line_for, of_one_size, preprocessing_for
from graphrt.tasks.data.tables import read_tabbed, read_table
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import PICTURE_OPTIONS, Options
from graphrt.tasks.outputs import chosen_output, head_behind, holds_probabilities, sample_size, softmax, takes_pictures
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


def recognises(source: Source, data: Path | None, options: Options) -> bool:
    """A recogniser has characters, or gives probabilities for each of a row of columns."""
    if not takes_pictures(source.model) or (data and data.is_dir()):
        return False
    if options.dictionary or options.old_dictionary or source.recipe.characters:
        return True
    output = source.model.program.outputs[0]
    if len(output.type.shape or "NTC") != 3 or not (head := head_behind(source.model, output.name)):
        return False
    return head.gives_probabilities and len(infer_types(source.model.program)[output.value].shape or ()) == 3


def recipe(source: Source, options: Options) -> Recipe:
    found, sample = _probed(source, options, training=False)
    entries = dictionary.read_dictionary(options.dictionary) if options.dictionary else list(found.characters)
    _require_fit(entries, sample.shape[2], options.dictionary, "--dictionary")
    return replace(found, characters=tuple(entries))


def read(_: Source, path: Path, options: Options) -> Iterator[Example]:
    if path.is_dir():
        raise GraphrtError(f"{path} is a folder. Give a file whose lines hold a picture's path, a tab and its text.")
    find = functools.partial(labelled_pictures, path=options.path_column, label=options.target, lines=True)
    is_table = path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
    rows = read_table(path, find)[1] if is_table else read_tabbed(path)
    return pictures.checked_pictures(pictures.listed_in(rows, path))


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks import heads
    from graphrt.tasks.fits import giving_logits

    found, sample = _probed(source, options, training=True)
    assert found.picture and (output := found.output)
    entries, keep = _characters(found, options, sample.shape[2])
    how, data = preprocessing_for(source.model.program.inputs, of_one_size(found.picture)), []
    for examples in (training, held_out):
        texts = dictionary.Transcripts(["", *entries, " "][: len(keep)], sample.shape[1])
        for example in examples:
            texts.add(example.truth, example.where)
        data.append(how.dataset(examples, texts.padded().__getitem__, options))
    headed = heads.resized(source.model, output, sample.shape[2], keep)
    if headed.remark:
        options.report(headed.remark)
    free = heads.with_free_batch(headed.model)
    if (trained := giving_logits(free, output)) is free and found.settings["probabilities"]:
        raise GraphrtError(f"{output!r} holds probabilities, but not from a softmax op. Name the logits with --fetch.")
    return Job(
        headed.model,
        replace(found, characters=tuple(entries), classes=()),
        trained,
        [output],
        lambda outputs, targets: _loss(outputs[output], targets),
        data[0],
        f"Text recognition (CTC) on {output!r}",
        head=headed.weights,
        held_out=data[1],
        figures=functools.partial(_figures, output),
    )


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    assert recipe.picture
    classes, squashed = ["", *recipe.characters, " "], labelled.gives_probabilities(recipe)

    def finish(rows: list[dict[str, Any]], _: Any) -> Result:
        scores = rows[0][recipe.output or ""]
        best = scores.argmax(1)
        read = np.flatnonzero((best != BLANK) & (np.diff(best, prepend=BLANK) != 0))
        chances = scores[read].astype(np.float64)
        score = (chances if squashed else softmax(chances)).max(1).mean() if len(read) else 0
        return {"text": dictionary.reordered("".join(classes[n] for n in best[read])), "score": float(score)}

    how = preprocessing_for(model.program.inputs, recipe.picture)
    return Pipeline(how.prepare, finish, [recipe.output or ""])


def report(predictor: "Predictor", examples: Examples) -> Report:
    worst, right, edits, length = labelled.Worst(), 0, 0, 0
    for example, result in predictor.on(examples):
        truth = dictionary.reordered(dictionary.reordered(example.truth))  # Two texts may have one picture.
        wanted, found = (unicodedata.normalize("NFC", text) for text in (truth, result["text"]))
        distance = _edit_distance(wanted, found) if wanted != found else 0
        right, edits, length = right + (not distance), edits + distance, length + len(wanted)
        if distance:
            worst.add(distance / len(wanted), example, example.truth, result["text"])
    figures = {"character_error_rate": edits / length, "line_accuracy": right / len(examples)}
    return Report(figures, "line_accuracy", mistakes=worst.listed())


def _probed(source: Source, options: Options, training: bool) -> tuple[Recipe, np.ndarray]:
    model, picture = source.model, line_for(source, options, training=training)
    inputs = preprocessing_for(model.program.inputs, picture).blank(size := sample_size(model))
    output, sample = chosen_output(model, inputs, options.fetch or source.recipe.output)
    if sample.ndim != 3 or len(sample) != size:
        raise GraphrtError(
            f"For {size} pictures {output!r} has shape {list(sample.shape)}, but a recogniser gives "
            "[pictures, columns, classes]. Choose such a value with --fetch."
        )
    settings = {"probabilities": holds_probabilities(model.program, output, sample)}
    return replace(source.recipe, picture=picture, text=None, output=output, settings=settings), sample


def _require_fit(entries: list[str], count: int, file: Path | None, flag: str) -> None:
    if not entries:
        raise GraphrtError("The model's files do not say which characters it reads. Give them with --dictionary.")
    if not dictionary.classes_of(entries, count):
        raise GraphrtError(
            f"The model has {count:,} classes, but {file or 'its own dictionary'} has {len(entries):,} lines, which "
            f"with the blank and the space make {len(entries) + 2:,}. Give the one that it was trained with as {flag}."
        )


def _characters(recipe: Recipe, options: Options, count: int) -> tuple[list[str], list[int | None]]:
    """The dictionary of the result, and for each of its classes the one that it starts from."""
    known = dictionary.read_dictionary(options.old_dictionary) if options.old_dictionary else list(recipe.characters)
    if known or not options.dictionary:
        _require_fit(known, count, options.old_dictionary, "--old-dictionary")
    entries = dictionary.read_dictionary(options.dictionary) if options.dictionary else known
    if entries == known or (not known and len(entries) + 2 == count):
        return entries, list(range(count))
    if not known:
        options.report(
            "The model's files do not list its characters, so these start fresh. --old-dictionary keeps them."
        )
    old = dictionary.classes_of(known, count) if known else None
    return entries, dictionary.kept_classes(["", *entries, " "], old, count)


def _edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for count, character in enumerate(first, 1):
        above, row = row, [count]
        for place, other in enumerate(second):
            row.append(min(above[place] + (character != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def _loss(logits: Any, targets: Any) -> tuple[Any, dict[str, Any]]:
    loss, right = _measure(logits, targets).mean(1)
    return loss, {"line accuracy": right}


def _figures(output: str, model: Model, data: Dataset, batch_size: int, front: Any) -> dict[str, float]:
    import jax

    totals, measure = np.zeros(2), jax.jit(_measure)
    for (inputs, targets), count in data.in_order(batch_size, front):
        totals += np.asarray(measure(model.run(inputs, [output], seed=0)[output], targets))[:, :count].sum(1)
    return dict(zip(("loss", "line accuracy"), (totals / len(data)).tolist(), strict=True))


def _measure(logits: Any, targets: Any) -> Any:
    """Each line's loss, and whether its best classes spell its text."""
    import jax.numpy as jnp

    logits, targets = logits.astype(jnp.promote_types(logits.dtype, "float32")), targets.astype("int32")
    padding = jnp.zeros(logits.shape[:2], logits.dtype), (targets == BLANK).astype(logits.dtype)
    losses = require("optax", extra="train").ctc_loss(logits, padding[0], targets, padding[1], blank_id=BLANK)
    best = logits.argmax(-1)
    read = (best != BLANK) & (best != jnp.pad(best, ((0, 0), (1, 0)))[:, :-1])
    wanted = jnp.take_along_axis(targets, jnp.clip(read.cumsum(1) - 1, 0, targets.shape[1] - 1), 1)
    right = (read.sum(1) == (targets != BLANK).sum(1)) & (~read | (best == wanted)).all(1)
    return jnp.stack([losses.astype(logits.dtype), right.astype(logits.dtype)])


TASK = Task(
    keys=("text", "score"),
    options=(*PICTURE_OPTIONS, "target", "dictionary", "old_dictionary"),
    recognises=recognises,
    recipe=recipe,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    draw=labelled.captioned,
    expected=lambda truth, _: {"text": truth},
)
