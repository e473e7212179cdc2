"""Find a detector's layout. The graph tells where the scores are; the form of the boxes is measured."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.passes.channels import LOGIT
from graphrt.tasks.detection.boxes import centred
from graphrt.tasks.detection.choosing import rows_in
from graphrt.tasks.detection.layout import Grid, Layout, Part, grid_of
from graphrt.tasks.detection.probe import Probe

_WIDEST_ROW = 7  # A picture's number, a class, a score and a box.


def candidates_layout(probe: Probe) -> Layout:
    """That of the values before any suppression. The error says what was found."""
    detector, first = probe.detector, probe.detector.scores[0]
    count, start = detector.objectness + detector.head.classes + detector.no_object, first.first - detector.objectness
    spare = first.width - count
    if spare and (spare != 4 or len(detector.scores) > 1 or start not in (0, 4)):
        raise GraphrtError(
            f"{first.value!r} has {spare} numbers for each candidate beside its scores, and a box is 4. "
            "Masks, keypoints and angles are not supported."
        )
    scores = tuple(Part(item.value, item.axis, start, start - spare or None) for item in detector.scores)
    beside = Part(first.value, first.axis, *((0, 4) if start else (-4, None))) if spare else None
    layout = Layout(scores, first.stage == LOGIT, detector.objectness, detector.no_object, beside)
    if detector.queries:
        return replace(layout, boxes=beside or Part(detector.boxes, 2), centred=True, shares=True, queries=True)
    g, outputs = detector.trace.g, list(detector.trace.g.end.inputs)
    inner = [name for node in detector.tail for name in node.outputs if g.rank(name) == 3] * detector.suppresses
    values = probe.run(probe.blank(), [*layout.fetch, *inner, *outputs])
    others = [name for name in (*inner, *outputs) if name not in detector.head.values]
    counts = [part.of(values).shape[1] for part in scores]
    if boxes := beside or next((part for part, width in _parts(values, others[::-1], sum(counts)) if width == 4), None):
        return _with_form(replace(layout, boxes=boxes), values, probe)
    sides = [next((found for found in _parts(values, others, count) if _are_bins(found[1])), None) for count in counts]
    strides = tuple(probe.stride(layer) for item in detector.scores for layer in item.layers)
    if (
        None in sides
        or len({side[1] for side in sides if side}) > 1
        or len(grid_of(strides, probe.size).strides) != sum(counts)
    ):
        raise GraphrtError(
            f"It scores {sum(counts):,} candidates, but no output has their boxes: {_shapes(values, outputs)}."
        )
    return replace(layout, distributions=tuple(side[0] for side in sides if side), strides=strides)


def outputs_layout(layout: Layout, probe: Probe) -> Layout:
    """That of the outputs, by their names."""
    names = {item.value: item.name for item in probe.detector.trace.g.outputs}
    if probe.detector.suppresses:
        return _suppressed(layout, probe, list(names)).renamed(names)
    if inner := [name for name in layout.fetch if name not in names]:
        raise GraphrtError(f"It does not give {inner[0]!r}, but only what it chooses from that without suppression.")
    return layout.renamed(names)


def training_layout(layout: Layout, probe: Probe) -> tuple[Layout, Grid]:
    """With the logits that the model decodes its boxes from, if decoding them as we do gives the same boxes."""
    if not layout.boxes:
        return layout, grid_of(layout.strides, probe.size)
    logits, rng, levels = probe.blank(), np.random.default_rng(0), []
    centres = centred(layout.boxes_in(probe.run(logits, layout.fetch), probe.size)[0])[:, :2]
    for layer, name in probe.names.items():
        channels = probe.channels(logits, layer)
        if _are_bins(len(rows := np.setdiff1d(np.arange(channels.shape[1]), probe.class_rows(layer)))):
            levels.append((probe.stride(layer), Part(name, probe.axis(layer), int(rows[0]), int(rows[0]) + len(rows))))
            channels[:, rows] = rng.normal(0, 2, channels[:, rows].shape)
    values = probe.run(logits, layout.fetch)
    wanted, widths = layout.boxes_in(values, probe.size), {part.of(values).shape[2] for _, part in levels}
    for order in (sorted(levels), sorted(levels, reverse=True)) if len(widths) == 1 else ():
        strides, parts = zip(*order, strict=True)
        found, grid = replace(layout, distributions=parts, strides=strides), grid_of(strides, probe.size)
        fits = len(grid.strides) == len(centres) == sum(part.of(values).shape[1] for part in parts)
        if fits and np.allclose(replace(found, boxes=None).boxes_in(values, probe.size), wanted, 0.01, 0.5):
            return found, grid
    return layout, Grid(centres, np.full(len(centres), probe.stride(probe.finest), "float32"))


def _are_bins(count: int) -> bool:
    return count > 4 and not count % 4


def _parts(values: Mapping[str, Any], names: Sequence[str], count: int) -> Iterator[tuple[Part, int]]:
    """Those of the values that have some floats for each of `count` candidates, and how many."""
    for name, axis in itertools.product(names, (2, 1)):
        if np.ndim(value := values[name]) == 3 and value.shape[3 - axis] == count and value.dtype.kind == "f":
            yield Part(name, axis), value.shape[axis]


def _with_form(layout: Layout, values: Mapping[str, Any], probe: Probe) -> Layout:
    """On blank logits, boxes have one size for each level and anchor, and their centres cover the picture by rows."""
    assert layout.boxes

    def shapes(form: Layout) -> np.ndarray:
        return centred(form.boxes_in(values, probe.size)[0])

    shares = bool(layout.boxes.of(values)[0, :, :2].max() <= 1.5)
    forms = (replace(layout, centred=is_centred, shares=shares) for is_centred in (True, False))
    form = min(forms, key=lambda form: len(np.unique(shapes(form)[:, 2:].round(1), axis=0)))
    across, down = (np.abs(np.diff(shapes(form)[:, :2], axis=0)) > 0.5).sum(0)
    centres = shapes(form := replace(form, swapped=bool(down > across)))[:, :2]
    if not (np.abs([centres.min(0), probe.size[::-1] - centres.max(0)]) <= 1.5 * probe.stride(probe.finest)).all():
        raise GraphrtError(
            f"The 4 numbers for each candidate in {layout.boxes.value!r} are not yet a box in the picture, so code "
            "outside the model must decode them. Export it with its decoding."
        )
    return form


def _suppressed(layout: Layout, probe: Probe, outputs: list[str]) -> Layout:
    """Let one candidate score, for the last class and then for the first, and look for its numbers in the outputs."""
    last = probe.detector.head.classes - 1
    runs = [probe.run(probe.one_candidate(label), [*layout.fetch, *outputs]) for label in (last, 0)]
    candidates = layout.candidates(runs[0], probe.size)
    place = candidates.confidences[0, :, last].argmax()
    box, score = candidates.boxes[0, place], candidates.confidences[0, place, last]
    filled = [name for name in outputs if all(np.size(run[name]) for run in runs)]
    for form in _row_forms(runs[0], filled):
        assert form.boxes
        tables = [rows_in({name: run[name] for name in filled}, form.boxes.value) for run in runs]
        if np.allclose(form.boxes_in(tables[0], probe.size)[0, 0], box, 0.01, 1):
            columns = (Part(name, 2, at, at + 1) for name in filled for at in range(tables[0][name].shape[2]))
            firsts = {part: [part.of(table)[0, 0, 0] for table in tables] for part in columns}
            scores = next((part for part, found in firsts.items() if abs(found[0] - score) < 1e-3), None)
            labels = next((part for part, found in firsts.items() if last and found == [last, 0]), None)
            if scores and (labels or not last):
                return replace(form, scores=(scores,), labels=labels)
    raise GraphrtError(
        f"It ends in suppression, but its outputs are not just rows of a box, a score and a class. For one detection, "
        f"they are {_shapes(runs[0], outputs)}. Export it without suppression."
    )


def _row_forms(values: Mapping[str, Any], names: Sequence[str]) -> Iterator[Layout]:
    for name in names:
        width = values[name].shape[-1] if values[name].ndim > 1 else 0
        for start in range(width - 3 if width <= _WIDEST_ROW else 0):
            for flags in itertools.product((False, True), repeat=3):
                form = dict[str, Any](zip(("centred", "shares", "swapped"), flags, strict=True))
                yield Layout(boxes=Part(name, 2, start, start + 4), suppressed=True, **form)


def _shapes(values: Mapping[str, Any], names: Sequence[str]) -> str:
    return ", ".join(f"{name!r} {list(np.shape(values[name]))}" for name in names[:10])
