"""Raw data for an edit that measures what it does: as batches of a model's inputs, and as a score for any model."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks.data import pictures
from graphrt.tasks.data.decoding import is_picture
from graphrt.tasks.data.tables import lines_of
from graphrt.tasks.examples import Example, Examples, gathered
from graphrt.tasks.options import data_path, options_from
from graphrt.tasks.outputs import takes_pictures
from graphrt.tasks.prediction import Predictor
from graphrt.tasks.recipe import with_recipe
from graphrt.tasks.source import open_source
from graphrt.tasks.task import Arrays, Report


@dataclass(frozen=True, eq=False)
class Samples:
    predictor: Predictor
    examples: Examples
    labelled: bool  # Without labels there is nothing to `score`.

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def figure(self) -> str:
        return self._own.figure

    @property
    def better(self) -> str:
        """The way in which the figure improves: "higher" or "lower"."""
        return self._own.better

    @property
    def metadata(self) -> dict[str, str]:
        """The model's, with the recipe that these samples go by."""
        return with_recipe(self.predictor.model.metadata, self.predictor.recipe)

    def batches(self, most: int | None = None) -> Iterator[Arrays]:
        """The inputs for all the examples, or for `most` of them at random."""
        chosen = self.examples.only(np.random.default_rng(self.predictor.options.seed).permutation(len(self))[:most])
        return self.predictor.batches(example.item for example in chosen)

    def score(self, model: Model) -> float:
        """The task's figure for a model with the same inputs and outputs."""
        report = self._own if model is self.predictor.model else self.report(model)
        return report.figures[report.figure]

    def split(self, share: float) -> tuple["Samples", "Samples"]:
        """Two parts, of which the second has about this share. Copies stay on one side."""
        first, second = self.examples.split(share, self.predictor.options.seed)
        return replace(self, examples=first), replace(self, examples=second)

    @functools.cached_property
    def _own(self) -> Report:
        return self.report(self.predictor.model)

    def report(self, model: Model) -> Report:
        if not self.labelled:
            raise GraphrtError("The data has no labels, so there is no figure to measure.")
        return self.predictor.task.report(replace(self.predictor, model=model), self.examples)


def samples_for(model: Any, data: Any, **given: Any) -> Samples:
    """`data` is as for `evaluate`; or without labels: a folder of pictures, or a .txt with a text on each line."""
    (options, loading), path = options_from(given), data_path(data)
    source = open_source(model, loading)
    if (bare := _without_labels(path, takes_pictures(source.model))) is not None:
        return Samples(Predictor.of(source, None, options), gathered(bare, path), labelled=False)
    predictor = Predictor.of(source, path, options)
    return Samples(predictor, gathered(predictor.task.read(source, path, options), path), labelled=True)


def _without_labels(path: Path, pictures_wanted: bool) -> Iterator[Example] | None:
    if pictures_wanted and path.is_dir() and not any(entry.is_dir() for entry in path.iterdir()):
        files = filter(is_picture, pictures.files_under(path))
        return pictures.checked_pictures(Example(file, None, file) for file in files)
    if not pictures_wanted and path.suffix.lower() == ".txt":
        lines = enumerate(map(str.strip, lines_of(path)), 1)
        return (Example(line, None, f"{path}, line {number}") for number, line in lines if line)
    return None
