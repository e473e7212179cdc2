"""What a quantisation cost and gave."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphrt.edit.quantizing.stages import Values
from graphrt.ir import is_float
from graphrt.model import Model
from graphrt.wording import counted, size_of

_LEAST_SECONDS, _LEAST_ROUNDS = 0.3, 3


@dataclass
class Report:
    """Each pair is (before, after). What was not measured is None or empty."""

    kind: str
    sizes: tuple[int, int] = (0, 0)  # The bytes of the weights.
    layers: int = 0  # Those with a weight that could be rounded.
    integer_layers: int = 0  # Those that multiply in integers.
    stayed: dict[str, list[str]] = field(default_factory=dict)  # The layers' names, by what they stayed in, and why.
    figure: str = "the figure"
    figures: tuple[float, float] | None = None
    examples: int | None = None  # That the figures are from.
    error: float | None = None  # Of the outputs, on the held-out samples.
    bound: float | None = None  # Of the figure's drop, or else of the error.
    batch: str = ""  # What the next two were measured on.
    outputs: dict[str, str] = field(default_factory=dict)  # How each differs.
    seconds: tuple[float, float] | None = None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        before, after = self.sizes
        share = f"{after / max(before, 1):.2f} of their size"
        yield f"Quantised to {self.kind}: the weights go from {size_of(before)} to {size_of(after)}, {share}."
        if self.figures:
            where = counted(self.examples, "held-out example") if self.examples else "held-out samples"
            change = " to ".join(f"{figure:.4g}" for figure in self.figures)
            yield f"On {where}, {self.figure} goes from {change}. The bound on its drop is {self.bound:g}."
        if self.error is not None:
            bound = "" if self.figures else f" The bound is {self.bound:g}."
            yield f"On held-out samples, the outputs' error is {self.error:.2g} of their spread.{bound}"
        if self.seconds:
            change = " to ".join(
                f"{seconds * 1e3:,.{int(seconds < 0.1) + int(seconds < 0.01)}f} ms" for seconds in self.seconds
            )
            yield f"On one batch of {self.batch}, a run goes from {change}, and the outputs differ:"
            yield from _first([f"  {name}  {text}" for name, text in self.outputs.items()], 4, "  ")
        if self.integer_layers:
            yield f"Layers that multiply in integers: {self.integer_layers:,} of {self.layers:,}."
        for why, names in self.stayed.items():
            yield f"{counted(len(names), 'layer')} in {why}:\n  {', '.join(_first(names, 12, ''))}"

    def compare(self, before: Model, after: Model, batch: Values, what: str) -> None:
        """Measure `outputs` and `seconds` on this batch."""
        self.batch = what
        wanted, found = (model.run(batch, seed=0) for model in (before, after))
        self.outputs = {name: _difference(found[name], wanted[name]) for name in wanted}
        slow, fast = _seconds([before, after], batch)
        self.seconds = slow, fast


def _first(items: list[str], count: int, indent: str) -> list[str]:
    return items[:count] + [f"{indent}and {len(items) - count:,} more"] * (len(items) > count)


def _seconds(models: Sequence[Model], batch: Values) -> list[float]:
    """The least time of each model, which take turns."""
    best, rounds, start = [math.inf] * len(models), 0, time.perf_counter()
    while rounds < _LEAST_ROUNDS or time.perf_counter() - start < _LEAST_SECONDS and rounds < 100:
        rounds += 1
        for index, model in enumerate(models):
            began = time.perf_counter()
            model.run(batch, seed=0)
            best[index] = min(best[index], time.perf_counter() - began)
    return best


def _difference(found: Any, wanted: Any) -> str:
    if not isinstance(wanted, np.ndarray) or not wanted.size:
        return "not compared"
    if found.shape != wanted.shape:
        return f"the shape is {list(found.shape)} in place of {list(wanted.shape)}"
    if not is_float(wanted.dtype):
        return f"{np.count_nonzero(found != wanted):,} of {wanted.size:,} elements differ"
    found, wanted = (x.astype(np.float64)[np.isfinite(wanted)] for x in (found, wanted))
    relative = np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1)
    largest, scale = np.abs(found - wanted).max(initial=0), np.abs(wanted).max(initial=0)
    return f"relative error {relative:.2g}; largest difference {largest:.2g}, in values up to {scale:.3g}"
