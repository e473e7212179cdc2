"""Measure the range of a model's values on typical inputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from graphrt.edit.draft import Draft
from graphrt.errors import GraphrtError
from graphrt.ir import Output
from graphrt.model import Model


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
            extremes = iter(probe.run(batch, seed=count).values())
        except GraphrtError as error:
            raise GraphrtError(f"Calibration batch {count}: {error}") from error
        for name in names:
            low, high = min(float(next(extremes)), ranges[name][0]), max(float(next(extremes)), ranges[name][1])
            if not math.isfinite(high - low):
                raise GraphrtError(f"Calibration batch {count} makes {name!r} infinite or NaN. Give typical inputs.")
            ranges[name] = low, high
    if not count:
        raise GraphrtError("`calibration` has no batches. Give a few, or None for int8 that needs none.")
    return ranges


def _is_batch_for(model: Model, value: Any) -> bool:
    inputs = model.program.inputs
    return len(inputs) == 1 and hasattr(value, "ndim") and value.ndim == len(inputs[0].type.shape or ())


def _probe(model: Model, names: list[str]) -> Model:
    """The model with the extremes as outputs, so that no value has to outlive its readers."""
    draft, outputs = Draft(model), {}

    def measure(values: Iterable[str]) -> None:
        for name in set(names).intersection(values):
            outputs[name] = [draft.op(kind, name) for kind in ("reduce_min", "reduce_max")]

    measure(draft.flow.program.arguments)
    for op in draft.flow.program.ops:
        draft.keep(op)
        measure(op.outputs)
    return draft.finish(outputs=tuple(Output(value, value) for name in names for value in outputs[name]))
