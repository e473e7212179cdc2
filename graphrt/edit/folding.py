"""Fold the bias and the batch norm that follow a convolution into it, so that its result is rounded only once."""

import numpy as np

from graphrt.edit.draft import Draft
from graphrt.ir import Op
from graphrt.ir.schema import attributes_of
from graphrt.model import Model


def with_folded_convolutions(model: Model) -> Model:
    draft = Draft(model)
    gone: set[int] = set()
    for op in draft.flow.program.ops:
        draft.origin = op.origin
        is_plain = op.kind == "conv" and op.attrs.get("layout") != "nhwc"
        if is_plain and draft.flow.fixed.issuperset(filter(None, op.inputs[1:])):
            gone.update(map(id, _fold(draft, op)))
        elif id(op) not in gone:
            draft.keep(op)
    return draft.finish()


def _fold(draft: Draft, conv: Op) -> list[Op]:
    """Add the convolution, and return the ops whose work it has taken over."""
    kernel, bias_name = draft.data(conv.inputs[1]), (*conv.inputs, "")[2]
    scale = np.ones(len(kernel))
    shift = draft.data(bias_name).astype(np.float64) if bias_name else np.zeros(len(kernel))
    value, folded = conv.outputs[0], []
    while op := draft.flow.only_reader(value, "identity", "add", "mul", "batch_norm"):
        if (step := _per_channel(draft, op, value, kernel.shape)) is None:
            break
        scale, shift = scale * step[0], shift * step[0] + step[1]
        value = op.outputs[0]
        folded.append(op)
    if not folded:
        draft.keep(conv)
        return []
    stem, scaled = draft.root(conv.inputs[1]), kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
    weight = draft.store(f"{stem}_folded", scaled.astype(kernel.dtype), trainable=True)
    bias = draft.store(f"{stem}_bias", shift.astype(kernel.dtype), trainable=True)
    draft.op("conv", conv.inputs[0], weight, bias, name=value, **conv.attrs)
    return folded


def _per_channel(draft: Draft, op: Op, value: str, kernel: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the addend by which `op` changes each channel of `value`, if that is all it does."""
    others = [name for name in op.inputs if name != value]
    if not draft.flow.fixed.issuperset(others) or op.attrs.get("layout") == "nhwc" or op.attrs.get("dropout"):
        return None
    arrays, one, zero = [draft.data(name).astype(np.float64) for name in others], np.ones(()), np.zeros(())
    if op.kind == "identity":
        return one, zero
    if op.kind == "batch_norm":
        scale, bias, mean, variance = arrays
        factor = scale / np.sqrt(variance + attributes_of(op)["epsilon"])
        return (factor, bias - mean * factor) if factor.shape == kernel[:1] else None
    (array,), axis = arrays, attributes_of(op)["axis"]
    channel = 1 - (axis if axis >= 0 and array.ndim < len(kernel) else len(kernel) - array.ndim)
    on_channels = 0 <= channel < array.ndim and array.shape[channel] == array.size == kernel[0]
    if array.ndim > len(kernel) or not (on_channels or array.size == 1):
        return None
    return (array.ravel(), zero) if op.kind == "mul" else (one, array.ravel())
