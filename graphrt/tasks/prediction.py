"""`predict`: a stream of raw items through a model, in batches, with the preparing done ahead."""

import functools
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.ahead import ahead
from graphrt.tasks.dataset import fixed_batch
from graphrt.tasks.examples import Example
from graphrt.tasks.options import Options, options_from
from graphrt.tasks.progress import counting
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source, open_source
from graphrt.tasks.table import task_for
from graphrt.tasks.task import Arrays, Pipeline, Result, Task

Finish = Callable[[list[Arrays], Any], Any]


def predict(model: Any, items: Iterable[Any], **options: Any) -> Iterator[Result]:
    """A dict for each of `items`, in their order. Each is a path, a Pillow picture, a text or a pair of texts.

    `model` is a path or a Model. Its recipe, or the files beside it, say what its task is and how items are prepared;
    `options` are the flags of `graphrt predict`, as keywords. An item that cannot be read gets a dict with the one key
    "error". Items are taken as they are needed, so there may be any number of them.
    """
    if isinstance(items, str | os.PathLike) or not isinstance(items, Iterable):
        items = [items]
    return predictor_for(model, **options).results(items)


def predictor_for(model: Any, **given: Any) -> "Predictor":
    options, loading = options_from(given)
    return Predictor.of(open_source(model, loading), None, options)


@dataclass(frozen=True, eq=False)
class Predictor:
    model: Model
    task: Task
    recipe: Recipe
    options: Options

    @staticmethod
    def of(source: Source, data: Path | None, options: Options) -> "Predictor":
        task = task_for(source, data, options)
        return Predictor(source.model, task, replace(task.recipe(source, options), task=task.name), options)

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        return self.task.pipeline(self.model, self.recipe, self.options)

    def results(self, items: Iterable[Any]) -> Iterator[Result]:
        found = self.task.predict(self, items) if self.task.predict else self._finished(items, self.pipeline.finish)
        found = ({"error": str(result)} if isinstance(result, GraphrtError) else result for result in found)
        return counting(found, len(items) if isinstance(items, Sized) else None, self.options.progress)

    def on(self, examples: Iterable[Example], finish: Finish | None = None) -> Iterator[tuple[Example, Any]]:
        """Each example with its result, or with what `finish` makes of its outputs. None may fail."""
        waiting = deque[Example]()
        items = (waiting.append(example) or example.item for example in examples)  # type: ignore[func-returns-value]
        total = len(examples) if isinstance(examples, Sized) else None
        for result in counting(self._finished(items, finish or self.pipeline.finish), total, self.options.progress):
            example = waiting.popleft()
            if isinstance(result, GraphrtError):
                raise GraphrtError(f"{example.where}: {result}") from result
            yield example, result

    def batches(self, items: Iterable[Any]) -> Iterator[Arrays]:
        """The model's inputs for these items."""
        for chunk in self._prepared(items):
            for error in (each for each in chunk if isinstance(each, GraphrtError)):
                raise error
            yield from (inputs for inputs, _ in self._stacked([row for rows, _ in chunk for row in rows]))

    def _finished(self, items: Iterable[Any], finish: Finish) -> Iterator[Any]:
        for chunk in self._prepared(items):
            rows = [row for each in chunk if not isinstance(each, GraphrtError) for row in each[0]]
            outputs: dict[int, Arrays] = {}
            for inputs, places in self._stacked(rows):
                results = self.model.run(inputs, self.pipeline.fetch, seed=0)
                outputs.update(zip(places, self.pipeline.separate(results, len(places)), strict=False))
            in_order = map(outputs.pop, range(len(rows)))
            for each in chunk:
                failed = isinstance(each, GraphrtError)
                yield each if failed else _attempt(finish, list(itertools.islice(in_order, len(each[0]))), each[1])

    def _prepared(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        count = max(self.pipeline.items_at_once, self._batch_size)
        prepared = ahead(functools.partial(_attempt, self.pipeline.prepare), items, per_thread=self._batch_size)
        while chunk := list(itertools.islice(prepared, count)):
            yield chunk

    def _stacked(self, rows: list[Arrays]) -> Iterator[tuple[Arrays, list[int]]]:
        """Batches of rows of equal shapes, each with the places of its rows. Copies fill up one that must be full."""
        alike, size = defaultdict(list), self._batch_size
        for place, row in enumerate(rows):
            alike[tuple(value.shape for value in row.values())].append(place)
        is_full = fixed_batch(self.model.program) or self.model.executor == "compiled"
        for group in alike.values():
            for start in range(0, len(group), size):
                places = group[start : start + size]
                filled = places + places[:1] * (size - len(places) if is_full else 0)
                yield self.pipeline.stack([rows[place] for place in filled]), places

    @functools.cached_property
    def _batch_size(self) -> int:
        return fixed_batch(self.model.program) or self.options.batch_size or self.pipeline.batch_size


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except GraphrtError as error:
        return error
