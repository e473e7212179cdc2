"""Give a model another number of classes."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.edit.names import CLASS_METADATA, nearest
from graphrt.errors import GraphrtError
from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.model import Model
from graphrt.passes.detectors import Detector, detector_in
from graphrt.passes.heads import Head, PerClass, find_heads, retyped

_SPREAD = 0.1  # Of a fresh class's score, for features of size 1. Small scores leave training little to undo.
_RARE = math.log(0.01 / 0.99)  # The bias of a detector's fresh class, since nearly all candidates hold nothing.


def resize_head(
    model: Model, classes: int, keep: Iterable[int | None] | None = None, *, output: str | None = None
) -> Model:
    """A model whose last linear layer or convolution, or each class layer of a detector, gives `classes` classes.

    New class i starts from old class `keep[i]`. It starts fresh where that is None, or past the end of `keep`.
    `output` names the output whose head is meant, if the model has several heads.
    """
    g = ModelGraph(model)
    if not _is_whole(classes) or classes < 1:
        raise GraphrtError(f"`classes` must be a whole number from 1 up, but is {classes!r}.")
    (head, detector), classes = _chosen(g, output), int(classes)
    sources, constants = _sources(keep, classes, head.classes), detector.constants if detector else ()
    arrays = [g.data(item.param or item.node.inputs[item.position]) for item in head.operands]
    changes: defaultdict[Node, dict[int, str]] = defaultdict(dict)
    for size in head.sizes:
        node, count = size.node, size.after(classes - head.classes)
        g.at(node)
        old = changes[node].get(size.position) or node.operand(size.position) or g.constant([0] * len(node.outputs))
        changes[node][size.position] = g.with_element(old, size.element, count)
    for item, array in zip(head.operands, arrays, strict=True):
        name, array = item.param or item.node.inputs[item.position], _resized(array, item, head, sources, detector)
        stored = g.params.get(g.root(name))
        trainable = item.start is None or stored is None or stored.trainable
        if item.param:
            g.overwrite(name, array, trainable=trainable)
        else:  # A tied or computed weight: the head gets one of its own.
            changes[item.node][item.position] = g.store(f"{g.root(name)}.head", array, trainable=trainable)
    for node, operands in changes.items():
        g.at(node)
        if node.kind == "split" and not node.operand(1):  # Its parts were equal.
            g.replace(
                node, g.ops("split", node.inputs[0], operands[1], axis=node.attr("axis"), outputs=len(node.outputs))
            )
        else:
            g.rewire(node, [operands.get(position, name) for position, name in enumerate(node.inputs)])
    for name in constants:
        g.overwrite(name, g.arrays[name], trainable=False)
    outputs = tuple(item._replace(type=retyped(item.type, item.value, head, classes)) for item in g.outputs)
    return g.to_model(outputs=outputs, metadata=tuple(_metadata(model.metadata, head.classes, sources).items()))


def head_of(g: Graph, output: str | None = None) -> Head:
    """The head behind `output`; or else a detector's, or the only head, or the only one that gives probabilities."""
    return _chosen(g, output)[0]


def _chosen(g: Graph, output: str | None) -> tuple[Head, Detector | None]:
    found = find_heads(g)
    if output is not None:
        if not isinstance(output, str) or output not in found:
            raise GraphrtError(f"The model has no output named {output!r}. {nearest(output, found)}")
        found = {output: found[output]}
    detector = detector_in(g)
    if detector and (output is None or not isinstance(found[output], Head)):
        return detector.head, detector
    heads = {id(head): (name, head) for name, head in reversed(found.items()) if isinstance(head, Head)}
    if not heads:
        reasons = " ".join([reason for reason in found.values() if isinstance(reason, str)][:4])
        raise GraphrtError(f"There is no head to resize. {reasons} To give a model a new head, use `chain`.")
    likely = [head for _, head in heads.values() if head.gives_probabilities or len(heads) == 1]
    if len(likely) != 1:
        listed = ", ".join(f"{name!r} ({head.classes} classes)" for name, head in reversed(heads.values()))
        raise GraphrtError(
            f"The model has several heads, behind the outputs {listed}. "
            "Choose one with `output=`, or cut the model to that output."
        )
    return likely[0], None


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _sources(keep: Any, classes: int, old: int) -> list[int | None]:
    """The old class that each new one starts from."""
    if isinstance(keep, Mapping):
        if wrong := [key for key in keep if not _is_whole(key) or not 0 <= key < classes]:
            raise GraphrtError(f"`keep` has the key {wrong[0]!r}, but the new classes are 0 to {classes - 1}.")
        keep = [keep.get(index) for index in range(classes)]
    if keep is not None and (isinstance(keep, str) or not isinstance(keep, Iterable)):
        raise GraphrtError(f"`keep` must be a list of old classes, but is {keep!r}.")
    sources = [] if keep is None else list(keep)
    if len(sources) > classes:
        raise GraphrtError(f"`keep` lists {len(sources)} classes, but the new head has only {classes}.")
    for index, source in enumerate(sources):
        if source is not None and not (_is_whole(source) and 0 <= source < old):
            raise GraphrtError(
                f"keep[{index}] is {source!r}, but the head has the classes 0 to {old - 1}. Use None for a fresh class."
            )
    return sources + [None] * (classes - len(sources))


def _resized(
    array: np.ndarray, item: PerClass, head: Head, sources: list[int | None], detector: Detector | None
) -> np.ndarray:
    old, parts, done = np.moveaxis(array, item.param_axis, 0), [], 0
    fresh, rng = [index for index, source in enumerate(sources) if source is None], np.random.default_rng(0)
    for first in item.runs:
        before, done = old[done:first], first + head.classes
        run = old[first:done][[source or 0 for source in sources]]
        if detector:  # It starts at a score of 0.01: by itself, or beside that of "no object".
            values = (old[done] if detector.no_object else item.start or 0.0) + _RARE * item.is_bias
        else:  # Beside kept classes, it starts at the average class, whose score is never above the best one's.
            values = old[first:done].astype(np.float64).mean(0) if len(fresh) < len(sources) else item.start or 0.0
        if item.start is None:
            values = values + rng.normal(0, _SPREAD / math.sqrt(max(old[0].size, 1)), (len(fresh), *old.shape[1:]))
        run[fresh] = values
        parts += [before, run]
    return np.ascontiguousarray(np.moveaxis(np.concatenate([*parts, old[done:]]), 0, item.param_axis))


def _metadata(metadata: Mapping[str, str], old: int, sources: list[int | None]) -> dict[str, str]:
    """What names the old classes no longer holds, but `labels` follows classes that are all kept."""
    if sources == list(range(old)):
        return dict(metadata)
    kept = {key: text for key, text in metadata.items() if key not in CLASS_METADATA}
    with suppress(KeyError, ValueError):
        labels = json.loads(metadata["labels"])
        if isinstance(labels, list) and len(labels) == old and None not in sources:
            kept["labels"] = json.dumps([labels[source or 0] for source in sources], ensure_ascii=False)
    return kept
