"""Ways to write an op of a fixed-batch model so that it takes any batch. Each adds ops, or returns False."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphrt.edit.draft import Draft
from graphrt.edit.samples import Place, Values, after_reshape
from graphrt.ir import Builder, Op
from graphrt.model import Model
from graphrt.passes.flow import data_inputs

_RECURRENT = ("rnn", "gru", "lstm")
_LENGTHS_AND_STATES = slice(5, 8)  # Of a recurrent op's operands.


class Batching(Draft):
    """A draft that knows each value for one sample (`single`), and for two at once (`double`)."""

    def __init__(self, model: Model, batch: int) -> None:
        super().__init__(model)
        self.batch = batch  # The size that the model was exported with.
        self.size = ""  # The value that holds the size of the batch in a run, as a vector of one.
        self.places: dict[str, Place] = {}
        self.single: Values = {}
        self.double: Values = {}
        self.is_static = all(isinstance(n, int) for item in model.program.inputs for n in (item.type.shape or ())[1:])

    def scaled(self, size: int) -> str:
        """A dim that had this size, and that holds the batch."""
        return self.size if size == self.batch else self.op("mul", self.size, [size // self.batch])

    def is_unmoved(self, name: str) -> bool:
        """Whether the value is the same for any batch."""
        single, double = self.single[name], self.double[name]
        return single is double or (isinstance(single, np.ndarray) and np.array_equal(single, double))


def restated(b: Batching, op: Op) -> bool:
    """Make the size of the batch a variable in an operand that states the shape of the result."""
    position = {"reshape": 1, "expand": 1, "resize": 2}.get(op.kind, len(op.inputs))
    place, shape = b.places.get(op.inputs[0]) if op.inputs else None, (*op.inputs, "")[position]
    if place is None or not shape:
        return False
    before, after, stated = b.single[op.inputs[0]].shape, b.single[op.outputs[0]].shape, b.single[shape].tolist()
    if op.kind == "reshape":
        target = after_reshape(before, place, after, b.batch)
        index = target.axis if target else -1
    elif op.kind == "expand":
        index = place.axis + len(stated) - len(before)
    else:
        axes = [axis % len(before) for axis in op.attrs.get("axes") or range(len(stated))]
        index = axes.index(place.axis) if place.axis in axes else -1
    if index < 0 or b.double[shape][index] != stated[index]:
        return False
    if (
        stated[index] < 0
        or (stated[index] == 0 and index == place.axis)
        or (op.kind == "expand" and stated[index] == 1)
    ):
        return False
    value: int | str
    if op.kind == "reshape" and -1 not in stated:
        value = -1
    elif op.kind == "reshape" and index == place.axis and before[index] == after[index] and not any(op.attrs.values()):
        value = 0
    else:
        value = b.scaled(after[index] if op.kind == "reshape" else stated[index])
    b.keep(op, {position: b.with_element(shape, index, value)})
    return True


def unchanged(b: Batching, op: Op) -> bool:
    b.keep(op)
    return True


def repeated(b: Batching, op: Op) -> bool:
    """Repeat for each sample the operands that were made for the fixed batch: a class token, or a first state."""
    batched = next((name for name in data_inputs(op) if name in b.places), None)
    if batched is None:
        return False
    place, shape = b.places[batched], b.single[batched].shape
    operands = {}
    for position, name in enumerate(op.inputs):
        if name in data_inputs(op) and name not in b.places and isinstance(value := b.single[name], np.ndarray):
            axis = place.axis + value.ndim - len(shape)
            if op.kind in _RECURRENT:
                axis = 0 if position in range(len(op.inputs))[_LENGTHS_AND_STATES] else -1
            if axis >= 0 and value.shape[axis] == shape[place.axis] == place.run and b.is_unmoved(name):
                one = b.op("slice", name, [0], [place.run // b.batch], [axis]) if b.batch > 1 else name
                counts = b.op("concat", [1] * axis, b.size, [1] * (value.ndim - axis - 1))
                operands[position] = b.op("tile", one, counts)
    b.keep(op, operands)
    return bool(operands)


def narrowed(b: Batching, op: Op) -> bool:
    """Expand one sample's part of a constant that was made for the fixed batch, to a shape that has the real one."""
    if op.kind != "expand" or not b.is_unmoved(op.inputs[0]):
        return False
    x, shape = op.inputs
    axes = [int(axis) - len(b.single[shape]) for axis in np.flatnonzero(b.single[shape] != b.double[shape])]
    if len(axes) != 1 or -axes[0] > b.single[x].ndim:
        return False
    b.keep(op, {0: b.op("slice", x, [0], [1], axes)})
    return True


def looked_up(b: Batching, op: Op) -> bool:
    """A lookup along the batch's axis, by indices made for the fixed batch. The first sample's serve for each."""
    if op.kind not in ("gather", "gather_nd") or any(op.attrs.values()) or not b.is_unmoved(op.inputs[1]):
        return False
    x, indices = op.inputs
    if b.places.get(x) != Place(0, len(b.single[x])) or not (rank := b.single[indices].ndim):
        return False
    if b.batch > 1:
        indices = b.op("slice", indices, [0], [len(b.single[indices]) // b.batch])
    if op.kind == "gather":
        rows = b.op("reshape", x, b.op("concat", b.size, [-1], b.op("shape", x, start=1)))
        b.op("flatten", b.op("gather", rows, indices, axis=1), start=0, stop=1, name=op.outputs[0])
    else:
        within = b.op("slice", indices, [1], [2**31 - 1], [-1])
        each = b.op("tile", within, b.op("concat", b.size, [1] * (rank - 1)))
        b.op("gather_nd", x, each, batch_dims=1, name=op.outputs[0])
    return True


def looped(b: Batching, op: Op) -> bool:
    """The last resort for a batch of one: run the op as it is, once for each sample."""
    names = list(dict.fromkeys(filter(None, op.inputs)))
    batched, results = [name for name in names if name in b.places], [name for name in op.outputs if name]
    if b.batch != 1 or not batched or not all(getattr(b.single[name], "ndim", 0) for name in results):
        return False
    stale = [name for name in names if name not in batched and not b.is_unmoved(name)]
    if not all(b.is_static and isinstance(b.single[name], np.ndarray) for name in stale):
        return False
    rest = [name for name in names if name not in batched + stale]
    body = Builder(names + results)
    for name in batched + rest:
        body.input(name)
    for name in stale:
        body.constant(b.single[name], name=name)
    body.origin = op.origin
    body.ops(op.kind, *(name or None for name in op.inputs), outputs=op.outputs, **op.attrs)
    for name in results:
        body.output(name, name)
    samples = [_by_sample(b, name) for name in batched]
    stacks = b.ops("scan", *samples, *rest, outputs=len(results), body=body.build(), carried=0, scanned=len(samples))
    for stack, name in zip(stacks, results, strict=True):
        b.op("flatten", stack, start=0, stop=1, name=name)
    return True


def _by_sample(b: Batching, name: str) -> str:
    """The value as [batch, *the shape that it had]."""
    (axis, run), shape = b.places[name], b.single[name].shape
    before, after = b.op("shape", name, end=axis), b.op("shape", name, start=axis + 1)
    around: Any = ([1], b.size, [-1]) if run == shape[axis] else ([-1], b.size, [run])
    apart = b.op("reshape", name, b.op("concat", before, *around, after))
    order = [axis + 1, *(n for n in range(len(shape) + 2) if n != axis + 1)]
    return b.op("flatten", b.op("transpose", apart, perm=order), start=axis + 1, stop=axis + 2)


REPAIRS: tuple[Callable[[Batching, Op], bool], ...] = (restated, unchanged, repeated, narrowed, looked_up, looped)
"""In the order in which they are tried."""
