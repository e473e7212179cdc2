"""Finding entities in texts, by a tag for each word. A word's tag is that of its first token."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks import labelled
from graphrt.tasks.data.tables import objects_in
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import TEXT_OPTIONS, Options
from graphrt.tasks.outputs import holds_probabilities, items_at_once, prepared, softmax, takes_pictures
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.tagging import reading
from graphrt.tasks.tagging.tags import OUTSIDE, Entity, entities_in, has_prefix, parts_of
from graphrt.tasks.tagging.windows import Split, Splitter, token_output
from graphrt.tasks.task import Arrays, Job, Pipeline, Report, Result, Task

if TYPE_CHECKING:
    from graphrt.tasks.prediction import Predictor


def recognises(source: Source, data: Path | None, _: Options) -> bool:
    if takes_pictures(source.model):
        return False
    classes = source.recipe.classes
    return reading.has_entities(data) if data else OUTSIDE in classes and any(map(has_prefix, classes))


def recipe(source: Source, options: Options) -> Recipe:
    found = prepared(source, options)
    output, sample = token_output(source.model, found, options.fetch or found.output)
    if len(found.classes) != sample.shape[2]:
        raise GraphrtError(
            f"{output!r} has {sample.shape[2]:,} numbers for a token, but the model names {len(found.classes):,} "
            "tags. Put its config.json beside it, or give it a head with `graphrt finetune`."
        )
    settings = {"probabilities": holds_probabilities(source.model.program, output, sample)}
    return replace(found, output=output, settings=settings)


def read(source: Source, path: Path, options: Options) -> Iterator[Example]:
    return reading.read_examples(path, source.recipe.classes, options)


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    from graphrt.tasks.tagging.training import job

    return job(source, training, held_out, options)


def pipeline(model: Model, recipe: Recipe, _: Options) -> Pipeline:
    assert recipe.text and recipe.output
    splitter, output, squashed = Splitter(model, recipe.text), recipe.output, labelled.gives_probabilities(recipe)

    def prepare(item: Any) -> tuple[list[Arrays], tuple[Split, list[slice]]]:
        split = splitter.split(item)
        rows = [splitter.encoder.row(*window.tokens) for window in split.windows]
        return [row for row, _ in rows], (split, [place for _, place in rows])

    def finish(rows: list[Arrays], context: tuple[Split, list[slice]]) -> Result:
        split, places = context
        scores = np.zeros((len(split.words), len(recipe.classes)))
        for row, place, window in zip(rows, places, split.windows, strict=True):
            scores[window.words[window.decides]] = row[output][place][window.places[window.decides]]
        if np.isnan(scores).any():
            raise GraphrtError(f"The model gives NaN as {output!r}.")
        return {"entities": list(_entities(split, scores if squashed else softmax(scores), recipe.classes))}

    return Pipeline(prepare, finish, [output], **items_at_once(splitter.encoder))  # type: ignore[arg-type]


def report(predictor: "Predictor", examples: Examples) -> Report:
    """An entity is found only if its start, its end and its label are all right."""
    known = sorted({parts_of(tag)[1] for tag in predictor.recipe.classes} - {OUTSIDE})
    places = {entity.label: example.where for example in examples for entity in example.truth}
    numbers, worst = labelled.numbers_by_name(places, known), labelled.Worst()
    for label in places.keys() - numbers.keys():
        raise GraphrtError(f"{places[label]} has the label {label!r}, but the model finds {labelled.shown(known)}.")
    rights, founds, trues = Counter[str](), Counter[str](), Counter[str]()
    for example, result in predictor.on(examples):
        true = {entity._replace(label=known[numbers[entity.label]]) for entity in example.truth}
        found = {Entity(item["start"], item["end"], item["label"]) for item in result["entities"]}
        for counts, entities in ((rights, true & found), (founds, found), (trues, true)):
            counts.update(entity.label for entity in entities)
        if true != found:
            text = example.item if isinstance(example.item, str) else " ".join(example.item)
            worst.add(
                len(true ^ found), example._replace(item=text), *map(_shown, [text] * 2, (true - found, found - true))
            )
    total = labelled.class_figures(rights.total(), founds.total(), trues.total())
    classes = {name: labelled.class_figures(rights[name], founds[name], trues[name]) for name in sorted(trues | founds)}
    return Report({name: total[name] for name in ("f1", "precision", "recall")}, "f1", classes, worst.listed())


def items(path: Path) -> Iterator[Any]:
    for where, item in objects_in(path):
        if (found := item["text"] if isinstance(item.get("text"), str) else reading.words_in(item, where)) is None:
            raise GraphrtError(f'{where} needs "text" or "tokens". Name another key with --text-column.')
        yield found


def _entities(split: Split, chances: np.ndarray, tags: tuple[str, ...]) -> Iterator[Result]:
    for first, last, label in entities_in([tags[number] for number in chances.argmax(1)]):
        start, end = int(split.words[first, 0]), int(split.words[last - 1, 1])
        score = float(chances[first:last].max(1).mean())
        yield {"label": label, "score": score, "start": start, "end": end, "text": split.text[start:end]}


def _shown(text: str, entities: set[Entity]) -> str:
    return ", ".join(f"{label} {text[start:end]!r:.40}" for start, end, label in sorted(entities)[:3]) or "nothing"


TASK = Task(
    keys=("entities",),
    options=(*TEXT_OPTIONS, "target"),
    recognises=recognises,
    recipe=recipe,
    read=read,
    job=job,
    pipeline=pipeline,
    report=report,
    items=items,
)
