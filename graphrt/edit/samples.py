"""Random inputs, for the last check of an edit that frees a dim."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphrt.edit.graph import evaluated
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Program, is_inexact

Values = dict[str, Any]

_SIZES = (64, 48, 224, 32, 1)  # For the dynamic dims: the first that the model runs with.
_ORDINARY = 1e4  # A larger number is the fill of a mask, which says nothing about the rounding of the rest.


def drawn(program: Program, size: int, seed: int) -> Values:
    """Normal floats. Integers are 0 or 1, which any mask, and an index into any table, may be."""
    rng, inputs = np.random.default_rng(seed), {}
    for name, type_ in program.inputs:
        shape, dtype = [n if isinstance(n, int) else size for n in type_.shape or ()], type_.dtype or "float32"
        whole = rng.integers(0, 256 if dtype == "uint8" and len(shape) > 2 else 2, shape)
        numbers = rng.standard_normal(shape, np.float32) if is_inexact(dtype) else whole
        inputs[name] = np.asarray(numbers.astype(str) if dtype == "string" else numbers).astype(DTYPES[dtype])
    return inputs


def first_run(program: Program, params: Mapping[str, Any]) -> tuple[int, Values] | None:
    """A size for the dynamic dims, and the outputs for `drawn(program, size, 0)`; or None if no such inputs will do."""
    is_open = any(not isinstance(n, int) for item in program.inputs for n in item.type.shape or ())
    for size in _SIZES if is_open else _SIZES[:1]:
        try:
            return size, evaluated(program, params, drawn(program, size, 0))
        except GraphrtError:
            continue
    return None


def agree(found: Any, wanted: Any) -> bool:
    """Whether two arrays are equal but for rounding, which may tip a few ties. Lists and dicts are not compared."""
    if not isinstance(wanted, np.ndarray):
        return True
    if not isinstance(found, np.ndarray) or found.shape != wanted.shape:
        return False
    if not is_inexact(wanted.dtype):
        return int(np.count_nonzero(found != wanted)) <= found.size // 1000
    share = 1e-3 if wanted.dtype.itemsize >= 4 else 0.2
    found, wanted = (x if x.dtype.itemsize >= 4 else x.astype(np.float32) for x in (found, wanted))
    scale = np.abs(wanted).max(initial=0, where=np.abs(wanted) < _ORDINARY)
    return bool(np.allclose(found, wanted, rtol=share, atol=share * scale, equal_nan=True))
