"""Elementwise ops as the steps of a native chain."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.cpu.direct.binding import LATER, Absorbing, Operand, is_float32
from graphrt.cpu.emitted.epilogue import STEPS, STEPS_WITH_CONSTANTS
from graphrt.kernels.table import ANY, native_kernel
from graphrt.native import kernels

RUNNING: Any = object()
"""In place of the operand that is the chain's value so far."""
_TYPES = ("float32", "uint8", "int8")
_REVERSED = {"sub": "sub_from", "div": "div_into"}


class Step(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0
    axis: int = -1  # Where the operand's dims start; -1 aligns the ends.
    operand: np.ndarray | None = None  # None if there is none, or if it comes with each run.


def steps_of(kind: str, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> list[Step]:
    """Raises ValueError if the op cannot be a step."""
    if len(operands) == 2 and kind in STEPS - STEPS_WITH_CONSTANTS:
        return [_binary(kind, operands[0], operands[1], attrs.get("axis", -1))]
    if kind == "_add_codes":
        if operands[0] is not RUNNING or operands[1] is RUNNING:
            raise ValueError("The codes are not the second operand.")
        return [_with_codes("add", *operands[2:])._replace(operand=None if operands[1] is LATER else operands[1])]
    if operands[0] is not RUNNING or any(operand is LATER or operand is RUNNING for operand in operands[1:]):
        raise ValueError(f"Only the first operand of {kind} may vary.")
    if kind not in STEPS:
        from graphrt.cpu.emitted.formulas import formula_of

        if (number := formula_of(kind, attrs)) is None:
            raise ValueError(f"{kind} is not a step.")
        return [Step("formula", number)]
    if kind == "batch_norm":
        return _batch_norm(*operands[1:], **attrs)
    if kind in ("quantize", "dequantize"):
        return [_quantization(kind, operands[1:], attrs)]
    if kind == "clip":
        low, high = (*operands[1:], None, None)[:2]
        return [Step("clip", _bound(low, -math.inf), _bound(high, math.inf))]
    if kind == "pow":
        if operands[1].item() != 2 or operands[1].ndim:
            raise ValueError("Only a square is a step.")
        return [Step("square")]
    if kind == "affine":
        return [Step("affine", attrs["scale"], attrs["shift"] or -0.0)]
    return [Step("gelu_tanh" if attrs.get("approximate") else kind, attrs.get("alpha", 0), attrs.get("beta", 0))]


def chain_of(steps: Sequence[Step], least_rank: int = 0, after_product: bool = False) -> Any:
    """A scaling by one number, and a shift after it, become one step."""
    merged: list[Step] = []
    for step in steps:
        if step.name in ("add", "mul") and step.operand is not None and step.operand.size == 1 and step.axis == -1:
            least_rank, number = max(least_rank, step.operand.ndim), step.operand.item()
            step = Step("affine", 1.0, number) if step.name == "add" else Step("affine", number, -0.0)
        if merged and merged[-1].name == step.name == "affine" and merged[-1].beta == 0 and step.alpha == 1:
            step = merged.pop()._replace(beta=step.beta)
        merged.append(step)
    first, last = _types(merged)
    if after_product and first != "float32":
        raise ValueError("A product gives no codes.")
    merged = [step._replace(name="from_codes") if step.name.startswith("from_") else step for step in merged]
    return kernels.Chain(merged, least_rank, _TYPES.index(first), _TYPES.index(last))


def _types(steps: Sequence[Step]) -> tuple[str, str]:
    """The dtypes that a chain takes and gives. Each step must take what the one before it gives."""
    takes = [step.name.removeprefix("from_") if step.name.startswith("from_") else "float32" for step in steps]
    gives = [step.name.removeprefix("to_") if step.name.startswith("to_") else "float32" for step in steps]
    if takes[1:] != gives[:-1]:
        raise ValueError("A step is given another dtype than it takes.")
    return (*takes, "float32")[0], ("float32", *gives)[-1]


def start_chain(kind: str, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> list[Step]:
    """The steps of an op whose first operand that varies is the chain's input."""
    first = [operand is LATER for operand in operands].index(True)
    return steps_of(kind, [RUNNING if index == first else operand for index, operand in enumerate(operands)], attrs)


def _binary(kind: str, x: Operand, y: Operand, axis: int) -> Step:
    if x is y and x is RUNNING and kind == "mul":
        return Step("square")
    other = y if x is RUNNING else x
    if not (other is LATER or is_float32(other)) or (x is not RUNNING and kind == "prelu"):
        raise ValueError("The other operand is not float32.")
    return Step(kind if x is RUNNING else _REVERSED.get(kind, kind), 0, 0, axis, None if other is LATER else other)


def _quantization(kind: str, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> Step:
    scale, zero = (*operands, None)[:2]
    if kind == "dequantize" and attrs["dtype"] in (None, "float32"):
        return _with_codes("from", scale, np.uint8(0) if zero is None else zero)
    zero = np.zeros((), attrs["dtype"] or "uint8") if zero is None else zero
    if (
        kind == "dequantize"
        or attrs["precision"] not in (None, "float32")
        or attrs["dtype"] not in (None, zero.dtype.name)
    ):
        raise ValueError("It is not computed in float32.")
    return _with_codes("to", scale, zero)


def _with_codes(name: str, scale: Operand, zero: Operand) -> Step:
    if not is_float32(scale) or zero is LATER or zero.dtype.name not in _TYPES[1:]:
        raise ValueError("The codes do not have 8 bits, and one fixed scale.")
    return Step(f"{name}_{zero.dtype.name}", scale.item(), zero.item())


def _bound(operand: Operand, default: float) -> float:
    return default if operand is None else float(operand.astype(np.float32).item())


def _batch_norm(scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float, layout: str) -> list[Step]:
    if not all(item is None or (is_float32(item) and item.ndim == 1) for item in (scale, bias, mean, variance)):
        raise ValueError("The statistics are not float32 vectors.")
    factor, axis = 1 / np.sqrt(variance + np.float32(epsilon)), 1 if layout == "nchw" else -1
    terms = ("add", -mean), ("mul", factor if scale is None else factor * scale), ("add", bias)
    return [Step(name, 0, 0, axis, operand) for name, operand in terms if operand is not None]


def _register(kind: str) -> None:
    def chain(*operands: Operand, **attrs: Any) -> Absorbing:
        return Absorbing(chain_of(start_chain(kind, operands, attrs)).run)

    native_kernel(kind, ANY if kind == "dequantize" else "float32")(chain)


for _kind in sorted(STEPS):
    _register(_kind)
