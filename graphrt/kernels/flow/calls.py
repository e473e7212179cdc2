"""The four ops that every device has: calling a sub-program, its gradient, and saving and loading tensors."""

from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Program, is_inexact
from graphrt.ir.facts import Fact, either
from graphrt.ir.inference import Inner
from graphrt.kernels.arrays import jax
from graphrt.kernels.base import Array, Context, Host, NeedsValue, Value
from graphrt.kernels.checks import report, with_checks
from graphrt.kernels.operands import on_device
from graphrt.kernels.table import op


@op(passes_on=lambda: 0, types=lambda inner, *args: inner.call("program", args))
def run_program(ctx: Context, *args: Value, program: Program) -> tuple[Value, ...]:
    """Call `program` with its inputs, then its parameters."""
    return tuple(ctx.call(program, args))


def _gradient_type(inner: Inner, *args: Fact, program: Program, wrt: tuple[str, ...] | None) -> list[Fact]:
    given = {name: either(arg, arg) for name, arg in zip(program.arguments, args, strict=False)}
    inner.call("program", list(given.values()))
    return [given[name] for name in wrt or ()]


@op(jax_only=True, types=_gradient_type)
def run_program_grad(
    ctx: Context, *args: Value, program: Program, wrt: tuple[str, ...] | None = None
) -> tuple[Value, ...]:
    """The gradient for each name in `wrt`: by default the float inputs, then the trainable parameters.

    `args` are the program's inputs, its parameters, and one cotangent per output. An omitted cotangent is zero.
    """
    names = program.arguments
    if not len(names) <= len(args) <= len(names) + len(program.outputs):
        raise GraphrtError(
            f"The program takes {len(names)} values and up to {len(program.outputs)} cotangents, "
            f"but got {len(args)} operands."
        )
    values = dict(zip(names, args, strict=False))
    cotangents = {i: cotangent for i, cotangent in enumerate(args[len(names) :]) if cotangent is not None}
    chosen = default_wrt(program, values) if wrt is None else wrt
    for name in chosen:
        if name not in values:
            raise GraphrtError(f"There is no input or parameter {name!r} to differentiate by.")
        if not has_gradient(values[name]):
            raise GraphrtError(f"{name!r} is not a float, so it has no gradient. Leave it out of `wrt`.")

    def forward(varied: list[Value]) -> list[Value]:
        results = ctx.call(program, list((values | dict(zip(chosen, varied, strict=True))).values()), None)
        return on_device([results[i] for i in cotangents])

    results, pull_back, code = jax.vjp(with_checks(forward), on_device([values[n] for n in chosen]), has_aux=True)
    report(code)
    fitted = [
        _fit(program.outputs[i].name, on_device(cotangents[i]), result)
        for i, result in zip(cotangents, results, strict=True)
    ]
    return tuple(pull_back(fitted)[0])


def default_wrt(program: Program, values: dict[str, Value]) -> tuple[str, ...]:
    inputs = [item.name for item in program.inputs if has_gradient(values.get(item.name))]
    return (*inputs, *(param.name for param in program.params if param.trainable))


def has_gradient(value: Value) -> bool:
    return value is not None and all(is_inexact(leaf.dtype) for leaf in jax.tree.leaves(value))


def _fit(name: str, cotangent: Value, result: Value) -> Any:
    if isinstance(result, list) and len(cotangent) == len(result):
        return [_fit(name, *pair) for pair in zip(cotangent, result, strict=True)]
    if isinstance(result, list) or not has_gradient(result):
        raise GraphrtError(f"Output {name!r} is not a float, or not a list as long as its cotangent. Leave it out.")
    if isinstance(cotangent, list):
        cotangent = jax.numpy.stack(cotangent)
    if cotangent.shape != result.shape or (cotangent.dtype.kind == "c" and result.dtype.kind != "c"):
        raise GraphrtError(
            f"The cotangent of {name!r} is {cotangent.dtype}{list(cotangent.shape)}, "
            f"but that output is {result.dtype}{list(result.shape)}."
        )
    return cotangent.astype(result.dtype)


@op(effects=True)
def save_combine(ctx: Context, *values: Host, path: str, names: tuple[str, ...]) -> tuple[Array, ...]:
    """Write `values` under `names`, as the checkpoint `path` below the run's folder."""
    from graphrt.formats.checkpoint import save_combine as save

    if len(set(names)) != len(values) or len(names) != len(values):
        raise GraphrtError(f"There are {len(values)} values, so there must be as many different names, not {names}.")
    save(dict(zip(names, values, strict=True)), _below_folder(ctx, path))
    return ()


@op(effects=True)
def load_combine(ctx: Context, *, path: str, names: tuple[str, ...]) -> tuple[np.ndarray, ...]:
    """Read the tensors `names` from the checkpoint `path` below the run's folder."""
    from graphrt.formats.checkpoint import read_checkpoint

    tensors = read_checkpoint(_below_folder(ctx, path), names)
    return tuple(tensors[name] for name in names)


def _below_folder(ctx: Context, path: str) -> Path:
    if ctx.mode != "host":
        raise NeedsValue("It reads or writes a file.")
    if ctx.folder is None:
        raise GraphrtError(f"The program wants the file {path!r}. To allow that, pass `folder=`, the place for it.")
    folder = ctx.folder.resolve()
    target = (folder / path).resolve()
    if Path(path).is_absolute() or folder not in target.parents:
        raise GraphrtError(f"The path {path!r} does not lie below the folder {folder}, so it is refused.")
    return target
