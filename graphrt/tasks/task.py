"""What a task is. Each is one module with a `TASK`, and one line in `table.py`.

`finetune`, `predict`, `evaluate` and quantising call the same functions of it, so they cannot disagree. A task's module
must import without JAX: only `job` may need that.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphrt.model import Model
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source

Predictor: TypeAlias = Any
"""That of prediction.py, which looks tasks up and so cannot be imported here."""

Arrays: TypeAlias = dict[str, Any]
Result: TypeAlias = dict[str, Any]
Figures: TypeAlias = dict[str, float]
MOST_MISTAKES = 10


def stacked(rows: list[Arrays]) -> Arrays:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def rows_of(outputs: Arrays, count: int) -> list[Arrays]:
    return [{name: value[row] for name, value in outputs.items()} for row in range(count)]


class Pipeline(NamedTuple):
    """From an item to its result. A row is a model's inputs or outputs for one example, without the batch's axis.

    `prepare` runs ahead, on other threads. It gives the item's rows (several, for the windows of a long one) and
    whatever `finish` must know of it. Rows of equal shapes are run together. `finish` gets the outputs for those rows.
    """

    prepare: Callable[[Any], tuple[list[Arrays], Any]]
    finish: Callable[[list[Arrays], Any], Result]
    fetch: Sequence[str] | None = None
    stack: Callable[[list[Arrays]], Arrays] = stacked
    separate: Callable[[Arrays, int], list[Arrays]] = rows_of  # Takes the outputs of a batch of so many rows apart.
    batch_size: int = 8
    items_at_once: int = 8  # How many items are searched for rows of equal shapes.


class Mistake(NamedTuple):
    badness: float
    where: str
    expected: str
    found: str


@dataclass(frozen=True)
class Report:
    """How a model does on some examples."""

    figures: Figures
    figure: str  # The one of them that says how good the model is.
    classes: Mapping[str, Figures] = field(default_factory=dict)  # The figures of each class.
    mistakes: Sequence[Mistake] = ()  # The worst first.
    confusion: tuple[Sequence[str], np.ndarray] | None = None  # Names, and counts with a row for each true class.
    better: str = "higher"  # Or "lower": the way in which `figure` improves.

    def is_worse_than(self, other: "Report") -> bool:
        mine, theirs = self.figures[self.figure], other.figures[self.figure]
        slack = 1e-5 * abs(theirs)  # Rounding.
        return not (mine >= theirs - slack if self.better == "higher" else mine <= theirs + slack)


@dataclass(frozen=True)
class Job:
    """What to train. `trained` is `model` as the loss needs it, such as with a free batch, with the same parameters."""

    model: Model  # As it will be written, but for the weights and the recipe.
    recipe: Recipe
    trained: Model
    fetch: Sequence[str]  # The outputs or inner values of `trained` that the loss gets.
    loss: Callable[..., Any]  # As for `graphrt.train`.
    batches: Dataset
    description: str
    head: tuple[str, ...] = ()  # The parameters of a head that is new in whole or in part. They learn faster.
    fresh: bool = False  # Whether the head knows nothing yet, so that the source has no figure to be measured against.
    frozen: tuple[str, ...] = ()  # Parameters that never train.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Fields of `Schedule`, and `batch_size`.
    # An epoch is scored by the task's `report`, unless there are these two. `figures` gives the loss first, from
    # (`trained` or what follows its front, `held_out`, the batch size, that front). So the front runs only once.
    held_out: Dataset | None = None
    figures: Callable[[Model, Dataset, int, Any], Figures] | None = None
    scores_factors: bool = False  # Whether `report` can take LoRA's factors unmerged, which spares a copy of the model.
    solvable: bool = False  # Whether the loss is convex in its one value, so that a linear head can be solved for.
    scales: Mapping[str, Any] = field(default_factory=dict)  # The units of parameters whose size is far from 1.


@dataclass(frozen=True)
class Task:
    keys: tuple[str, ...]  # Of a result.
    options: tuple[str, ...]  # Those of `Options` that mean something to it, beside `EVERY_TASKS`.
    # Whether this is the task for that data; or, without data, for a model whose recipe names none.
    recognises: Callable[[Source, Path | None, Options], bool]
    # All that it takes to run the model as it is, or an error that asks for the missing flags.
    recipe: Callable[[Source, Options], Recipe]
    read: Callable[[Source, Path, Options], Iterable[Example]]
    job: Callable[[Source, Examples, Examples, Options], Job]  # For examples to train on, and held-out ones.
    pipeline: Callable[[Model, Recipe, Options], Pipeline]
    report: Callable[[Predictor, Examples], Report]
    stratum: Callable[[Any], Hashable] | None = None  # Of a truth. Each stratum gives the same share to be held out.
    # For a task that drives the model itself. It stands in for the pipeline, which still gives calibration batches.
    predict: Callable[[Predictor, Iterable[Any]], Iterator[Result]] | None = None
    items: Callable[[Path], Iterator[Any]] | None = None  # Those in JSON Lines, if they are more than texts.
    draw: Callable[[Any, Result, Recipe], Any] | None = None  # A Pillow picture with a result on it.
    expected: Callable[[Any, Recipe], Result] = lambda truth, _: truth  # A truth as a result, to be drawn.
    name: str = ""  # The table fills it in.
