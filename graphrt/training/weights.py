"""The values that the trained weights start from and end with."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program, is_inexact
from graphrt.runtime.inputs import require_mapping
from graphrt.training.batches import narrowed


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
