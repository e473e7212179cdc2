"""Round a weight to 8 or 16 bits, and tell how much that alters it."""

from typing import Any, NamedTuple

import numpy as np

from graphrt.edit.quantizing.weights import Weight

TINY = 1e-30  # The scale of weights that are all zero.
SAFE_ERROR = 0.1
"""The largest `own_error` in 8 or 16 bits. Trained weights have about 0.01."""
_DEAD = 1e-15  # Weight decay leaves such shares of a row's largest weight on inputs that are of no use.


class Scaled(NamedTuple):
    """Codes, and the factors that make them floats. Each broadcasts against them."""

    codes: np.ndarray
    factors: tuple[np.ndarray, ...] = ()

    def restored(self) -> np.ndarray:
        array = self.codes.astype(np.float32)
        for factor in self.factors:
            array *= factor
        return array


def symmetric(array: np.ndarray, summed: tuple[int, ...], at_least: Any = 0.0) -> Scaled:
    """int8 codes from -127 to 127, with one scale along the axes `summed`."""
    scales = np.maximum(np.abs(array).max(summed, keepdims=True) / 127, np.maximum(at_least, TINY)).astype(np.float32)
    return Scaled(np.ascontiguousarray(np.rint(array / scales), np.int8), (scales,))


@np.errstate(over="ignore", invalid="ignore")
def in_bytes(weight: Weight) -> tuple[Scaled, float]:
    """The codes with their own error. Each output has a scale, and each input too if the error would else be large."""
    array, summed = weight.array, weight.summed
    plain = symmetric(array, summed)
    if (error := own_error(weight, plain.restored())) <= SAFE_ERROR or weight.is_table:
        return plain, error
    sizes, inputs = np.abs(array), np.ones((), np.float32)
    for _ in range(3):  # The rows' and the inputs' mean sizes, each without the other's.
        rows = np.maximum((sizes / inputs).mean(summed, keepdims=True), TINY)
        inputs = np.maximum((sizes / rows).mean(_across_inputs(weight), keepdims=True), _DEAD)
    codes, scales = symmetric(array / inputs, summed)
    evened = Scaled(codes, (*scales, inputs))
    less = own_error(weight, evened.restored())
    return (evened, less) if less < 0.75 * error else (plain, error)


@np.errstate(over="ignore")
def in_halves(weight: Weight) -> tuple[Scaled, float]:
    halves = Scaled(weight.array.astype(np.float16))
    return halves, own_error(weight, halves.restored())


def own_error(weight: Weight, restored: np.ndarray) -> float:
    """The relative error that some input could meet.

    That is the larger of two: of the weights of the worst input, which may be far larger than the others; and of the
    rows without their largest elements, which may be the fill of a mask. In a table the worst row counts.
    """
    summed, peaks = weight.summed, np.maximum(np.abs(weight.array).max(weight.summed, keepdims=True), TINY)
    sizes, errors = np.square(weight.array / peaks), np.square((restored - weight.array) / peaks)
    if not np.isfinite(errors).all():
        return np.inf
    columns = errors.sum(_across_inputs(weight)) / np.maximum(sizes.sum(_across_inputs(weight)), TINY)
    columns[sizes.max(_across_inputs(weight)) < _DEAD**2] = 0
    ordinary = sizes < 0.8
    if (fills := peaks > 1 / _DEAD).any():  # Beside such a fill, the squares of the others are 0 in float32.
        ordinary_peaks = np.abs(weight.array * ordinary).max(summed, keepdims=True)
        if (fills & (ordinary_peaks > 0) & (ordinary_peaks < peaks * _DEAD)).any():
            return 1.0
    rows = (errors * ordinary).sum(summed) / np.maximum((sizes * ordinary).sum(summed), TINY)
    return float(np.sqrt(max(columns.max(), rows.max() if weight.is_table else rows.mean())))


def scales_without_saturation(rows: np.ndarray) -> np.ndarray:
    """For each row of a product's weights, a scale under which the codes of two neighbours add up to at most 128.

    An x86 CPU without VNNI adds the products of two neighbours in 16 bits, and onnxruntime lets that sum saturate.
    """
    pairs = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)]).reshape(len(rows), -1, 2)
    return np.abs(pairs[..., 0] + pairs[..., 1]).max(-1) / 127


class Steps(NamedTuple):
    """How an activation becomes uint8 codes."""

    scale: np.ndarray
    zero: np.ndarray

    @staticmethod
    def covering(low: float, high: float) -> "Steps":
        """The steps for this range, and 0."""
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        scale = (high - low) / 255 if high - low > TINY else 1.0
        return Steps(np.array(scale, np.float32), np.array(round(-low / scale), np.uint8))

    def rounded(self, x: np.ndarray) -> np.ndarray:
        zero = int(self.zero)
        return np.clip(np.rint(x / self.scale), -zero, 255 - zero) * self.scale


def _across_inputs(weight: Weight) -> tuple[int, ...]:
    """Every axis but that of the inputs."""
    return tuple(axis for axis in range(weight.array.ndim) if axis != weight.summed[0])
