"""From a program for a fixed batch of several samples, derive that for one. It must keep them apart, and alike.

The batch is followed along the ops' lanes. What does not hold the samples keeps its old value, and is cut to the first
sample's part where it meets them.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphrt.edit.names import named_values
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Op, Program
from graphrt.ir.inference import Inference
from graphrt.ir.lanes import Lane, lanes_of
from graphrt.ir.schema import READ, SIGNATURES
from graphrt.ir.sizes import Size, product, quotient


class Place(NamedTuple):
    """Along `axis`, the samples take turns, `rounds` times over."""

    axis: int
    rounds: Size = 1
    offset: int = 0  # Each sample's elements, which are indices, are larger by this than they are for the one before.


class Narrowed(Builder):
    """`data` gives the elements of a value that holds no samples, or None."""

    def __init__(
        self, inference: Inference, places: Mapping[str, Place], batch: int, data: Callable[[str], np.ndarray | None]
    ) -> None:
        super().__init__(named_values(inference.program))
        self.inference, self.facts, self.places = inference, inference.facts, dict(places)
        self.batch, self.data = batch, functools.cache(data)
        self._indices = {op.inputs[1] for op in inference.program.ops if op.kind == "gather"}
        for op in inference.program.ops:
            self.origin = op.origin
            if not self._step(op):
                raise GraphrtError(f"The {op.label} mixes the samples, or treats them differently.")

    def finish(self) -> Program:
        return replace(self.inference.program, ops=tuple(self._ops))

    def _step(self, op: Op) -> bool:
        signature = SIGNATURES[op.kind]
        places = signature.places_in(READ, len(op.inputs))
        read = {at: self.places[op.inputs[at]] for at in places if op.inputs[at] in self.places}
        if not read:
            return self._on_shapes(op)
        if any(place.offset for place in read.values()):
            return op.kind == "gather" and self._look_up_own(op, read)
        if op.kind == "if":
            return 0 not in read and self._branches(op)
        if signature.reshapes:
            return read.keys() == {0} and self._reshape(op, read[0])
        for lane in lanes_of(op, [self.facts.get(name) for name in op.inputs]):
            if all(lane.operands.get(at) == place.axis for at, place in read.items()):
                return self._along(op, lane, read)
        return op.kind in ("gather", "gather_nd") and read == {0: Place(0)} and self._look_up(op)

    def _keep(self, op: Op, operands: Mapping[int, str | None], places: list[Place]) -> bool:
        self._add(replace(op, inputs=tuple(operands.get(at) or name for at, name in enumerate(op.inputs))))
        self.places.update(pair for pair in zip(op.outputs, places, strict=False) if pair[0])
        return None not in operands.values()

    def _on_shapes(self, op: Op) -> bool:
        x = op.inputs[0] if op.inputs else ""
        if x not in self.places or op.kind not in ("shape", "size"):
            return self._keep(op, {}, [])
        dims = [self.batch if axis == self.places[x].axis else 1 for axis in range(len(self.facts[x].shape))]
        factors = self.batch if op.kind == "size" else dims[op.attrs.get("start") : op.attrs.get("end")]
        dtype = self.facts[op.outputs[0]].dtype
        self.op("mul", self.op(op.kind, x, **op.attrs), self.constant(factors, dtype), name=op.outputs[0])
        return True

    def _along(self, op: Op, lane: Lane, read: dict[int, Place]) -> bool:
        rounds, *others = {place.rounds for place in read.values()}
        offset = self._offset(op, lane, read)
        operands = {
            at: self._first_part(op.inputs[at], Place(axis, rounds), offset)
            for at, axis in lane.operands.items()
            if at not in read and not (at in lane.stretches and self.facts[op.inputs[at]].shape[axis] == 1)
        }
        if lane.restates:
            operands[lane.restates[0]] = self._divided(op.inputs[lane.restates[0]], lane.restates[1])
        places = [Place(lane.result(index), rounds, offset) for index in range(len(op.outputs))]
        is_ranked = all(self.facts[name].shape is not None or self.facts[name].holder for name in op.outputs if name)
        return not others and is_ranked and self._keep(op, operands, places)

    def _offset(self, op: Op, lane: Lane, read: dict[int, Place]) -> int:
        """What an add puts between the indices of one sample and the next, to lead each into its own rows."""
        shared = lane.operands.keys() - read.keys()
        if op.kind != "add" or op.outputs[0] not in self._indices or not shared:
            return 0
        data, axis = self.data(op.inputs[min(shared)]), lane.operands[min(shared)]
        if data is None or not data.size or data.shape[axis] % self.batch:
            return 0
        first, second, *_ = (int(part.flat[0]) for part in np.split(data, self.batch, axis))
        return second - first

    def _reshape(self, op: Op, place: Place) -> bool:
        """As many elements come before a sample's first as did."""
        before, dims = (
            product((*self.facts[op.inputs[0]].shape[: place.axis], place.rounds)),
            self.facts[op.outputs[0]].shape,
        )
        for axis, size in enumerate(dims or ()):
            rounds = quotient([before], dims[:axis])
            if rounds is None or quotient([size], [rounds, self.batch]) is None:
                continue
            if all(type(n) is int for n in dims):
                shape = self.constant([*dims[:axis], size // self.batch, *dims[axis + 1 :]], "int64")
                op = (
                    op
                    if op.kind == "identity" or SIGNATURES[op.kind].elementwise
                    else Op("reshape", (op.inputs[0], shape), op.outputs, {}, op.origin)
                )
            elif op.kind == "reshape" and (entry := self.facts[op.inputs[1]].elements[axis]) != -1:
                if 0 in self.facts[op.inputs[1]].elements[place.axis : place.axis + 1] and axis != place.axis:
                    return False
                return entry is not None and self._keep(
                    op, {1: self._divided(op.inputs[1], axis)}, [Place(axis, rounds)]
                )
            return self._keep(op, {}, [Place(axis, rounds)])
        return False

    def _look_up(self, op: Op) -> bool:
        """Each sample's indices lead into its own rows, and are the first sample's but for that offset."""
        x, indices = (self.facts[name] for name in op.inputs)
        rows, data = quotient(x.shape[:1], [self.batch]), self.data(op.inputs[1])
        if any(op.attrs.values()) or type(rows) is not int or data is None or data.ndim <= (op.kind == "gather_nd"):
            return False
        step = rows * (np.arange(data.shape[-1]) == 0) if op.kind == "gather_nd" else np.array(rows)
        stays = ((data >= 0) | (step == 0)).all() and indices.shape is not None
        return stays and self._keep(op, {1: self._first_part(op.inputs[1], Place(0), step)}, [Place(0)])

    def _look_up_own(self, op: Op, read: dict[int, Place]) -> bool:
        """The same for indices that each sample computes, as a text encoder's for its last token."""
        if read.get(0) != Place(0) or 1 not in read or op.attrs.get("axis") or self.facts[op.outputs[0]].shape is None:
            return False
        rows = quotient(self.facts[op.inputs[0]].shape[:1], [self.batch])
        return rows == read[1].offset and self._keep(op, {}, [read[1]._replace(offset=0)])

    def _branches(self, op: Op) -> bool:
        attrs, places = {}, set()
        for side in ("then", "otherwise"):
            inner = self.inference.inner(op, side)
            given = dict(zip(inner.program.arguments, op.inputs[1:], strict=True))

            def data(name: str, inner: Inference = inner, given: dict[str, str] = given) -> np.ndarray | None:
                return self.data(given[name]) if name in given else inner.constant(name)

            mine = {own: self.places[name] for own, name in given.items() if name in self.places}
            branch = Narrowed(inner, mine, self.batch, data)
            attrs[side] = branch.finish()
            places.add(tuple(branch.places.get(output.value) for output in inner.program.outputs))
        self._add(replace(op, attrs=attrs))
        self.places.update(
            (name, place) for name, place in zip(op.outputs, min(places, key=str), strict=False) if name and place
        )
        return len(places) == 1 and all(
            self.facts[name].shape is not None for name in op.outputs if name in self.places
        )

    def _divided(self, shape: str, element: int) -> str:
        stated = self.facts[shape]
        divisors = [self.batch if at == element else 1 for at in range(len(stated.elements))]
        return self.op("div", shape, self.constant(divisors, stated.dtype))

    def _first_part(self, name: str, place: Place, step: np.ndarray | int = 0) -> str | None:
        """What a shared value has for the first sample, if it has the same for each, plus `step` for each before it."""
        axis, rounds, data = place.axis, place.rounds, self.data(name)
        if data is None or type(rounds) is not int or type(size := self.facts[name].shape[axis]) is not int:
            return None
        if size % (rounds * self.batch):
            return None
        positions = np.arange(size).reshape(rounds, self.batch, -1)
        first, *others = (data.take(positions[:, sample].ravel(), axis) for sample in range(self.batch))
        if not all(
            np.array_equal(part, first + step * n if np.any(step) else first) for n, part in enumerate(others, 1)
        ):
            return None
        if rounds == 1:
            return self.op("slice", name, [0], [size // self.batch], [axis])
        return self.op("gather", name, positions[:, 0].ravel(), axis=axis)
