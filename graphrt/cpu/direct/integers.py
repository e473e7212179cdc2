"""Products and convolutions of 8-bit integers, each with the scaling of its sums and the steps after that."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphrt.cpu.direct.binding import LATER, Absorbing, Call, Operand, flat, is_float32, packing, with_constants
from graphrt.cpu.direct.chains import RUNNING, Step, steps_of
from graphrt.cpu.direct.endings import ending_of, geometry_of
from graphrt.kernels.table import ANY, native_kernel
from graphrt.native import kernels


class Link(NamedTuple):
    """An op after a product."""

    kind: str
    operands: Sequence[Operand]
    attrs: Mapping[str, Any]


def bind_integer_product(
    kind: str, operands: Sequence[Operand], attrs: Mapping[str, Any], links: Sequence[Link]
) -> Call | None:
    x, w, x_zero, w_zero, *rest = (*operands, None, None, None, None)[:6]
    is_conv = kind == "integer_conv"
    if not is_conv and any(scale is not None for scale in rest):
        return None

    def bind(w: np.ndarray, w_zero: np.ndarray | None, bias: np.ndarray | None) -> Call:
        if is_conv:
            grouped, geometry = geometry_of(w, attrs)
        elif w.ndim == 2:
            grouped, geometry = geometry_of(w.T[:, :, None], {})
        else:
            raise ValueError("The weights are not one matrix.")
        channels, later = len(grouped) * grouped.shape[1], list(links)
        if bias is None and later and later[0].kind == "add" and not is_conv:
            bias = _bias(*later.pop(0).operands, **links[0].attrs)
        ending: Any = None, None, None
        if later:
            steps = _scaling(later[0], channels, is_conv) + [step for link in later[1:] for step in steps_of(*link)]
            ending = ending_of(steps, None, channels, w.ndim if is_conv else None)
        zeros = None if w_zero is None else _per_output(w_zero, channels, w.dtype)
        layer = kernels.Int8Layer(
            geometry, grouped, zeros, None if bias is None else _per_output(bias, channels, np.int32), *ending
        )
        return with_constants(layer.convolve if is_conv else layer.multiply, [LATER, x_zero])

    weights = [w, w_zero, rest[0]]
    if any(operand is LATER for operand in weights[1:]) and x_zero is LATER:
        return None  # The operands would come in another order.
    return packing(bind, x, weights)


def _per_output(values: np.ndarray, channels: int, dtype: Any) -> np.ndarray | None:
    if values.dtype != dtype or values.ndim > 1:
        raise ValueError("Expected one integer, or one for each output.")
    return flat(np.broadcast_to(values.astype(np.int32), channels))


def _bias(sums: Operand, bias: Operand, axis: int) -> np.ndarray:
    if sums is not RUNNING or not isinstance(bias, np.ndarray) or axis != -1:
        raise ValueError("What is added to the sums is not a bias.")
    return bias


def _scaling(link: Link, channels: int, is_conv: bool) -> list[Step]:
    """The steps of the op that makes the sums floats."""
    if link.kind == "cast" and link.attrs["dtype"] == "float32":
        return []
    scale: Any
    _, scale, zero = (*link.operands, None, None)[:3]
    if link.kind != "dequantize" or link.attrs["block_size"] or link.attrs["dtype"] not in (None, "float32"):
        raise ValueError("The sums do not become float32.")
    along = scale.shape == (channels,) and link.attrs["axis"] == (1 if is_conv else -1)
    if not (is_float32(scale) and (along or scale.size == 1)) or not (
        zero is None or (zero.size == 1 and not zero.any())
    ):
        raise ValueError("The sums have neither one scale nor one for each output.")
    return [Step("mul", axis=1 if is_conv else -1, operand=scale.reshape(-1))]


def _register(kind: str) -> None:
    def integer_product(*operands: Operand, **attrs: Any) -> Absorbing | None:
        call = bind_integer_product(kind, operands, attrs, ())
        return None if call is None else Absorbing(call)

    native_kernel(kind, ANY)(integer_product)


_register("integer_matmul")
_register("integer_conv")


@native_kernel("dynamic_quantize")
def dynamic_quantize(x: Operand) -> Call:
    return kernels.dynamic_quantize
