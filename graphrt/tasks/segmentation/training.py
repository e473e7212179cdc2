"""What `finetune` trains for a segmenter: the head, the batches, the loss and the default settings."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.edit import resize_head
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.tasks import heads
from graphrt.tasks.data.preprocessing import Placement, Preprocessing, preprocessing_for
from graphrt.tasks.dataset import Batch, Dataset
from graphrt.tasks.examples import Example, Examples
from graphrt.tasks.fits import giving_logits
from graphrt.tasks.labelled import names_of, numbers_by_name, shown
from graphrt.tasks.options import Options
from graphrt.tasks.outputs import head_behind
from graphrt.tasks.recipe import Picture
from graphrt.tasks.segmentation import legend
from graphrt.tasks.segmentation.scores import Scores, ending_unresized, scores_of, whole_picture
from graphrt.tasks.source import Source
from graphrt.tasks.task import Job

_LEAST_STEPS = 500
_LARGEST_CHOSEN = 512  # The side of the pictures, where nothing but the data tells it.


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    key = _legend(source, training, held_out, options)
    typical = np.median([example.truth.size[::-1] for example in training], 0)
    height, width = (32 * max(round(side * min(_LARGEST_CHOSEN / typical.max(), 1) / 32), 1) for side in typical)
    picture = whole_picture(source, options, training=True, usual=Picture((height, width)))
    old = scores_of(source.model, picture, options.fetch or source.recipe.output)
    model, keep = _headed(source, old, key, options)
    found = scores_of(model, picture, old.output)
    trained = heads.with_free_batch(model)
    if (logits := giving_logits(trained, found.value)) is not trained:
        trained, found = logits, found._replace(squashed=False)
    how, grid = preprocessing_for(model.program.inputs, picture), found.planes(np, found.sample).shape[1:3]
    is_resized = found.width != old.width or keep != list(range(old.classes))
    learnt = {param.name for param in prune(fetching(model.program, [found.value])).params}
    for name in (item.name for item in model.program.outputs):
        if not learnt.issuperset(param.name for param in prune(fetching(model.program, [name])).params):
            options.report(f"Only {found.output!r} learns the classes. Do not use the result's {name!r}.")

    def read(rows: np.ndarray, rng: np.random.Generator | None) -> Batch:
        pixels, targets = zip(*(_varied(training[row], how, grid, key, rng, options.flip) for row in rows), strict=True)
        return {how.name: np.stack(pixels)}, np.stack(targets)

    return Job(
        model,
        replace(source.recipe, output=found.output, classes=key.classes, picture=picture, settings=key.stored),
        trained,
        [found.value],
        lambda outputs, targets: cross_entropy_and_dice(found, outputs[found.value], targets),
        Dataset(read, len(training), augmented=True),
        f"Segmentation of {shown(key.classes)}",
        head=heads.head_weights(model, found.output) if is_resized else (),
        fresh=keep.count(None) == len(keep),
        defaults=_defaults(model, len(training), options),
    )


def cross_entropy_and_dice(found: Scores, output: Any, targets: Any) -> Any:
    """The Dice term weighs each class of the batch alike, however few its pixels are. A target of -1 is ignored."""
    import jax
    import jax.numpy as jnp

    planes = found.planes(jnp, output)
    logs = jax.nn.log_softmax(jnp.log(planes + 1e-7) if found.squashed else planes)
    truth, counted = jax.nn.one_hot(targets, found.classes, dtype=logs.dtype), (targets >= 0)[..., None]
    chances, pixels = jnp.exp(logs) * counted, (0, 1, 2)
    sizes = truth.sum(pixels)
    dice = 1 - (2 * (chances * truth).sum(pixels) + 1) / (chances.sum(pixels) + sizes + 1)
    entropy = -(truth * logs).sum() / jnp.maximum(sizes.sum(), 1)
    return entropy + (dice * (sizes > 0)).sum() / jnp.maximum((sizes > 0).sum(), 1)


def _legend(source: Source, training: Examples, held_out: Examples, options: Options) -> legend.Legend:
    """Classes that have only numbers take the model's names, if it has as many."""
    key = legend.of_masks((example.truth for example in itertools.chain(training, held_out)), options)
    if key.classes == tuple(map(str, range(len(source.recipe.classes)))):
        key = replace(key, classes=source.recipe.classes)
    used = {number for example in training for number in key.table(example.truth).values()}
    if unseen := [name for number, name in enumerate(key.classes) if number not in used]:
        options.report(f"No picture to train on shows {shown(unseen)}, so the result will not find that.")
    return key


def _headed(source: Source, old: Scores, key: legend.Legend, options: Options) -> tuple[Model, list[int | None]]:
    """The model with a score for each class, and the old class that each starts from. A single score stays one."""
    model, count, known = source.model, len(key.classes), names_of(source.recipe, old.classes)
    numbers = numbers_by_name(key.classes, known) if known == source.recipe.classes and old.width > 1 else {}
    is_same = count == old.classes and not numbers
    keep = [number if is_same else numbers.get(name) for number, name in enumerate(key.classes)]
    if keep != list(range(old.classes)):
        is_output = old.output in (item.name for item in model.program.outputs)
        headed = resize_head(model, count, keep, output=old.output) if is_output else None
        model = headed or heads.resized(model, old.output, old.width, keep).model
        kept = count - keep.count(None)
        options.report(
            f"The head had {old.width:,} scores and now has {count:,}, of which {kept:,} keep their weights."
        )
    if (old.width > 1 or count > 2) and (last := ending_unresized(model, old.value)) and last.kind == "sigmoid":
        head, value = head_behind(model, old.output), last.outputs[0]
        value, axis = (value, head.values[value]) if head and head.values.get(value) else (old.value, old.axis)
        model = heads.with_ending(model, value, "softmax", axis or 1)
    return model, keep


def _varied(
    example: Example,
    how: Preprocessing,
    grid: tuple[int, ...],
    key: legend.Legend,
    rng: np.random.Generator | None,
    flip: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The model's input, and the classes on the `grid` of its scores. Half of the pictures are cropped a little."""
    picture, box = how.opened(example.item), None
    if rng and rng.random() < 0.5:
        sides = np.array(picture.size) * rng.uniform(0.7, 1)
        corner = rng.random(2) * (picture.size - sides)
        box = (*corner, *np.minimum(corner + sides, picture.size))
    pixels, placement = how.placed(picture, box)
    targets = _sampled(key.numbered(example.truth), placement, box or (0, 0, *picture.size), how.size, grid)
    step = -1 if rng and flip and rng.random() < 0.5 else 1
    return how.normalised(pixels[:, ::step]), targets[:, ::step]


def _sampled(mask: np.ndarray, placement: Placement, box: Any, size: tuple[int, int], grid: Any) -> np.ndarray:
    """The class at the centre of each cell, or -1 where the input shows none of the picture."""
    across, down = (
        ((np.arange(cells) + 0.5) * side / cells - offset) / scale
        for cells, side, offset, scale in zip(grid[::-1], size[::-1], placement.offset, placement.scale, strict=True)
    )
    inside = ((down >= box[1]) & (down < box[3]))[:, None] & (across >= box[0]) & (across < box[2])
    return np.where(inside, mask.take(down.astype(int), 0, mode="clip").take(across.astype(int), 1, mode="clip"), -1)


def _defaults(model: Model, pictures: int, options: Options) -> dict[str, Any]:
    """Attention, which shows in softmaxes before the last, takes a lower rate than convolutions."""
    epochs = max(10, math.ceil(_LEAST_STEPS / math.ceil(pictures / (options.batch_size or 8))))
    attends = sum(op.kind in ("softmax", "attention") for op in model.program.walk()) > 1
    return {"batch_size": 8, "epochs": epochs, "patience": epochs // 2, "learning_rate": 1e-4 if attends else 1e-3}
