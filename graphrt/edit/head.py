"""Give a model another number of classes."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from graphrt.edit.draft import CLASS_METADATA, Draft, nearest
from graphrt.errors import GraphrtError
from graphrt.model import Model
from graphrt.passes.flow import Flow
from graphrt.passes.heads import Head, find_heads, retyped

_SPREAD = 0.1  # Of a fresh class's score, for features of size 1. Small scores leave training little to undo.


def resize_head(
    model: Model, classes: int, keep: Iterable[int | None] | None = None, *, output: str | None = None
) -> Model:
    """A model whose last linear layer or convolution gives `classes` classes.

    New class i starts from old class `keep[i]`. It starts fresh where that is None, or past the end of `keep`.
    `output` names the output whose head is meant, if the model has several heads.
    """
    draft = Draft(model)
    if not _is_whole(classes) or classes < 1:
        raise GraphrtError(f"`classes` must be a whole number from 1 up, but is {classes!r}.")
    head, classes = head_of(draft.flow, output), int(classes)
    sources = _sources(keep, classes, head.classes)
    operands: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for item in head.operands:
        name = item.param or item.op.inputs[item.position]
        array = _resized(draft.data(name), item.param_axis, sources, item.start)
        stored = draft.flow.params.get(draft.root(name))
        trainable = item.start is None or stored is None or stored.trainable
        if item.param:
            draft.overwrite(name, array, trainable=trainable)
        else:  # A tied or computed weight: the head gets one of its own.
            own = draft.store(f"{draft.root(name)}.head", array, trainable=trainable)
            operands[id(item.op)][item.position] = own
    sizes = {id(op): (position, index) for op, position, index in head.sizes}
    for op in draft.flow.program.ops:
        draft.origin = op.origin
        if id(op) in sizes:
            position, index = sizes[id(op)]
            operands[id(op)][position] = draft.with_element(op.inputs[position], index, classes)
        draft.keep(op, operands.get(id(op)))
    outputs = draft.flow.program.outputs
    return draft.finish(
        outputs=tuple(item._replace(type=retyped(item.type, item.value, head, classes)) for item in outputs),
        metadata=tuple(_metadata(model.metadata, head.classes, sources).items()),
    )


def head_of(flow: Flow, output: str | None = None) -> Head:
    """The head behind `output`; or else the only head, or the only one that gives probabilities."""
    found = find_heads(flow)
    if output is not None:
        if not isinstance(output, str) or output not in found:
            raise GraphrtError(f"The model has no output named {output!r}. {nearest(output, found)}")
        found = {output: found[output]}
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
    return likely[0]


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


def _resized(array: np.ndarray, axis: int, sources: list[int | None], start: float | None) -> np.ndarray:
    """Beside kept classes, fresh ones start at the average class, whose score is never above the best one's."""
    old = np.moveaxis(array, axis, 0)
    new = old[[source or 0 for source in sources]]
    fresh = [index for index, source in enumerate(sources) if source is None]
    values = old.astype(np.float64).mean(0) if len(fresh) < len(sources) else start or 0.0
    if start is None:
        spread = _SPREAD / math.sqrt(max(old[0].size, 1))
        values = values + np.random.default_rng(0).normal(0, spread, (len(fresh), *old.shape[1:]))
    new[fresh] = values
    return np.ascontiguousarray(np.moveaxis(new, 0, axis))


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
