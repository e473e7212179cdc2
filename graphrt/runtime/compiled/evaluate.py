"""Evaluate one op: fold it on the host if its operands are constants, or else call its kernel."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from graphrt.cpu.direct import LATER
from graphrt.errors import GraphrtError
from graphrt.ir import Op
from graphrt.ir.schema import SIGNATURES, Role, Signature, attributes_of
from graphrt.ir.strings import holds_text
from graphrt.kernels.arrays import on_numpy
from graphrt.kernels.base import FOLD_LIMIT, Context, NeedsValue, Value
from graphrt.kernels.checks import CHECKS
from graphrt.kernels.folding import fold, surely_small
from graphrt.kernels.operands import on_device
from graphrt.kernels.table import KERNELS, Kernel
from graphrt.runtime.dispatch import as_result, failure, kernels_for, key_of, native_for


def evaluate(op: Op, args: Sequence[Value], ctx: Context, targets: Sequence[str], decisive: bool) -> list[Value]:
    """The op's results. NumPy arrays are constants; `decisive` says that a shape may depend on a result."""
    if (checks := CHECKS.get()) is not None:
        checks.where = op.label
    try:
        results = _evaluate(op, args, ctx, targets, decisive)
        results = list(results) if isinstance(results, tuple) else [results]
        if len(results) < len(op.outputs):
            raise GraphrtError(f"It lists {len(op.outputs)} results, but its kernel gave {len(results)}.")
    except NeedsValue as error:
        raise NeedsValue(f"{op.label}: {error}") from None
    except Exception as error:
        if isinstance(error, FloatingPointError) and (jax.debug_nans.value or jax.debug_infs.value):
            raise FloatingPointError(f"{op.label}: {error}") from error
        raise failure(op, args, error) from error
    return list(map(as_result, results))


def is_constant(value: Value) -> bool:
    if isinstance(value, list):
        return all(map(is_constant, value))
    return value is None or isinstance(value, np.ndarray | dict)


def _evaluate(op: Op, args: Sequence[Value], ctx: Context, targets: Sequence[str], decisive: bool) -> Any:
    signature, attrs = SIGNATURES[op.kind], attributes_of(op)
    roles = signature.roles(len(args))
    kernels = kernels_for(op, args, targets)
    args = [_data(name, arg, role, ctx) for name, arg, role in zip(op.inputs, args, roles, strict=True)]
    if attrs.get("dtype") == "string" or any(map(holds_text, args)):
        if signature.context and ctx.mode == "segment":
            raise NeedsValue("Strings are worked on by the host.")
        if not signature.context:
            return _on_host(op, args, roles, ctx, kernels)

    if set(roles) == {"host"} and kernels and kernels[0].builtin:  # Such as suppression, whatever the device.
        native = native_for(op, [LATER] * len(args))
        if native and (result := native(*args)) is not NotImplemented:
            return result

    def call(args: Sequence[Value]) -> Any:
        if signature.context:  # Constants stay constants, so that they fold inside sub-programs.
            args = [ctx, *args]
        else:
            args = [on_device(arg) if role == "array" else arg for arg, role in zip(args, roles, strict=True)]
        for kernel in kernels:
            if (result := kernel(args, attrs)) is not NotImplemented:
                return result
        raise GraphrtError(
            f"It has no kernel for {key_of(op, args, targets[0])}. "
            f"Registered: {', '.join(map(str, KERNELS[op.kind])) or 'none'}. "
            f"Cast the operand, or add one with @graphrt.kernel({op.kind!r}, target={targets[0]!r})."
        )

    if not _foldable(signature, args, roles):
        return call(args)
    in_numpy = signature.folds and all(kernel.builtin for kernel in kernels)
    if not (in_numpy or decisive):
        return call(args)
    if not (in_numpy and surely_small(op.kind, args, attrs, FOLD_LIMIT)):
        with jax.enable_x64(True):
            shapes = jax.eval_shape(lambda: call(args))
        if any(leaf.size > FOLD_LIMIT for leaf in jax.tree.leaves(shapes)):
            return call(args)
    if in_numpy:
        return fold(op.kind, args, attrs)
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return jax.tree.map(np.asarray, call(args))


def _on_host(op: Op, args: Sequence[Value], roles: Sequence[Role], ctx: Context, kernels: list[Kernel]) -> Any:
    """An op on strings, which only NumPy can hold. A user's kernel gets them as they are."""
    args = [
        jax.tree.map(lambda leaf, name=name: _data(name, leaf, "host", ctx), arg) if role == "array" else arg
        for name, arg, role in zip(op.inputs, args, roles, strict=True)
    ]
    for kernel in kernels:
        with on_numpy() if kernel.builtin else nullcontext():
            if (result := kernel(args, attributes_of(op))) is not NotImplemented:
                return result
    raise GraphrtError("It has no kernel for strings.")


def _data(name: str, arg: Value, role: Role, ctx: Context) -> Value:
    if arg is None or role not in ("static", "host"):
        return arg
    if (known := ctx.known(arg)) is None:
        raise NeedsValue(f"The data of {name!r} decides a shape, or is needed on the host.")
    if role == "static" and known.size > FOLD_LIMIT:
        raise GraphrtError(f"{name!r} decides a shape, so it may hold at most {FOLD_LIMIT:,} numbers.")
    return known


def _foldable(signature: Signature, args: Sequence[Value], roles: Sequence[Role]) -> bool:
    if signature.context or signature.effects:
        return False
    read = [arg for arg, role in zip(args, roles, strict=True) if role != "shaped"]
    return is_constant(read) and sum(leaf.size for leaf in jax.tree.leaves(read)) <= FOLD_LIMIT
