"""Measure the range of a model's values on typical inputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphrt.edit.draft import Draft
from graphrt.errors import GraphrtError
from graphrt.ir import Output, Program
from graphrt.model import Model

_MOST_SAMPLES = 16


def ranges_of(model: Model, names: list[str], batches: Any) -> dict[str, tuple[float, float]]:
    """The least and the greatest element of each value, with 0 between them.

    A batch is a dict of inputs, or an array for a model's only input. A lone batch needs no list around it.
    """
    if isinstance(batches, Mapping) or _is_batch_for(model, batches):
        batches = [batches]
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise GraphrtError(f"`calibration` must be a list of batches, each {{input: array}}, but is {batches!r}.")
    probe, count = _probe(model, names), 0
    ranges = dict.fromkeys(names, (0.0, 0.0))
    for count, batch in enumerate(batches, 1):
        if not isinstance(batch, Mapping) and len(model.program.inputs) == 1:
            batch = {model.program.inputs[0].name: batch}
        try:
            extremes = np.array([list(probe.run(piece, seed=count).values()) for piece in pieces(model.program, batch)])
        except GraphrtError as error:
            raise GraphrtError(f"Calibration batch {count}: {error}") from error
        for name, lows, highs in zip(names, extremes.T[::2], extremes.T[1::2], strict=True):
            low, high = float(lows.min(initial=ranges[name][0])), float(highs.max(initial=ranges[name][1]))
            if not math.isfinite(high - low):
                raise GraphrtError(f"Calibration batch {count} makes {name!r} infinite or NaN. Give typical inputs.")
            ranges[name] = low, high
    if not count:
        raise GraphrtError("`calibration` has no batches. Give a few, or None for int8 that needs none.")
    return ranges


def pieces(program: Program, batch: Any) -> list[Any]:
    """The batch in pieces of the size that the model takes, or of one that bounds the memory of a run."""
    shapes = [item.type.shape for item in program.inputs]
    if not isinstance(batch, Mapping) or not all(shapes) or not all(getattr(x, "ndim", 0) for x in batch.values()):
        return [batch]
    lengths, sizes = {len(x) for x in batch.values()}, {shape[0] for shape in shapes if shape}
    if len(lengths) != 1 or len(sizes) != 1:
        return [batch]
    (length,), (size,) = lengths, sizes
    step = size if isinstance(size, int) and size else _MOST_SAMPLES
    return [{name: x[start : start + step] for name, x in batch.items()} for start in range(0, length, step)] or [batch]


def _is_batch_for(model: Model, value: Any) -> bool:
    inputs = model.program.inputs
    return len(inputs) == 1 and hasattr(value, "ndim") and value.ndim == len(inputs[0].type.shape or ())


def _probe(model: Model, names: list[str]) -> Model:
    """The model with the extremes as outputs, so that no value has to outlive its readers."""
    draft, outputs, wanted = Draft(model), {}, set(names)

    def measure(values: Iterable[str]) -> None:
        for name in wanted.intersection(values):
            outputs[name] = [draft.op(kind, name) for kind in ("reduce_min", "reduce_max")]

    measure(draft.flow.program.arguments)
    for op in draft.flow.program.ops:
        draft.keep(op)
        measure(op.outputs)
    return draft.finish(outputs=tuple(Output(value, value) for name in names for value in outputs[name]))
