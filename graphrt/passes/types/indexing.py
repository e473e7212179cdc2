"""Rules for gathers, sorts and reductions."""

from typing import Any

from graphrt.ir.facts import Fact, dim, inserted, open_dims, rule, single, with_dim
from graphrt.ir.sizes import is_natural, product
from graphrt.passes.types.elementwise import INTEGERS, fitted
from graphrt.passes.types.rearranging import sizes_in


@rule()
def gather(x: Fact, indices: Fact, *, axis: int) -> Fact:
    if x.shape is None or indices.shape is None:
        return Fact(x.dtype)
    followed = x.values is not None and len(x.shape) == 1 and indices.numbers is not None
    values = tuple([x.values[at] for at in indices.numbers]) if followed and x.values else None
    return Fact(x.dtype, with_dim(x.shape, axis, *indices.shape), values)


@rule()
def gather_elements(x: Fact, indices: Fact, **_: Any) -> Fact:
    return Fact(x.dtype, open_dims(x.shape) if indices.shape is None else indices.shape)


@rule()
def gather_nd(x: Fact, indices: Fact, *, batch_dims: int) -> Fact:
    if x.shape is None or type(depth := dim(indices, -1)) is not int:
        return Fact(x.dtype)
    return Fact(x.dtype, indices.shape[:-1] + x.shape[batch_dims + depth :])


@rule()
def one_hot(indices: Fact, depth: Fact, *, axis: int) -> Fact:
    count = single(depth)
    return Fact("bool", inserted(indices.shape, axis, fitted(count, "int64") if is_natural(count) else None))


@rule()
def sort(x: Fact, **_: Any) -> tuple[Fact, Fact]:
    return Fact(x.dtype, x.shape), Fact("int64", x.shape)


@rule()
def top_k(x: Fact, k: Fact, *, axis: int, **_: Any) -> tuple[Fact, Fact]:
    shape = with_dim(x.shape, axis, (sizes_in(k) or (None,))[0])
    return Fact(x.dtype, shape), Fact("int64", shape)


@rule("argmax", "argmin")
def arg_extreme(x: Fact, *, axis: int | None, keepdims: bool, dtype: str, **_: Any) -> Fact:
    if axis is None:
        return Fact(dtype, () if not keepdims else None if x.shape is None else (1,) * len(x.shape))
    return Fact(dtype, with_dim(x.shape, axis, *[1] * keepdims))


@rule(*(f"reduce_{name}" for name in ("sum", "max", "min", "all", "any", "mean", "l1", "l2", "logsumexp")))
def reduction(x: Fact, axes: Fact | None, *, keepdims: bool, empty_axes: str) -> Fact:
    everything = axes is None or (axes.values == () and empty_axes == "all")
    if (everything and not keepdims) or x.shape == ():
        return Fact(x.dtype, ())
    if x.shape is None:
        return Fact(x.dtype)
    every = range(len(x.shape))
    if (listed := every if everything or axes is None else axes.numbers) is None:
        one = axes is not None and axes.count == 1
        return Fact(x.dtype, open_dims(x.shape if keepdims else x.shape[1:] if one else None))
    chosen = {every[axis] for axis in listed}
    dims = [1 if axis in chosen else n for axis, n in enumerate(x.shape) if keepdims or axis not in chosen]
    return Fact(x.dtype, tuple(dims))


@rule()
def reduce_prod(x: Fact, axes: Fact | None, **attrs: Any) -> Fact:
    fact = reduction(x, axes, **attrs)
    if x.values is not None and x.dtype in INTEGERS and fact.count == 1:
        return Fact(x.dtype, fact.shape, (fitted(product(x.values), x.dtype),))
    return fact
