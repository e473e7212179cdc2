"""Check what callers pass against what the program declares."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import is_jax, is_tracer
from graphrt.ir import DTYPES, Input, Param, TensorType, dtype_name, is_inexact, is_integer, limits
from graphrt.ir.strings import as_strings
from graphrt.kernels.base import Value
from graphrt.kernels.operands import dtype_for


def require_mapping(value: Any, what: str) -> None:
    if type(value) is not dict and not isinstance(value, Mapping):
        raise GraphrtError(f"The {what} must be a dict of name -> array, but got a {type(value).__name__}.")


def check_inputs(declared: Sequence[Input], given: Mapping[str, Any]) -> dict[str, Value]:
    """The declared inputs, as arrays of their dtypes. Exporters reuse dims' names, so a name promises no size."""
    checked: dict[str, Value] = {}
    for name, type_ in declared:
        value = given.get(name)
        if value is None:
            if not type_.optional:
                raise GraphrtError(f"Input {name!r} ({type_}) is missing. Given: {_names(given)}.")
            checked[name] = None
        elif type_.keys:
            checked[name] = _entries(name, value, type_)
        elif not type_.sequence:
            checked[name] = _tensor("Input", name, value, type_)
        elif isinstance(value, list | tuple):
            checked[name] = [_tensor("Input", name, item, type_) for item in value]
        else:
            raise GraphrtError(f"Input {name!r} must be a {type_}, but got a {type(value).__name__}.")
    return checked


def check_params(declared: Sequence[Param], given: Mapping[str, Any]) -> dict[str, Value]:
    """The declared parameters, as arrays of their dtypes."""
    if missing := [param.name for param in declared if param.name not in given]:
        raise GraphrtError(f"{len(missing)} of the program's parameters are missing: {_names(missing)}.")
    return {name: _tensor("Parameter", name, given[name], type_) for name, type_, _ in declared}


def refuse_unknown(what: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := given.keys() - set(known):
        raise GraphrtError(f"The program has no {what} {_names(sorted(unknown, key=str))}. It has: {_names(known)}.")


def names_in(given: Any, what: str) -> tuple[str, ...]:
    """One name, or several."""
    names = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise GraphrtError(f"`{what}` must be a list of names, but is {given!r}.")
    return names


def seed_data(seed: int | None) -> np.ndarray:
    """A random key's data. Without a seed, each run gets a new one."""
    if seed is None:
        return np.frombuffer(os.urandom(8), np.uint32)
    if not isinstance(seed, int | np.integer):
        raise GraphrtError(f"The seed must be an integer, but is {seed!r}.")
    return np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)


def untraced(name: str, value: Any) -> Any:
    if is_tracer(value):
        raise GraphrtError(f"{name!r} is being traced by JAX. Under jit, grad or vmap, use `Model.apply`.")
    return value


def as_array(label: str, value: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of numbers."""
    if is_jax(value):
        if not is_tracer(value) and value.is_deleted():
            raise GraphrtError(f"{label} was deleted, as by donating it to a jitted function. Give a copy of it.")
        return value
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            raise ValueError("it holds strings, or other objects")
        return array.astype(DTYPES[dtype_name(array.dtype)], copy=False)
    except (ValueError, TypeError, RuntimeError, GraphrtError) as error:
        raise GraphrtError(f"{label} is not a regular array of numbers of at most 64 bits: {error}") from error


def _names(names: Any) -> str:
    names = list(names)
    return (", ".join(map(repr, names[:10])) or "none") + (", ..." if len(names) > 10 else "")


def _entries(name: str, value: Any, type_: TensorType) -> list[np.ndarray]:
    """Inside a program, a dict that was fed is a sequence of two vectors: its keys in order, and their values."""
    if type_.sequence or not isinstance(value, Mapping):
        raise GraphrtError(f"Input {name!r} must be one {type_}, but got a {type(value).__name__}.")
    keys = _tensor("The keys of input", name, list(value), TensorType((None,), type_.keys))
    values = _tensor("The values of input", name, list(value.values()), TensorType((None,), type_.dtype))
    order = np.argsort(keys)
    return [keys[order], values[order]]


def _tensor(what: str, name: str, value: Any, type_: TensorType) -> Any:
    array = value
    if type_.dtype == "string":
        try:
            array = as_strings(value)
        except (GraphrtError, ValueError, TypeError) as error:
            raise GraphrtError(f"{what} {name!r} must be a regular array of strings. {error}") from error
    elif not (type(value) is np.ndarray and type_.dtype and value.dtype is DTYPES[type_.dtype]):
        array = as_array(f"{what} {name!r}", value)
        if type_.dtype and array.dtype != DTYPES[type_.dtype]:
            array = _converted(f"{what} {name!r}", array, type_.dtype, plain=not hasattr(value, "dtype"))
    if type_.shape is None or array.shape == type_.shape or _fits(array.shape, type_.shape):
        return array
    hint = _shape_hint(array.shape, type_.shape)
    raise GraphrtError(f"{what} {name!r} must be {type_}, but has shape {list(array.shape)}.{hint}")


@functools.lru_cache(1024)
def _fits(shape: tuple[int, ...], declared: tuple[Any, ...]) -> bool:
    return len(shape) == len(declared) and all(
        type(d) is not int or d == n for n, d in zip(shape, declared, strict=True)
    )


def _shape_hint(shape: tuple[int, ...], declared: tuple[Any, ...]) -> str:
    if len(shape) == 4 and _fits((shape[0], shape[3], shape[1], shape[2]), declared):
        return " It looks like NHWC (channels last), and the model takes NCHW: pass x.transpose(0, 3, 1, 2)."
    if len(shape) == 4 and _fits((shape[0], shape[2], shape[3], shape[1]), declared):
        return " It looks like NCHW (channels first), and the model takes NHWC: pass x.transpose(0, 2, 3, 1)."
    if _fits((1, *shape), declared):
        return " For a batch of one, pass x[None]."
    if len(shape) == 3 and _fits((1, shape[2], shape[0], shape[1]), declared):
        return " It looks like one HWC image, and the model takes NCHW: pass x.transpose(2, 0, 1)[None]."
    return ""


def _converted(label: str, array: Any, wanted: str, plain: bool) -> Any:
    """Take Python's numbers, NumPy's default dtypes and other integers, where `wanted` can hold the values."""
    found, target = dtype_name(array.dtype), DTYPES[wanted]
    default = plain or found in ("float64", "int64", "complex128")
    if is_inexact(wanted):
        allowed = default and (target.kind == "c" or array.dtype.kind != "c")
    else:
        allowed = (is_integer(found) and (default or wanted != "bool")) or (
            plain and (found == "bool" or not array.size)
        )
    if is_tracer(array) and array.dtype == dtype_for(target):
        return array  # Under `apply` with x64 off, int32 stands for int64.
    if not allowed:
        raise GraphrtError(f"{label} must be {wanted}, but is {found}. If that is meant, pass x.astype({wanted!r}).")
    if is_tracer(array):
        if not (is_inexact(wanted) or np.can_cast(array.dtype, target)):
            raise GraphrtError(f"{label} must be {wanted}, but is {found}, and a traced value cannot be range-checked.")
        return array.astype(dtype_for(target))
    array = np.asarray(array)
    with np.errstate(all="ignore"):
        converted = array.astype(target)
    if is_inexact(wanted):
        lost = np.isfinite(array) & ~np.isfinite(converted)
    else:
        low, high = (0, 1) if wanted == "bool" else (limits(target).min, limits(target).max)
        lost = (array < low) | (array > high) if found != "bool" else np.zeros(array.shape, bool)
    if lost.any():
        raise GraphrtError(f"{label} must be {wanted}, which cannot hold its value {array[lost].flat[0]}.")
    return converted
