"""Round a weight to 8 or 16 bits, and tell how much that alters it."""

from typing import Any, NamedTuple

import numpy as np

from graphrt.edit.quantizing.weights import Weight, is_convolution

TINY = 1e-30  # The scale of weights that are all zero.
SAFE_ERROR = 0.1
"""The largest `own_error` in 8 or 16 bits. Trained weights have about 0.01."""
_WORTHWHILE = 0.75  # Of the error without scales for the inputs.
_LEAST_FILL = 20
_DEAD = 1e-12  # Weight decay leaves such shares of a row's largest weight on inputs that are of no use.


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


def _balanced(kernel: np.ndarray, summed: tuple[int, ...]) -> Scaled:
    """`symmetric`, but the closest calls go the other way until each output's errors cancel.

    The channels after an activation tend to share a mean, which then adds no error.
    """
    codes, (scales,) = symmetric(kernel, summed)
    (outputs,) = set(range(kernel.ndim)) - set(summed)
    errors = np.moveaxis(kernel / scales - codes, outputs, 0)
    rows = errors.reshape(len(errors), -1)
    excess = np.rint(rows.sum(1, keepdims=True))
    turned = np.sign(excess) * (np.argsort(np.argsort(-rows * np.sign(excess), 1), 1) < np.abs(excess))
    codes = np.clip(codes + np.moveaxis(turned.reshape(errors.shape), 0, outputs), -127, 127)
    return Scaled(np.ascontiguousarray(codes, np.int8), (scales,))


@np.errstate(over="ignore", invalid="ignore")
def in_bytes(weight: Weight) -> tuple[Scaled, float]:
    """The codes with their own error. Each output has a scale, and each input too if that lessens the error much.

    A matrix gets those only in need, since products read it fastest without.
    """
    array, summed = weight.array, weight.summed
    rounded = _balanced if is_convolution(weight.uses[0]) else symmetric
    plain = rounded(array, summed)
    error = own_error(weight, plain.restored())
    if weight.is_table or (error <= SAFE_ERROR and array.ndim == 2):
        return plain, error
    best, sizes, across = (plain, error), np.abs(array), _across_inputs(weight)
    # Within the rows' own ranges no step gets coarser. Only if that fails do the inputs set the rows' ranges.
    for first in (np.ones((), np.float32), np.maximum(sizes.max(across, keepdims=True), _DEAD)):
        rows = _floored((sizes / first).max(summed, keepdims=True))
        inputs = np.maximum((sizes / rows).max(across, keepdims=True), _DEAD * 1e-3 * min(first.max(), 1))
        codes, scales = rounded(array / inputs, summed)
        if (less := own_error(weight, (evened := Scaled(codes, (*scales, inputs))).restored())) < _WORTHWHILE * best[1]:
            best = evened, less
        if best[1] <= SAFE_ERROR:
            break
    return best


@np.errstate(over="ignore")
def in_halves(weight: Weight) -> tuple[Scaled, float]:
    halves = Scaled(weight.array.astype(np.float16))
    return halves, own_error(weight, halves.restored())


@np.errstate(over="ignore", invalid="ignore")
def own_error(weight: Weight, restored: np.ndarray) -> float:
    """The relative error that some input could meet.

    That is the larger of two: of the weights of the worst input, which may be far larger than the others; and of the
    rest of a row that has the fill of a mask. Any row of a table may have one.
    """
    array, summed, across = weight.array, weight.summed, _across_inputs(weight)
    if not np.isfinite(misses := restored - array).all():
        return np.inf
    peaks = np.abs(array).max(summed, keepdims=True)
    sizes, errors = (np.square(x / _floored(peaks)) for x in (array, misses))
    columns = (errors.sum(across) / np.maximum(sizes.sum(across), TINY))[sizes.max(across) > _DEAD**2]
    worst = columns.max(initial=0)
    if (filled := peaks >= (0 if weight.is_table else _LEAST_FILL)).any():
        rest = filled & (np.abs(array) < 0.9 * peaks)
        sizes, errors = (np.square(np.where(rest, x, 0)).sum(summed) for x in (array, misses))
        rows = errors / np.maximum(sizes, TINY)
        worst = max(worst, rows.max() if weight.is_table else rows.mean())
    return float(np.sqrt(worst)) if np.isfinite(worst) else np.inf


def _floored(sizes: np.ndarray) -> np.ndarray:
    """The sizes of the rows, among which one that has died in training counts for little."""
    return np.maximum(sizes, max(float(np.quantile(sizes, 0.9)) * 1e-3, TINY))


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
