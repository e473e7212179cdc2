"""Taking up a checkpoint of 0.1.0. Its weights suit only the split, head and preprocessing that it began with."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from graphrt.formats.reading import reading
from graphrt.tasks import arrays
from graphrt.tasks.data.dictionary import Transcripts, reordered
from graphrt.tasks.data.preprocessing import Preprocessing
from graphrt.tasks.ecosystems import hugging_face, paddle, recipe_around
from graphrt.tasks.examples import Examples
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import feeder_for, head_behind
from graphrt.tasks.recipe import PILLOW_FILTERS, Text
from graphrt.tasks.source import Source
from graphrt.tasks.table import task_named
from graphrt.tasks.task import Job, Task
from graphrt.training.history import HELD_OUT, Figures, History
from graphrt.training.origin import another_run, digest, notes_in, origin_in


def is_early(checkpoint: Path | None) -> bool:
    return bool(checkpoint and os.path.lexists(checkpoint) and not origin_in(checkpoint).notes.get("recipe"))


def with_its_task(source: Source, path: Path, options: Options) -> Options:
    """Labels were classes, unless a flag said otherwise."""
    if options.task or any(task_named(name).recognises(source, path, options) for name in ("arrays", "recognition")):
        return options
    return replace(options, task="classification")


def with_its_recipe(source: Source, task: Task, training: Examples) -> Source:
    """Fewer files were read, and a class kept its weights only under its exact name."""
    if task.name == "arrays":
        return source
    metadata = {key: value for key, value in source.model.metadata.items() if key in ("labels", "character")}
    found = recipe_around(source.path, metadata, [hugging_face, paddle])
    recipe, labels = found.recipe, {example.truth for example in training}
    classes = tuple(name if name in labels else f"\0{number}" for number, name in enumerate(recipe.classes))
    recipe = replace(
        recipe,
        classes=classes if task.name == "classification" else recipe.classes,
        text=recipe.text and Text(recipe.text.tokenizer, pad_id=recipe.text.pad_id),
    )
    return replace(source, found=replace(found, recipe=recipe), probes={})


def unseen(held_out: Examples, training: Examples, options: Options) -> Examples:
    """The run has learnt from its copies of held-out examples already, so it is the held-out ones that must go."""
    copies = held_out.copies_in(training)
    if copies.any() and len(held_out) - copies.sum() < 2:
        options.report("The held-out examples are training ones too, so the figures say nothing about new examples.")
    elif copies.any():
        options.report(f"{copies.sum():,} of the held-out examples had copies in training, and will not count.")
        return held_out.only(~copies)
    return held_out


def require_its_data(
    checkpoint: Path, task: Task, job: Job, training: Examples, held_out: Examples, options: Options
) -> None:
    """Until it is saved again, the checkpoint knows its data only by digests of that time."""
    recorded = notes_in(checkpoint).get("finetune", {})
    for key, what, examples in (("data", "data to train on", training), ("held out", "data to hold out", held_out)):
        if recorded.get(key) and recorded[key] not in _digests(task, job, examples.whole(), options):
            raise another_run(checkpoint, f"other {what}, or other preprocessing")


def can_replay(checkpoint: Path, task: Task) -> bool:
    """Whether the first loss would be the same again. Pictures were resized, and texts grouped, a little otherwise."""
    notes = notes_in(checkpoint)
    return task.name == "arrays" or bool(notes.get("recipe")) or "edited" not in notes


def score_again(checkpoint: Path, history: History, validate: Callable[[Any], Figures]) -> None:
    """Copies may have raised the recorded figures, so that no later epoch could beat them. The best gets true ones."""
    if "facts" in notes_in(checkpoint):
        return
    for figures in history.epochs:
        for name in [name for name in figures if name.startswith(HELD_OUT)]:
            del figures[name]
    if best := history.best_epoch:
        best |= {HELD_OUT + name: value for name, value in validate(history.best).items()}


def _digests(task: Task, job: Job, examples: Examples, options: Options) -> Iterator[str]:
    """One of these was recorded for such data: a digest of the inputs, taken together with the targets."""
    if task.name == "arrays":
        table = arrays.table_at(job.model, job.recipe, examples[0].item[0])
        yield digest({digest(table.inputs): table.targets})
        return
    feeder, are_pairs = feeder_for(job.model, job.recipe), task.name == "embeddings"
    if isinstance(feeder, Preprocessing):
        files, targets = b"".join(_file_digest(example.item) for example in examples), _targets(task, job, examples)
        for described in _descriptions(feeder, options):
            yield digest({xxhash.xxh3_64_hexdigest(described.encode() + files): targets})
        return
    encodings = (each for example in examples for each in feeder.encoded(example.item if are_pairs else [example.item]))
    tokens = (np.array([each.ids, each.type_ids], np.int32).tobytes() for each in encodings)
    numbers = np.fromiter((xxhash.xxh3_64_intdigest(each) % 2**31 for each in tokens), np.int32)
    yield digest({xxhash.xxh3_64_hexdigest(numbers.tobytes()): numbers if are_pairs else _targets(task, job, examples)})


def _targets(task: Task, job: Job, examples: Examples) -> np.ndarray:
    if task.name == "recognition":
        classes = ["", *job.recipe.characters, " "]
        texts = Transcripts(
            classes[: head.classes] if (head := head_behind(job.model, job.fetch[0])) else classes, 2**31
        )
        for example in examples:
            texts.add(reordered(example.truth), example.where)  # This undoes the turn that `add` gives Arabic.
        return texts.padded()
    if task.name == "regression":
        return np.array([example.truth for example in examples], np.float32)
    numbers = {name: number for number, name in enumerate(job.recipe.classes)}
    return np.array([numbers.get(example.truth, -1) for example in examples], np.int32)


def _file_digest(path: str) -> bytes:
    with reading(path) as file:
        return xxhash.xxh3_64_digest(file.read())


def _descriptions(how: Preprocessing, options: Options) -> Iterator[str]:
    """What the files' digest began with. A recipe has a crop in whole pixels, so each share that gives it is tried."""
    picture, side = how.picture, min(how.size)
    whole = min(picture.scaled or how.size)
    shares = [side / whole, *(n / 1000 for n in range(1, 1001) if abs(side * 1000 / n - whole) < 1), 1.0]
    for share, stretch, resample in itertools.product(shares, (True, False), range(len(PILLOW_FILTERS))):
        yield (
            f"Preprocessing(name={how.name!r}, dtype={how.dtype!r}, layout={how.layout!r}, channels={how.channels}, "
            f"size={how.size}, mean={picture.mean}, std={picture.std}, bgr={picture.bgr}, stretch={stretch}, "
            f"centre={share}, resample={resample}, line={picture.fit == 'line'}, flip={options.flip}, "
            f"crop={options.crop})"
        )
