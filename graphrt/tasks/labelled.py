"""What the tasks share whose examples are pictures or texts with labels: reading them, and the model's scores."""

import functools
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.data import pictures
from graphrt.tasks.data.columns import labelled_pictures, labelled_texts
from graphrt.tasks.data.decoding import has_picture_suffix
from graphrt.tasks.data.tables import Row, read_spaced, read_table
from graphrt.tasks.examples import Example
from graphrt.tasks.fields import FLAG, checked, holding
from graphrt.tasks.options import LABEL_OPTIONS, Options
from graphrt.tasks.outputs import (
    ITEM_OPTIONS,
    Probe,
    feeder_for,
    holds_probabilities,
    items_at_once,
    prepared,
    probe,
    takes_pictures,
)
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import MOST_MISTAKES, Figures, Mistake, Pipeline, Result

OPTIONS = (*ITEM_OPTIONS, *LABEL_OPTIONS)


@dataclass(frozen=True)
class Settings:
    probabilities: bool = holding(FLAG, False)  # Or else the output holds logits.


class Worst:
    """Keeps the worst of the mistakes that it is shown."""

    def __init__(self) -> None:
        self._heap: list[Mistake] = []

    def add(self, badness: float, example: Example, expected: Any, found: Any) -> None:
        where = example.where if example.item == example.where else f"{example.where} ({example.item!r:.60})"
        push = heapq.heappush if len(self._heap) < MOST_MISTAKES else heapq.heappushpop
        push(self._heap, Mistake(float(badness), where, str(expected), str(found)))

    def listed(self) -> list[Mistake]:
        return sorted(self._heap, reverse=True)


def examples_in(source: Source, path: Path, options: Options, several: bool = False) -> Iterator[Example]:
    """The truth of each is the text of its label."""
    found = (item for item in _unchecked(source, path, options, several) if item.truth != options.ignore_label)
    return pictures.checked_pictures(found) if takes_pictures(source.model) else found


def labels_in(source: Source, path: Path, options: Options) -> Iterator[str]:
    """The cells of a table's labels, to recognise it by, as far as it can be read."""
    with suppress(GraphrtError):
        quiet = replace(options, report=lambda _: None)
        yield from () if path.is_dir() else (row.cells[-1] for row in _rows(source, path, quiet, several=True))


def recipe_for(task: str) -> Callable[[Source, Options], Recipe]:
    def recipe(source: Source, options: Options) -> Recipe:
        if source.recipe.task == task and source.recipe.output and not options.fetch:
            return prepared(source, options)
        seen = probe(source, options)
        if not seen.scores and not options.fetch:
            raise GraphrtError(
                f"{seen.output!r} has shape {list(seen.sample.shape[1:])} for an example, and comes from no head "
                f"for {task}. Give the model one with `graphrt finetune`, or name its scores with --fetch."
            )
        probabilities = holds_probabilities(source.model.program, seen.output, seen.sample)
        return replace(seen.recipe, task=task, settings={"probabilities": probabilities})

    return recipe


def pipeline_of(model: Model, recipe: Recipe, result: Callable[[np.ndarray], Result]) -> Pipeline:
    """`result` gets an item's scores."""
    feeder, output = feeder_for(model, recipe), recipe.output or ""
    return Pipeline(feeder.prepare, lambda rows, _: result(scores_in(rows, output)), [output], **items_at_once(feeder))  # type: ignore[arg-type]


def scores_in(rows: list[dict[str, Any]], output: str | None) -> np.ndarray:
    scores = rows[0][output or ""].astype(np.float64).reshape(-1)
    if np.isnan(scores).any():
        raise GraphrtError(f"The model gives NaN as {output!r}.")
    return scores


def gives_probabilities(recipe: Recipe) -> bool:
    return checked(Settings, recipe.settings, "setting of the recipe").probabilities


def names_of(recipe: Recipe, count: int) -> Sequence[str]:
    """Classes without names go by their numbers."""
    return recipe.classes if len(recipe.classes) == count else _numerals(count)


def numbers_of(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """The class of each label that has one: by its name, or else by its number."""
    are_numbers = set(_numerals(len(names))).issuperset(labels)
    return numbers_by_name(labels, names) or ({label: int(label) for label in labels} if are_numbers else {})


def known_numbers(labels: dict[str, str], names: Sequence[str]) -> dict[str, int]:
    """`labels` holds where each first stands. All must be classes of the model."""
    numbers = numbers_of(labels, names)
    for label in labels.keys() - numbers.keys():
        raise GraphrtError(f"{labels[label]} has the label {label!r}, but the model's classes are {shown(names)}.")
    return numbers


def kept_classes(found: list[str], seen: Probe) -> tuple[list[str], list[int | None]]:
    """The classes of the result, and the old one that each starts from. The model's own classes keep their order."""
    count = seen.sample[0].size if seen.scores else 0
    numbers = numbers_of(found, names_of(seen.recipe, count))
    if len(numbers) == len(found) == count:
        return sorted(found, key=numbers.__getitem__), list(range(count))
    numbers = numbers_by_name(found, seen.recipe.classes if len(seen.recipe.classes) == count else ())
    return found, [numbers.get(label) for label in found]


def shown(classes: Sequence[str]) -> str:
    return ", ".join(map(repr, classes[:12])) + ", ..." * (len(classes) > 12)


def class_figures(right: float, found: float, true: float) -> Figures:
    """From the counts of a class: rightly found, found at all, and truly there."""
    shares = {
        "precision": right / max(found, 1),
        "recall": right / max(true, 1),
        "f1": 2 * right / max(found + true, 1),
    }
    return {name: float(share) for name, share in shares.items()} | {"examples": int(true)}


def captioned(picture: Any, result: Result, _: Recipe) -> Any:
    """The picture with its result written above it."""
    from PIL import Image, ImageDraw, ImageFont

    zoom = max(256 // max(picture.size), 1)
    picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
    parts = (f"{v:.4g}" if isinstance(v, float) else v if isinstance(v, str) else "; ".join(v) for v in result.values())
    caption, font = (
        " ".join(" ".join(parts).split())[:200],
        ImageFont.load_default(size := max(picture.width // 20, 12)),
    )
    sheet = Image.new("RGB", (max(picture.width, int(font.getlength(caption)) + 4), picture.height + 2 * size), "white")
    sheet.paste(picture, (0, 2 * size))
    ImageDraw.Draw(sheet).text((2, size // 2), caption, "black", font)
    return sheet


def numbers_by_name(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """A name may be in another case, where case tells no two apart."""
    is_safe = all(len({word.casefold() for word in words}) == len(set(words)) for words in (labels, names))
    spelled = str.casefold if is_safe else str
    numbers = {spelled(name): number for number, name in enumerate(names)}
    return {label: numbers[spelled(label)] for label in labels if spelled(label) in numbers}


@functools.lru_cache(4)
def _numerals(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _unchecked(source: Source, path: Path, options: Options, several: bool) -> Iterator[Example]:
    rows = _rows(source, path, options, several)
    if not takes_pictures(source.model):
        yield from (Example(tuple(cells[:2]) if cells[2:] else cells[0], cells[-1], where) for where, cells in rows)
    elif path.is_dir():
        yield from (Example(file, label, where) for where, (file, label) in rows)
    else:
        for example in pictures.listed_in(rows, path):
            if has_picture_suffix(example.truth) or example.truth.startswith(("[{", "[[")):
                raise GraphrtError(
                    f"{example.where} has {example.truth[:60]!r} as its label, which looks like a mask or like boxes. "
                    "This model does not take such data."
                )
            yield example


def _rows(source: Source, path: Path, options: Options, several: bool) -> Iterator[Row]:
    if takes_pictures(source.model):
        if path.is_dir():
            return pictures.in_folders(path)
        find = functools.partial(labelled_pictures, path=options.path_column, label=options.target, lines=False)
        return read_spaced(path) or read_table(path, find, several)[1]
    if path.is_dir():
        raise GraphrtError(f"{path} is a folder, but the model takes texts. Give a CSV, TSV or JSON Lines file.")
    find = functools.partial(labelled_texts, texts=options.text_column, label=options.target)
    names, rows = read_table(path, find, several)
    options.report(f"Reading the columns {', '.join(map(repr, names))} of {path}.")
    return rows
