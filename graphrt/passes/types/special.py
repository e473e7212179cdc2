"""Rules for quantisation, sampling, signals, random numbers, detection and decoding."""

from typing import Any

from graphrt.ir import DTYPES
from graphrt.ir.facts import MOST_VALUES, Fact, broadcast, dim, open_dims, rule, single, with_dim
from graphrt.ir.sizes import Size, product, quotient
from graphrt.passes.types.layers import matmul, pool
from graphrt.passes.types.rearranging import sizes_in


def _size_in(x: Fact) -> Size:
    return (sizes_in(x) or (None,))[0]


def _dequantized(scale: Fact) -> str | None:
    return "float32" if scale.dtype and DTYPES[scale.dtype].itemsize == 1 else scale.dtype


@rule()
def quantize(x: Fact, scale: Fact, zero: Fact | None, *, dtype: str | None, **_: Any) -> Fact:
    return Fact(dtype or ("uint8" if zero is None else zero.dtype), x.shape)


@rule()
def dequantize(x: Fact, scale: Fact, zero: Fact | None, *, dtype: str | None, **_: Any) -> Fact:
    return Fact(dtype or _dequantized(scale), x.shape)


@rule()
def dynamic_quantize(x: Fact) -> list[Fact]:
    return [Fact("uint8", x.shape), Fact(x.dtype, ()), Fact("uint8", ())]


@rule()
def integer_matmul(a: Fact, b: Fact, a_zero: Any, b_zero: Any, a_scale: Fact | None, b_scale: Fact | None) -> Fact:
    if a_scale is None or b_scale is None:
        return Fact("int32", matmul(a, b).shape)
    narrow = {a_scale.dtype, b_scale.dtype} <= {"float16", "bfloat16", "float32"}
    return Fact("float32" if narrow else None, matmul(a, b).shape)


@rule()
def dequantize_packed(codes: Fact, scales: Fact, zeros: Any, *, rows: int, columns: int, **_: Any) -> Fact:
    return Fact(_dequantized(scales), (rows, columns))


@rule()
def _block_matmul(x: Fact, *_: Any, rows: int, columns: int, **__: Any) -> Fact:
    return matmul(x, Fact(x.dtype, (columns, rows)))


@rule()
def _gguf_matmul(x: Fact, data: Fact, *, shape: tuple[int, ...], **_: Any) -> Fact:
    return matmul(x, Fact(x.dtype, shape[::-1]))


@rule()
def _gguf_rows(data: Fact, indices: Fact, *, shape: tuple[int, ...], **_: Any) -> Fact:
    return Fact("float32", None if indices.shape is None else (*indices.shape, shape[1]))


@rule()
def dequantize_gguf(data: Fact, *, shape: tuple[int, ...], **_: Any) -> Fact:
    return Fact("float32", shape)


@rule()
def gather_quantized(codes: Fact, indices: Fact, scales: Fact, zeros: Any, *, axis: int, bits: int, **_: Any) -> Fact:
    if codes.shape is None or codes.dtype is None or indices.shape is None:
        return Fact(_dequantized(scales))
    last = quotient((codes.shape[-1], 8), [bits]) if codes.dtype == "uint8" else codes.shape[-1]
    return Fact(_dequantized(scales), with_dim(with_dim(codes.shape, -1, last), axis, *indices.shape))


@rule()
def pack(x: Fact, *, axis: int, dtype: str, **_: Any) -> Fact:
    return Fact(dtype, with_dim(x.shape, axis, None))


@rule()
def unpack(x: Fact, count: Fact, *, axis: int, **_: Any) -> Fact:
    return Fact("uint8", with_dim(x.shape, axis, _size_in(count)))


@rule("random_uniform", "random_normal")
def random(shape: Fact, *, dtype: str, **_: Any) -> Fact:
    return Fact(dtype, sizes_in(shape))


@rule()
def random_categorical(logits: Fact, *, count: int, dtype: str, **_: Any) -> Fact:
    return Fact(dtype, with_dim(logits.shape, -1, count))


@rule()
def det(x: Fact) -> Fact:
    return Fact(x.dtype, x.shape and x.shape[:-2])


@rule()
def nll_loss(log_probs: Fact, target: Fact, weight: Any, *, reduction: str, **_: Any) -> Fact:
    return Fact(log_probs.dtype, target.shape if reduction == "none" else ())


@rule()
def count_ngrams(tokens: Fact, ngrams: Fact, **_: Any) -> Fact:
    return Fact("float32", with_dim(tokens.shape, -1, dim(ngrams, 0)))


@rule()
def nonzero(x: Fact) -> Fact:
    return Fact("int64", (None if x.shape is None else len(x.shape) or 1, None))


@rule()
def unique(x: Fact, **_: Any) -> list[Fact]:
    return [Fact("int64", (None,))] * 3


@rule()
def viterbi(emissions: Fact, transitions: Fact, lengths: Fact, **_: Any) -> tuple[Fact, Fact]:
    return Fact(emissions.dtype, (dim(emissions, 0),)), Fact("int64", (dim(emissions, 0), dim(emissions, 1)))


@rule()
def im2col(x: Fact, *, kernel: tuple[int, ...], **attrs: Any) -> Fact:
    batch, channels, *windows = pool(x, kernel=kernel, padding="explicit", rounding="floor", **attrs).shape
    return Fact(x.dtype, (batch, product((channels, *kernel)), product(windows)))


@rule()
def col2im(columns: Fact, size: Fact, kernel: Fact, **_: Any) -> Fact:
    sizes, channels = sizes_in(size), quotient([dim(columns, 1)], sizes_in(kernel) or [None])
    return Fact(columns.dtype, None if sizes is None else (dim(columns, 0), channels, *sizes))


@rule()
def max_unpool(x: Fact, indices: Fact, size: Fact | None, *, kernel: tuple[int, ...], **_: Any) -> Fact:
    if x.shape is None:
        return Fact(x.dtype)
    sizes = (size and sizes_in(size)) or open_dims(x.shape)
    return Fact(x.dtype, x.shape[:2] + sizes[2 - len(x.shape) :])


@rule()
def grid_sample(x: Fact, grid: Fact, **_: Any) -> Fact:
    return Fact(x.dtype, open_dims(x.shape) if grid.shape is None else (grid.shape[0], dim(x, 1), *grid.shape[1:-1]))


@rule()
def affine_grid(theta: Fact, size: Fact, **_: Any) -> Fact:
    sizes = sizes_in(size)
    return Fact(theta.dtype, None if sizes is None else (dim(theta, 0), *sizes[2:], dim(theta, 1)))


@rule("roi_align", "roi_pool")
def regions(x: Fact, boxes: Fact, batch: Fact, *, size: tuple[int, int], **_: Any) -> Fact:
    return Fact(x.dtype, (dim(boxes, 0), dim(x, 1), *size))


@rule()
def dft(signal: Fact, length: Fact | None, axis: Fact | None, *, inverse: bool, onesided: bool) -> Fact:
    shape = signal.shape
    if length is not None or onesided:
        at = -2 if axis is None else single(axis)
        shape = with_dim(shape, at, None) if type(at) is int else open_dims(shape)
    return Fact(signal.dtype, with_dim(shape, -1, 1 if inverse and onesided else 2))


@rule()
def stft(signal: Fact, *_: Any, **__: Any) -> Fact:
    if signal.shape is None:
        return Fact(signal.dtype)
    return Fact(signal.dtype, (*(signal.shape[:-2] or signal.shape[:1]), None, None, 2))


@rule()
def cosine_window(size: Fact, *, dtype: str, **_: Any) -> Fact:
    return Fact(dtype, (_size_in(size),))


@rule()
def mel_filters(bands: Fact, dft_length: Fact, *_: Any, dtype: str) -> Fact:
    length = _size_in(dft_length)
    return Fact(dtype, (length // 2 + 1 if type(length) is int else None, _size_in(bands)))


@rule()
def yolo_boxes(x: Fact, image_sizes: Fact, *, anchors: tuple[int, ...], classes: int, **_: Any) -> tuple[Fact, Fact]:
    count = product((len(anchors) // 2, dim(x, 2), dim(x, 3)))
    return Fact(x.dtype, (dim(x, 0), count, 4)), Fact(x.dtype, (dim(x, 0), count, classes))


@rule()
def prior_boxes(features: Fact, image: Fact, *, sizes: tuple[Any, ...], **_: Any) -> Fact:
    return Fact(features.dtype, (dim(features, 2), dim(features, 3), len(sizes), 4))


@rule("encode_boxes", "decode_boxes")
def coded_boxes(boxes: Fact, priors: Fact, variances: Fact, **_: Any) -> Fact:
    dtype = boxes.dtype if boxes.dtype == priors.dtype == variances.dtype else None
    return Fact(dtype, broadcast(broadcast(boxes.shape, priors.shape), variances.shape))


@rule()
def non_max_suppression(*_: Any, **__: Any) -> Fact:
    return Fact("int64", (None, 3))


@rule("multiclass_nms", "matrix_nms")
def detections(boxes: Fact, scores: Fact, *_: Any, **__: Any) -> list[Fact]:
    return [*[Fact("int32", (None,))] * 4, Fact(scores.dtype if scores.dtype == boxes.dtype else None, (None,))]


@rule()
def region_proposals(scores: Fact, *_: Any, **__: Any) -> list[Fact]:
    return [Fact(scores.dtype, (None, 4)), Fact(scores.dtype, (None, 1)), Fact("int32", (dim(scores, 0),))]


@rule()
def pyramid_levels(boxes: Fact, counts: Fact | None, *, levels: tuple[int, int], **_: Any) -> list[Fact]:
    count = levels[1] - levels[0] + 1
    members = [Fact("int64", (None,))] * min(count, MOST_VALUES)
    return [Fact("int32", (dim(boxes, 0), 1)), Fact("int32", (count, None)), *members]
