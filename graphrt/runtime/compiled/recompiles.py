"""Tell the user once when a model keeps compiling."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from graphrt.ir import Input

THRESHOLD = 8


class RecompileWarning(UserWarning):
    """A model has been compiled for many shapes."""


def dim_names(item: Input, rank: int) -> list[str]:
    """What users call each dim of an input: its own name if it has one, and else "input:axis"."""
    declared = item.type.shape or (None,) * rank
    return [dim if isinstance(dim, str) else f"{item.name}:{axis}" for axis, dim in enumerate(declared)]


def _depth() -> int:
    """The stack level of the code that called into graphrt."""
    modules = (frame.frame.f_globals.get("__name__", "") for frame in inspect.stack(0))
    return next((level for level, module in enumerate(modules) if not module.startswith("graphrt.")), 1)


class RecompileWatch:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs = inputs
        self._count = 0
        self._sizes: dict[str, set[int]] = defaultdict(set)

    def note(self, values: Mapping[str, Any]) -> None:
        """Record the inputs of a run that had to compile."""
        self._count += 1
        if self._count > THRESHOLD:
            return
        for item in self._inputs:
            if (shape := getattr(values.get(item.name), "shape", None)) is not None:
                for name, size in zip(dim_names(item, len(shape)), shape, strict=True):
                    self._sizes[name].add(size)
        if self._count == THRESHOLD:
            warnings.warn(
                f"This model has been compiled {THRESHOLD} times, {self._cause()}", RecompileWarning, _depth()
            )

    def _cause(self) -> str:
        name, sizes = max(self._sizes.items(), key=lambda pair: len(pair[1]), default=("", set()))
        if len(sizes) < 2:
            return "because shapes inside it depend on the data. Each is compiled once and then cached."
        return (
            f"because the dim {name!r} keeps changing ({', '.join(map(str, sorted(sizes)))}). Pad it to a few sizes, "
            f"with graphrt.load(..., buckets={{{name!r}: [...]}}), or compile ahead with model.warm_up."
        )
