"""What `finetune` trains for a detector: the classes, the head, the pictures, the loss and the default settings."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.edit import free_size, resize_head
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.graph import Graph
from graphrt.model import Model
from graphrt.passes.detectors import Detector, find_detector
from graphrt.passes.prune import fetching, prune
from graphrt.tasks.data.labels import Labels
from graphrt.tasks.data.preprocessing import Preprocessing, of_one_size, picture_for, preprocessing_for
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.detection import losses, measuring
from graphrt.tasks.detection.batches import BatchReader
from graphrt.tasks.detection.models import class_names, detector_of, refusing, usual_picture
from graphrt.tasks.detection.probe import Probe
from graphrt.tasks.detection.scoring import figures_behind_front, first_places
from graphrt.tasks.examples import Examples
from graphrt.tasks.heads import with_free_batch
from graphrt.tasks.labelled import known_numbers, numbers_by_name, shown
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Picture
from graphrt.tasks.source import Source, variant
from graphrt.tasks.task import Job

_LEAST_STEPS = 250
_LARGE = 640 * 640  # Pixels.
_LARGEST_CHOSEN = 640  # The side of the pictures, where nothing but the data tells it.


def job(source: Source, training: Examples, held_out: Examples, options: Options) -> Job:
    metadata, source = source.model.metadata, _at_size(source, options.size)
    model, detector = detector_of(source)
    classes, keep = _classes(training, held_out, class_names(source, detector), options)
    typical = tuple(np.median([example.truth.size for example in training], 0).astype(int).tolist())
    side = min(32 * math.ceil(max(typical) / 32), _LARGEST_CHOSEN)
    picture = picture_for(source, options, training=True, usual=replace(usual_picture(detector), size=(side, side)))
    how = _of_one_size(model, picture, typical)
    if is_resized := keep != list(range(old := detector.head.classes)):
        model, known = resize_head(model, len(keep), keep), len(keep) - keep.count(None)
        options.report(
            f"The head had {old:,} classes and now has {len(keep):,}, of which {known:,} keep their weights."
        )
        detector = find_detector(Graph(model.program))
    probe = Probe(model, detector, how)
    with refusing():
        settings = measuring.outputs_layout(layout := measuring.candidates_layout(probe), probe).settings
        layout, grid = (layout, None) if layout.queries else measuring.training_layout(layout, probe)

    def loss(outputs: dict[str, Any], targets: Any) -> Any:
        found = layout.candidates(outputs, how.size)
        return losses.dense_loss(found, grid, *targets) if grid else losses.query_loss(found, how.size, *targets)

    trained = with_free_batch(variant(model, prune(fetching(model.program, layout.fetch))))
    vary = options.crop or not layout.queries

    def batches(examples: Examples) -> Dataset:
        numbers, most = known_numbers(first_places(examples), classes), max(len(x.truth.labels) for x in examples)
        read = BatchReader(examples, how, trained.program.inputs, numbers, most, vary, options.flip)
        return Dataset(read, len(examples), augmented=vary or options.flip)

    stated = {"imgsz": str(list(how.size))} if "imgsz" in metadata else {}
    characters = classes if source.recipe.characters else ()
    return Job(
        variant(model, model.program.with_metadata(metadata | stated)),
        replace(source.recipe, classes=classes, characters=characters, picture=picture, text=None, settings=settings),
        trained,
        layout.fetch,
        loss,
        batches(training),
        f"Detection with {'queries' if layout.queries else 'a dense head'}, of {shown(classes)}",
        head=_head_weights(model, detector) if is_resized else (),
        fresh=keep.count(None) == len(keep),
        frozen=tuple(sorted(detector.constants & trained.params.keys())),
        defaults=_defaults(trained, layout.queries, len(training), how.size, options),
        held_out=batches(held_out) if layout.queries else None,
        figures=functools.partial(figures_behind_front, layout, how.size) if layout.queries else None,
    )


def _at_size(source: Source, size: tuple[int, int] | None) -> Source:
    """An export for one size can be given another."""
    if size and preprocessing_for(source.model.program.inputs, Picture(size)).size != size:
        return replace(source, model=free_size(source.model, size), probes={})
    return source


def _classes(
    training: Examples, held_out: Examples, old: Sequence[str], options: Options
) -> tuple[tuple[str, ...], list[int | None]]:
    """The classes of the result, and the old one that each starts from. Where the data lists them, its order holds."""
    if all(item.truth.ignored.all() for item in training):
        raise GraphrtError("No picture to train on has an object. Check that the labels belong to these pictures.")
    classes = tuple(
        dict.fromkeys(name for listed in dict.fromkeys(item.truth.classes for item in training) for name in listed)
    )
    if not classes:
        labels = Labels()
        for label, where in (first_places(held_out) | first_places(training)).items():
            labels.add(label, where)
        labels.refuse_near_twins()
        found = labels.classes()
        if all(name.isdecimal() and str(int(name)) == name and int(name) < 1000 + len(found) for name in found):
            found = [str(number) for number in range(max(map(int, found)) + 1)]
            found = list(old) if len(found) == len(old) else found
        numbers = numbers_by_name(found, old)
        classes = tuple(sorted(found, key=numbers.__getitem__) if len(numbers) == len(found) == len(old) else found)
    used = set(known_numbers(first_places(training), classes).values())
    known_numbers(first_places(held_out), classes)
    if unseen := [name for number, name in enumerate(classes) if number not in used]:
        options.report(f"No picture to train on shows {shown(unseen)}, so the result will not find that.")
    numbers = numbers_by_name(classes, old)
    return classes, [numbers.get(name) for name in classes]


def _of_one_size(model: Model, picture: Picture, typical: tuple[int, ...]) -> Preprocessing:
    """Where the size follows the picture's proportions, training takes that of a typical one."""
    how = preprocessing_for(model.program.inputs, picture)
    blank = require("PIL.Image", extra="pictures").new("L" if how.channels == 1 else "RGB", typical)
    height, width, _ = how.placed(blank)[0].shape
    return preprocessing_for(model.program.inputs, replace(of_one_size(how.picture), size=(height, width)))


def _head_weights(model: Model, detector: Detector) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(item.param for item in detector.head.operands if item.param in model.trainable and item.param)
    )


def _defaults(model: Model, queries: bool, pictures: int, size: tuple[int, int], options: Options) -> dict[str, Any]:
    """Large pictures take as many steps in smaller batches. Queries learn on a frozen backbone, which runs once."""
    batch, epochs = (4, 5) if math.prod(size) >= _LARGE else (8, 10)
    epochs = max(epochs, math.ceil(_LEAST_STEPS / math.ceil(pictures / (options.batch_size or batch))))
    usual = {"batch_size": batch, "epochs": epochs, "patience": max(epochs // 2, 5), "learning_rate": 1e-3}
    return usual | {"learning_rate": 1e-4, "monitor": "map", "freeze": _backbone(model)} if queries else usual


def _backbone(model: Model) -> tuple[str, ...]:
    """The weights up to the last convolution."""
    results = [op.outputs[0] for op in model.program.ops if op.kind == "conv"]
    return tuple(param.name for param in prune(fetching(model.program, results)).params) if results else ()
