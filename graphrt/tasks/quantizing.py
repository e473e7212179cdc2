"""`quantize` on raw data: the recipe makes the samples, and the task's figure steers the search."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphrt.edit import quantizing
from graphrt.model import Model
from graphrt.tasks.samples import Samples, samples_for

_MOST_FOR_RANGES, _MOST_FOR_ERRORS, _MOST_FOR_FIGURES = 128, 48, 1000  # Examples.


def quantize(
    model: Any,
    data: Any,
    kind: str = "int8",
    *,
    max_drop: float | None = None,
    keep: str | Iterable[str] = (),
    report: Callable[[quantizing.Report], object] | None = None,
    **options: Any,
) -> Model:
    """`edit.quantize` of `model`, a path or a Model, within `max_drop` of its task's figure on a folder or a file.

    `data` and `options` are as for `evaluate`. Without labels, `data` is a folder of pictures or a .txt with a text on
    each line, and the outputs' error is bounded. The result carries its recipe.
    """
    samples = samples_for(model, data, **options)
    held_out = max(0.5 if samples.labelled else 0.25, 1 - _MOST_FOR_RANGES / len(samples))
    small = quantized(samples.predictor.model, *samples.split(held_out), kind, max_drop, keep, report)
    small.metadata = samples.metadata
    return small


def quantized(
    model: Model,
    training: Samples,
    held_out: Samples,
    kind: str,
    max_drop: float | None,
    keep: str | Iterable[str],
    report: Callable[[quantizing.Report], object] | None,
) -> Model:
    order = np.random.default_rng(held_out.predictor.options.seed).permutation(len(held_out))
    judge = Samples(held_out.predictor, held_out.examples.only(order[:_MOST_FOR_FIGURES]), held_out.labelled)

    def named(found: quantizing.Report) -> None:
        found.figure = judge.figure.replace("_", " ") if judge.labelled else found.figure
        found.examples = len(judge) if judge.labelled else None
        report and report(found)  # type: ignore[func-returns-value]

    figure: dict[str, Any] = {"score": judge.score, "better": judge.better} if judge.labelled else {}
    return quantizing.quantize(
        model,
        kind,
        training.batches(_MOST_FOR_RANGES),
        held_out=judge.batches(_MOST_FOR_ERRORS),
        max_drop=max_drop,
        keep=keep,
        report=report and named,
        **figure,
    )
