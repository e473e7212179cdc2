"""Changes of dtype."""

import jax.numpy as jnp
from jax import lax

from graphrt.kernels.base import Array, DType, Shaped, dtype_for, namespace
from graphrt.kernels.table import op


@op(folds=True)
def cast(x: Array, *, dtype: DType) -> Array:
    """As C's static_cast: floats truncate toward zero, integers wrap, and a complex number gives its real part."""
    target = dtype_for(dtype, namespace(x))
    if target.kind == "b":
        return x != 0
    if x.dtype.kind == "c" and target.kind != "c":
        x = x.real
    return x.astype(target)


@op(folds=True)
def cast_like(x: Array, like: Shaped) -> Array:
    return cast(x, dtype=like.dtype.name)


@op
def bitcast(x: Array, *, dtype: DType) -> Array:
    """The same bits, read as another dtype of the same width."""
    return x.view(jnp.bool_) if dtype == "bool" else lax.bitcast_convert_type(x, dtype_for(dtype))
