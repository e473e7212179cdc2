"""Fourier transforms and frames."""

from collections.abc import Sequence
from typing import Literal

from graphrt.convert.paddle.builder import BlockBuilder, Var
from graphrt.convert.paddle.lowerings.arithmetic import as_complex, as_real
from graphrt.convert.paddle.lowerings.create import count_to
from graphrt.convert.paddle.registry import lowers

Normalization = Literal["backward", "forward", "ortho"]
_OPPOSITES: dict[str, Normalization] = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _transform(s: BlockBuilder, pairs: Var, axes: Sequence[int], forward: bool) -> Var:
    """Transform (real, imaginary) pairs along each of `axes`."""
    for axis in axes:
        pairs = s.op("dft", pairs, None, axis, inverse=not forward)
    return pairs


def _normalized(s: BlockBuilder, y: Var, signal: Var, axes: Sequence[int], normalization: str, forward: bool) -> Var:
    """`y` was divided by the size of the signal only if the transform was an inverse one."""
    power = {"backward": 0, "ortho": 0.5, "forward": 1}[normalization] * (-1 if forward else 1)
    size = s.op("cast_like", s.op("reduce_prod", s.op("gather", s.dims(signal), list(axes))), y)
    return s.op("mul", y, s.math("pow", size, power)) if power else y


@lowers("fft_c2c", "fft_c2c")
def fft_c2c(s: BlockBuilder, x: Var, *, axes: Sequence[int], normalization: Normalization, forward: bool) -> Var:
    axes = [axis % s.rank(x) for axis in axes]
    return as_complex(s, _normalized(s, _transform(s, as_real(s, x), axes, forward), x, axes, normalization, forward))


@lowers("fft_r2c", "fft_r2c")
def fft_r2c(
    s: BlockBuilder, x: Var, *, axes: Sequence[int], normalization: Normalization, forward: bool, onesided: bool
) -> Var:
    axes = [axis % s.rank(x) for axis in axes]
    pairs = _normalized(s, _transform(s, as_real(s, x), axes, forward), x, axes, normalization, forward)
    if onesided:
        pairs = s.op("slice", pairs, [0], s.math("add", s.math("div", s.dim(x, axes[-1]), 2), 1), axes[-1:])
    return as_complex(s, pairs)


@lowers("fft_c2r", "fft_c2r")
def fft_c2r(
    s: BlockBuilder,
    x: Var,
    *,
    axes: Sequence[int],
    normalization: Normalization,
    forward: bool,
    last_dim_size: int = 0,
) -> Var:
    """The forward transform of a Hermitian signal is the inverse one of its conjugate, but for the scale."""
    axes = [axis % s.rank(x) for axis in axes]
    if forward:
        x, normalization = s.op("conj", x), _OPPOSITES[normalization]
    pairs = _transform(s, as_real(s, x), axes[:-1], forward=False)
    y = s.op("squeeze", s.op("dft", pairs, last_dim_size or None, axes[-1], inverse=True, onesided=True), [-1])
    return _normalized(s, y, y, axes, normalization, forward=False)


@lowers("frame", "frame")
def frame(s: BlockBuilder, x: Var, *, frame_length: int, hop_length: int, axis: Literal[0, -1] = -1) -> Var:
    """The last axis becomes [frame_length, frames], or the first [frames, frame_length]."""
    starts = s.op("range", 0, s.math("sub", s.dim(x, axis), frame_length - 1), hop_length)
    places = s.op("add", s.reshape(starts, -1, 1), count_to(s, s.constant(frame_length)))
    return s.op("gather", x, s.op("transpose", places) if axis else places, axis=axis)


@lowers("overlap_add", "overlap_add")
def overlap_add(s: BlockBuilder, x: Var, *, hop_length: int, axis: Literal[0, -1] = -1) -> Var:
    """Add up what `frame` would give."""
    frames = s.op("transpose", x, perm=[s.rank(x) - 1, s.rank(x) - 2, *range(s.rank(x) - 2)]) if axis else x
    count, width = s.dim(frames, 0), s.dim(frames, 1)
    places = s.op("add", s.reshape(s.math("mul", count_to(s, count), hop_length), -1, 1), count_to(s, width))
    length = s.op("add", s.math("mul", s.math("sub", count, 1), hop_length), width)
    zeros = s.op("expand", s.like(0, x), s.vector(length, s.dims(frames, 2)))
    sums = s.op("scatter_nd", zeros, s.op("unsqueeze", places, [-1]), frames, reduction="add")
    return s.op("move_axis", sums, source=0, destination=-1) if axis else sums


@lowers("stft", "stft(X, Window)")
def stft(s: BlockBuilder, x: Var, window: Var, *, n_fft: int, hop_length: int, normalized: bool, onesided: bool) -> Var:
    pairs = s.op("stft", x, hop_length, window, n_fft, onesided=onesided)
    pairs = s.op("affine", pairs, scale=n_fft**-0.5) if normalized else pairs
    return as_complex(s, s.op("transpose", pairs, perm=[0, 2, 1, 3]))
