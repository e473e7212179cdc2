"""Whether new weights fit those of a source model."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import is_float
from graphrt.runtime.inputs import as_array

Slots = Mapping[str, tuple[tuple[int, ...], np.dtype]]
"""The shape and dtype that the source has for each weight."""


def fitted(name: str, value: Any, slots: Slots) -> np.ndarray:
    """`value` in the dtype that the source has for it. Floats may be rounded; nothing else may change."""
    if name not in slots:
        close = difflib.get_close_matches(str(name), slots, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Give the model that these weights came from."
        raise GraphrtError(f"The source has no parameter named {name!r}. {advice}")
    (shape, dtype), array = slots[name], np.asarray(as_array(f"Parameter {name!r}", value))
    if array.shape != shape:
        raise GraphrtError(f"Parameter {name!r} has shape {shape}, but the new value has shape {array.shape}.")
    if array.dtype == dtype:
        return array
    if array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if np.array_equal(np.isfinite(cast), np.isfinite(array)) if is_float(dtype) else np.array_equal(cast, array):
            return cast
    raise GraphrtError(f"Parameter {name!r} is {dtype}, which cannot hold the new value's {array.dtype} numbers.")
