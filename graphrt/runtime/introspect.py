"""The type of each value and the kernel of each op, found by tracing without running."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import jax

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Dim, Program, TensorType, dtype_name, verify
from graphrt.kernels.base import collecting
from graphrt.kernels.table import Kernel
from graphrt.runtime.devices import DeviceLike, resolve
from graphrt.runtime.evaluate import kernels_for
from graphrt.runtime.inputs import refuse_unknown
from graphrt.runtime.plan import seed_data
from graphrt.runtime.trace import Env, Scope, decisive, semantics, step


class Description(NamedTuple):
    """Whatever follows a shape that depends on data is left out."""

    types: dict[str, TensorType]
    kernels: dict[int, Kernel]  # The first candidate, by the op's position.


def describe(
    program: Program, shapes: Mapping[str, Sequence[int]] | None = None, device: DeviceLike = None
) -> Description:
    """Describe `program` for inputs of these shapes.

    Where a dynamic dim is not given, the program is traced at two sizes of it. A dim that differs between the two is
    reported by the input dim's name if it is equal to that, and as unknown otherwise.
    """
    verify(program)
    refuse_unknown("input", shapes or {}, [item.name for item in program.inputs])
    samples = [_sample_types(program, shapes or {}, unit) for unit in (32, 64)]
    first = _describe(program, samples[0], device)
    if samples[0] == samples[1]:
        return first
    second = _describe(program, samples[1], device).types
    names: dict[tuple[Dim, Dim], Dim] = {}
    for name, type_ in program.inputs:
        if name in samples[0] and type_.shape is not None:
            pairs = zip(samples[0][name].shape or (), samples[1][name].shape or (), strict=True)
            names.update(zip(pairs, type_.shape, strict=False))
    types = {name: _merged(type_, second[name], names) for name, type_ in first.types.items() if name in second}
    return Description(types, first.kernels)


def _sample_types(program: Program, shapes: Mapping[str, Sequence[int]], unit: int) -> dict[str, TensorType]:
    """Unnamed dims get one size per axis, since models often need those of different inputs to agree."""
    sizes: dict[Dim, int] = {}
    for name, type_ in program.inputs:
        sizes.update(
            (d, n) for d, n in zip(type_.shape or (), shapes.get(name, ()), strict=False) if isinstance(d, str)
        )

    def size(axis: int, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        sample = unit * (axis + 1) if axis else unit // 16
        return sample if dim is None else sizes.setdefault(dim, sample + unit * (sample in sizes.values()) * len(sizes))

    types = {param.name: param.type for param in program.params}
    for name, type_ in program.inputs:
        if type_.dtype and not type_.sequence and (name in shapes or type_.shape is not None):
            shape = shapes[name] if name in shapes else [size(*pair) for pair in enumerate(type_.shape or ())]
            types[name] = TensorType(tuple(shape), type_.dtype)
    return types


def _describe(program: Program, arguments: dict[str, TensorType], device: DeviceLike) -> Description:
    found, targets, needed = Description({}, {}), resolve(device).targets, decisive(program)

    def visit(env: Env) -> None:
        scope = Scope(targets, "apply", seed_data(0))
        for position, op in enumerate(program.ops):
            if all(name in env for name in op.inputs if name):
                args = [env.get(name) for name in op.inputs]
                found.kernels.update((position, kernel) for kernel in kernels_for(op, args, targets)[:1])
                with suppress(GraphrtError):
                    step(op, args, env, scope, needed)
        for name, value in env.items():
            if hasattr(value, "dtype"):
                found.types[name] = TensorType(value.shape, dtype_name(value.dtype))

    abstract = {name: jax.ShapeDtypeStruct(t.shape, DTYPES[str(t.dtype)]) for name, t in arguments.items()}
    with resolve(device).as_default(), jax.enable_x64(True), semantics("float32"), collecting(None):
        jax.eval_shape(visit, abstract)
    return found


def _merged(first: TensorType, second: TensorType, names: dict[tuple[Dim, Dim], Dim]) -> TensorType:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(None, first.dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorType(tuple(a if a == b else names.get((a, b)) for a, b in pairs), first.dtype)
