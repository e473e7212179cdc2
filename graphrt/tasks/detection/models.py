"""What a model says about itself as a detector: its structure, its pictures and its classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from graphrt.errors import GraphrtError
from graphrt.ir.graph import Graph
from graphrt.model import Model
from graphrt.passes.channels import SUPPRESSIONS
from graphrt.passes.detectors import Detector, find_detector
from graphrt.tasks.data.preprocessing import picture_for, preprocessing_for
from graphrt.tasks.detection.measuring import candidates_layout, outputs_layout
from graphrt.tasks.detection.probe import Probe
from graphrt.tasks.labelled import names_of
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Picture, Recipe
from graphrt.tasks.source import Source

_AS_YOLO = Picture(fit="letterbox", fill=114, resample="opencv_linear", round_size=True, mean=(0.0,), std=(1.0,))
_AS_OTHERS = Picture(resample="opencv_linear", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def is_detector(source: Source) -> bool:
    """A classifier is told by the ranks of its outputs, which spares it the search."""
    program = source.model.program
    ranks = {3 if item.type.shape is None else len(item.type.shape) for item in program.outputs}
    try:
        return (3 in ranks or any(op.kind in SUPPRESSIONS for op in program.walk())) and bool(detector_of(source))
    except GraphrtError:
        return False


def detector_of(source: Source) -> tuple[Model, Detector]:
    """A quantised model is recognised in floats."""
    if "detector" not in source.probes:
        model = source.model
        if any(op.signature.quantized for op in Graph(model.program).nodes):
            from graphrt.edit import dequantize

            model = dequantize(model)
        with refusing():
            source.probes["detector"] = model, find_detector(Graph(model.program))
    return source.probes["detector"]


def measured_recipe(source: Source, options: Options) -> Recipe:
    model, detector = detector_of(source)
    picture = picture_for(source, options, training=False, usual=replace(usual_picture(detector), mean=None, std=None))
    probe = Probe(model, detector, preprocessing_for(model.program.inputs, picture))
    with refusing():
        settings = outputs_layout(candidates_layout(probe), probe).settings
    return replace(source.recipe, classes=class_names(source, detector), picture=picture, text=None, settings=settings)


def usual_picture(detector: Detector) -> Picture:
    """The YOLOs, which give one table, take a letterbox of plain pixels. The others follow ImageNet's practice."""
    is_yolo = len(detector.trace.g.outputs) == 1 == len(detector.trace.g.program.inputs)
    return _AS_YOLO if is_yolo else _AS_OTHERS


def class_names(source: Source, detector: Detector) -> tuple[str, ...]:
    """Models for layout analysis list theirs as `character`."""
    listed, count = source.recipe.classes or source.recipe.characters, detector.head.classes
    if listed and abs(len(listed) - count) == 1:
        raise GraphrtError(
            f"The model's files name {len(listed)} classes, but its graph shows {count}, so it is not clear if one "
            "score is for 'any object' or 'no object'. Correct the list of names, or remove it."
        )
    return tuple(names_of(replace(source.recipe, classes=listed), count))


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except GraphrtError as error:
        raise GraphrtError(f"The model is not a detector of a layout that graphrt knows. {error}") from error
