"""The job for a `Fit`: the model gets the ending that is trained, and a regression's head gets its targets' scale."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.tasks import heads
from graphrt.tasks.data.preprocessing import Preprocessing, of_one_size
from graphrt.tasks.dataset import Dataset, batch_size_for
from graphrt.tasks.examples import Examples
from graphrt.tasks.fits import Fit, giving_logits
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import Feeder, Probe, ending, feeder_for, holds_probabilities, is_vector, sample_size
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job

_USUAL_SIZE = 5  # Targets within this factor of 1 need no scaling.
_ROWS_TO_MEASURE = 256


def pooling_for(feeder: Feeder, options: Options) -> heads.Pooling:
    if isinstance(feeder, Preprocessing):
        return heads.Pooling(options.pooling or "mean", channels_last=feeder.layout == "nhwc")
    return heads.Pooling(feeder.text.pooling, feeder.mask)


def headed_for(source: Source, seen: Probe, keep: list[int | None], options: Options) -> heads.Headed:
    """The source with a score for each of `keep`, which names the old class that each starts from."""
    if seen.scores:
        headed = heads.resized(source.model, seen.output, seen.sample[0].size, keep)
    else:
        pooling = pooling_for(feeder_for(source.model, seen.recipe), options)
        headed = heads.with_head(source.model, seen.output, seen.sample, len(keep), pooling)
    if headed.remark:
        options.report(headed.remark)
    return headed


def datasets(
    model: Model, recipe: Recipe, sides: tuple[Examples, Examples], targets: list[np.ndarray], options: Options
) -> list[Dataset]:
    """Those to train on and to hold out, of pictures or texts with one row of `targets` each."""
    feeder = feeder_for(model, replace(recipe, picture=recipe.picture and of_one_size(recipe.picture)))
    return [feeder.dataset(side, rows.__getitem__, options) for side, rows in zip(sides, targets, strict=True)]


def outputs_on(model: Model, output: str, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The outputs and the targets of the first rows, each as [rows, numbers]."""
    size = batch_size_for(model.program, None, 16, len(data))
    batches = data.shuffled(size, 0, range(min(-(-_ROWS_TO_MEASURE // size), data.batches_per_epoch(size))))
    pairs = [(model.run(inputs, [output])[output], targets) for inputs, targets in batches]
    outputs, targets = (np.concatenate(part).astype(np.float64) for part in zip(*pairs, strict=True))
    return outputs.reshape(len(outputs), -1), targets.reshape(len(targets), -1)


def fitted_job(
    headed: heads.Headed,
    recipe: Recipe,
    fit: Fit,
    data: list[Dataset],
    targets: np.ndarray,
    free: bool = True,
    scaled: bool = True,
) -> Job:
    """`targets` are all of those to train on. `free` lets a fixed batch be freed, and `scaled` a head be scaled."""
    model, output, scales = headed.model, headed.output, dict[str, Any]()
    sample = model.run(data[0].sample(sample_size(model)), [output])[output]
    if fit.kind != "regression":
        model, fit = _with_trained_ending(model, sample, fit)
        recipe = replace(recipe, settings={**recipe.settings, "probabilities": fit.squashed})
    elif scaled and is_vector(sample) and not holds_probabilities(model.program, output, sample):
        model, fit, scales = _scaled(headed, sample, fit, data[0], targets)
    trained = heads.with_free_batch(model) if free else model
    if fit.kind != "regression" and (logits := giving_logits(trained, output)) is not trained:
        trained, fit = logits, replace(fit, squashed=False)
    return Job(
        model,
        replace(recipe, output=output),
        trained,
        [output],
        fit.loss,
        data[0],
        fit.description,
        head=headed.weights,
        fresh=headed.fresh,
        held_out=data[1],
        figures=fit.figures,
        solvable=is_vector(sample) and not fit.squashed,
        scales=scales,
    )


def _with_trained_ending(model: Model, sample: np.ndarray, fit: Fit) -> tuple[Model, Fit]:
    """Classes that exclude each other train through a softmax, and others through a sigmoid. The file must agree."""
    wanted = "softmax" if fit.kind in ("classes", "probabilities") else "sigmoid"
    last = getattr(ending(model.program, fit.output), "kind", "")
    if last in ("softmax", "log_softmax", "sigmoid", "log_sigmoid"):
        is_right = last in (wanted, "log_softmax") and last.endswith(wanted)
        model = model if is_right else heads.with_ending(model, fit.output, wanted, fit.axis % sample.ndim)
        return model, replace(fit, squashed=not (is_right and last == "log_softmax"))
    squashed = holds_probabilities(model.program, fit.output, sample)
    if squashed and fit.kind == "labels" and sample[0].size > 1 and np.allclose(sample[0].sum(), 1, atol=1e-3):
        raise GraphrtError(f"The classes of {fit.output!r} exclude each other. Name its logits with --fetch.")
    return model, replace(fit, squashed=squashed)


def _scaled(
    headed: heads.Headed, sample: np.ndarray, fit: Fit, data: Dataset, targets: np.ndarray
) -> tuple[Model, Fit, dict[str, Any]]:
    """The head starts near the targets' mean. Its errors and its steps are measured in their deviation."""
    table = targets.reshape(len(targets), -1).astype(np.float64)
    columns = np.ma.array(table, mask=table == fit.ignored)
    mean, deviation = columns.mean(0).filled(0), columns.std(0).filled(1)
    deviation = np.where(deviation > 0, deviation, 1)
    if max(np.abs(mean).max(), deviation.max(), 1 / deviation.min()) <= _USUAL_SIZE:
        return headed.model, fit, {}
    found, wanted = outputs_on(headed.model, headed.output, data)
    wanted = np.where(wanted == fit.ignored, mean, wanted)
    centred = found - found.mean(0)
    factor = deviation if headed.fresh else (centred * wanted).sum(0) / np.maximum((centred**2).sum(0), 1e-30)
    is_near = ((found - wanted) ** 2).mean(0) <= deviation**2  # Such a head knows the scale already.
    factor, shift = np.where(is_near, 1, factor), np.where(is_near, 0, mean - factor * found.mean(0))
    model, shapes = heads.rescaled(headed.model, headed.output, sample, factor, shift)
    return model, replace(fit, scale=deviation), {name: deviation.reshape(shape) for name, shape in shapes.items()}
