"""Which parameters a run trains, and the values that it starts from and ends with."""

import difflib
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program, is_inexact
from graphrt.runtime.inputs import names_in, require_mapping
from graphrt.training.batches import narrowed


def frozen_names(program: Program, patterns: str | Iterable[str] | None) -> set[str]:
    names, frozen = [param.name for param in program.params], set()
    for pattern in () if patterns is None else names_in(patterns, "freeze"):
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            close = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise GraphrtError(
                f"The pattern {pattern!r} freezes nothing. It must match a parameter's whole name, with * for any "
                f"text. The closest names: {', '.join(map(repr, close)) or 'the model has no parameters'}."
            )
        frozen.update(matches)
    return frozen


def checked_extra(program: Program, extra: Mapping[str, Any]) -> dict[str, Any]:
    require_mapping(extra, "extra parameters")
    taken = {param.name for param in program.params}
    checked = {name: narrowed(f"The extra parameter {name!r}", value) for name, value in extra.items()}
    for name, array in checked.items():
        if not isinstance(name, str) or name in taken:
            raise GraphrtError(f"{name!r} cannot name an extra parameter. Use a string that the model does not use.")
        if not is_inexact(array.dtype):
            raise GraphrtError(f"The extra parameter {name!r} is {array.dtype}. Only floats can be trained.")
    return checked


def master_copy(array: Any) -> Any:
    """A narrow float is trained in float32: in 16 bits, small updates and Adam's moments round to zero."""
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def in_own_dtypes(trained: Mapping[str, np.ndarray], initial: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The trained weights in the dtypes that they started in. One that has stopped being finite is an error."""
    with np.errstate(over="ignore"):
        weights = {name: trained[name].astype(start.dtype, copy=False) for name, start in initial.items()}
    for name, array in weights.items():
        finite = np.isfinite(array)
        if not finite.all() and (~finite & np.isfinite(initial[name])).any():  # A mask may have been -inf all along.
            raise GraphrtError(
                f"The weight {name!r} is no longer finite. Lower the learning rate, or clip the gradients."
            )
    return weights
