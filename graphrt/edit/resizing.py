"""Write a program for pictures of one size anew for any.

Types are inferred twice, for the export's size and for any. Where the two part, a constant stood for the size: it is
written anew from the dims that it stood for, or the op is refused.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt.edit.extents import Extent, Factors, as_grid, exported, follows_picture, regrouped, size_in_run
from graphrt.edit.graph import ModelGraph
from graphrt.edit.names import named_values
from graphrt.edit.placing import Entry, reshaped, vector
from graphrt.errors import GraphrtError
from graphrt.ir import Builder, Op, Output, Program
from graphrt.ir.facts import UNKNOWN, Fact, from_type
from graphrt.ir.graph import Graph
from graphrt.ir.inference import infer
from graphrt.ir.lanes import lanes_of
from graphrt.ir.schema import SIGNATURES, attributes_of, moved
from graphrt.ir.sizes import Size, Symbol, product
from graphrt.model import Model

SIDES = ("height", "width")
_SOME_BATCH = 3
_TO_THE_END = 2**31 - 1


class Resized(Builder):
    """`facts` hold for any size, and `old` for the export's, with `other` for each dim that was dynamic there."""

    def __init__(self, model: Model, axes: dict[str, tuple[int, int]], other: int) -> None:
        super().__init__(named_values(model.program))
        self.source = ModelGraph(model)
        self.program = program = self.source.finish()
        shapes = {
            name: [n if isinstance(n, int) else other if axis else _SOME_BATCH for axis, n in enumerate(type_.shape)]
            for name, type_ in program.inputs
            if type_.shape
        }
        self.inference = infer(program.with_shapes(shapes))
        self.old, self.facts = self.inference.facts, {name: from_type(type_) for name, type_, _ in program.params}
        self.factors: dict[Symbol, Factors] = {}
        self._symbols: dict[Any, Symbol] = {}  # Dims of one kind that are equal in the export count as equal.
        name, places = next(iter(axes.items()))
        self.picture = {side: self.old[name].shape[axis] for side, axis in zip(SIDES, places, strict=True)}
        for name, type_ in program.inputs:
            sides, fact = dict(zip(axes.get(name, ()), SIDES, strict=False)), from_type(type_)
            dims = [
                self._symbol(name, axis, sides.get(axis, "other")) if axis in sides or type(n) is not int else n
                for axis, n in enumerate(fact.shape or ())
            ]
            self.facts[name] = replace(fact, shape=fact.shape and tuple(dims))
        for op in program.ops:
            self.origin = op.origin
            self._step(op)

    def finish(self) -> Program:
        outputs = []
        for name, value, type_ in self.program.outputs:
            found = self.facts[value].shape or itertools.repeat(None)
            dims = [
                None if type(old) is int and old != new else old
                for old, new in zip(type_.shape or (), found, strict=False)
            ]
            outputs.append(Output(name, value, replace(type_, shape=type_.shape and tuple(dims))))
        return Graph(replace(self.program, ops=tuple(self._ops), outputs=tuple(outputs))).finish()

    def _add(self, op: Op) -> None:
        super()._add(op)
        results = () if op.subprograms else self.inference.results(op, [self.facts.get(name) for name in op.inputs])
        for index, name in enumerate(op.outputs):
            self.facts[name] = results[index] if index < len(results) else UNKNOWN
        self.facts.pop("", None)

    def dims(self, name: str) -> list[Factors]:
        """Those of an old value. There are none where the export's shape is not known."""
        old, new = self.old[name].shape, self.facts[name].shape
        if old is None or new is None or not all(type(n) is int for n in old):
            return []
        dims = [self.factors.get(size, (n,)) for n, size in zip(old, new, strict=True)]
        for axis, (first, *others) in enumerate(dims):
            if isinstance(first, Extent) and not others:  # Reading an earlier value's shape would keep it from fusing.
                dims[axis] = (first._replace(source=(name, axis)),)
        return dims

    def _size(self, factors: Factors) -> Size:
        if all(isinstance(n, int) for n in factors):
            return exported(factors)
        key = tuple(n if isinstance(n, int) else n[:2] for n in factors if n != 1)
        symbol = self._symbols.setdefault(key, Symbol())
        self.factors.setdefault(symbol, factors)
        return symbol

    def _symbol(self, name: str, axis: int, kind: Any, parts: tuple[Factors, ...] = ()) -> Size:
        if type(size := self.old[name].shape[axis]) is not int or not size:
            return Symbol()
        ratio = self.picture.get(kind, size) / size
        return self._size(
            (
                Extent(
                    kind, size, (name, axis), parts, int(ratio) if ratio.is_integer() else 2 ** round(math.log2(ratio))
                ),
            )
        )

    def _step(self, op: Op) -> None:
        signature, dims = SIGNATURES[op.kind], [self.dims(name) if name else [] for name in op.inputs]
        if signature.elementwise:
            self._refuse_stated_size(op)
        if (
            signature.reshapes
            and not signature.elementwise
            and any(map(follows_picture, dims[0]))
            and self._reshape(op, dims[0])
        ):
            return
        varies = any(follows_picture(factors) for each in dims for factors in each)
        new = self._resize(op, dims[0]) if op.kind == "resize" else op
        if varies:
            new = self._along_lanes(self._whole_pool(new) if signature.pools else new, dims)
        self._add(new)
        for name in filter(None, op.outputs):
            self._describe(op, name, dims)
        if varies and moved(op) == [0] and not signature.reshapes and not signature.spatial:
            self._refuse_fixed_part(op, dims[0])

    def _describe(self, op: Op, name: str, dims: list[list[Factors]]) -> None:
        """Say what each new dim of a result follows: what the same axis of the first operand does."""
        fact, old = self.facts[name], self.old[name].shape
        if old is None or fact.holder:
            return
        sizes = list((None,) * len(old) if fact.shape is None else fact.shape)
        for axis, size in enumerate(sizes):
            if type(size) is not int and size not in self.factors:
                before = [each[axis] for each in dims if len(each) == len(old)]
                if op.kind == "concat" and len(before) == len(dims) and sum(map(exported, before)) == old[axis]:
                    kind = "joined" if any(map(follows_picture, before)) else "other"
                    sizes[axis] = self._symbol(name, axis, kind, tuple(before))
                else:
                    first = before[0][0] if before and len(before[0]) == 1 else None
                    is_side = isinstance(first, Extent) and first.kind in SIDES
                    sizes[axis] = self._symbol(name, axis, first.kind if is_side else "other")  # type: ignore[union-attr]
        self.facts[name] = replace(fact, shape=tuple(sizes))

    def _reshape(self, op: Op, dims: list[Factors]) -> bool:
        (name,), stated = op.outputs, self.facts[op.inputs[-1]]
        shape = self.old[name].shape
        groups = regrouped(dims, shape) if shape is not None and all(type(n) is int for n in shape) else None
        if groups is None:
            if op.kind == "reshape" and stated.numbers is not None:
                raise refusal(op, "cuts the picture into a fixed number of parts, or it is a single cell there")
            return False
        if op.kind == "reshape" or (op.kind == "squeeze" and len(op.inputs) == 1):
            reshaped(self, op.inputs[0], [size_in_run(self, factors) for factors in groups], name)
        else:
            self._add(op)
        self.facts[name] = Fact(self.old[name].dtype, tuple(map(self._size, groups)))
        return True

    def _along_lanes(self, op: Op, dims: list[list[Factors]]) -> Op:
        """What runs beside the picture along a lane must follow it: a grid, or an entry of a shape."""
        inputs, grids = list(op.inputs), dict[int, list[Factors]]()
        for lane in lanes_of(op, [self.old.get(name) or self.facts.get(name) for name in op.inputs]):
            along = {at: dims[at][axis] for at, axis in lane.operands.items() if dims[at]}
            if not (factors := next(filter(follows_picture, along.values()), None)):
                continue
            for at in (at for at, own in along.items() if all(isinstance(n, int) for n in own) and exported(own) > 1):
                grids.setdefault(at, list(dims[at]))[lane.operands[at]] = factors
            if lane.restates:
                at, element = lane.restates
                inputs[at] = self._restated(inputs[at], {element: size_in_run(self, factors)})
        for at, wanted in grids.items():
            name = op.inputs[at]
            if not (grid := name in self.source.fixed and as_grid(self, self.source.data(name), wanted)):
                raise refusal(op, f"reads {name!r}, which was made for one size, and is no grid of cells or pixels")
            inputs[at], self.facts[grid] = grid, Fact(self.old[name].dtype, tuple(map(self._size, wanted)))
        return replace(op, inputs=tuple(inputs))

    def _restated(self, shape: str, changes: dict[int, Entry]) -> str:
        whole = self.op("cast", shape, dtype="int64")
        entries = [
            changes[at] if at in changes else n if type(n) is int else self.op("slice", whole, [at], [at + 1])
            for at, n in enumerate(self.facts[shape].elements)
        ]
        return vector(self, entries)

    def _resize(self, op: Op, dims: list[Factors]) -> Op:
        """A stated size follows an earlier map of that size, or the operand if it is a multiple. Any other stays."""
        sizes, attrs = (*op.inputs, "", "")[2], attributes_of(op)
        if not sizes or len(dims) != 4 or attrs["layout"] != "nchw" or not (entries := self.facts[sizes].elements):
            return op
        changes = {}
        for element, (axis, size) in enumerate(zip(attrs["axes"] or range(4), entries, strict=True)):
            if type(size) is int and axis % 4 >= 2:
                own, like = dims[axis], self._symbols.get(((SIDES[axis % 4 - 2], size),))
                if like or (follows_picture(own) and not size % exported(own)):
                    changes[element] = size_in_run(self, self.factors[like] if like else (*own, size // exported(own)))
        return replace(op, inputs=(*op.inputs[:2], self._restated(sizes, changes), *op.inputs[3:])) if changes else op

    def _whole_pool(self, op: Op) -> Op:
        """A window over all of the export's map was meant to cover any."""
        before, after, attrs = self.old[op.inputs[0]].shape, self.old[op.outputs[0]].shape, attributes_of(op)
        space = slice(2, None) if attrs["layout"] == "nchw" else slice(1, -1)
        covers = before and after and attrs.get("kernel") == before[space] and set(after[space]) == {1}
        if not covers or any(attrs["pads"]):
            return op
        kept: dict[str, Any] = {name: attrs[name] for name in ("layout", "p") if name in attrs}
        return Op("global_pool", op.inputs, op.outputs, {"mode": op.kind.removesuffix("_pool"), **kept}, op.origin)

    def _refuse_stated_size(self, op: Op) -> None:
        """Such as the bound that boxes are clipped to, or the factor that turns shares into pixels."""
        sides = [n for side in self.picture.values() for n in (side, side - 1, 1 / side) if side > 16]
        for numbers in self.numbers_of(op):
            if np.isclose(numbers[:, None], sides).any(1).all():
                raise refusal(op, f"reads {numbers.tolist()}, which may stand for the picture's size")

    def numbers_of(self, op: Op) -> Iterator[np.ndarray]:
        """The few stored numbers, as for a point or a box, that an elementwise op applies to what varies."""
        if self.source.fixed.issuperset(op.inputs):
            return
        if op.kind == "affine":
            yield from (np.array([number], float) for number in attributes_of(op).values())
        for name in (name for name in op.inputs if name and name in self.source.fixed):
            if product(self.old[name].shape or ()) in (1, 2, 4) and self.old[name].dtype not in ("bool", "string"):
                yield self.source.data(name).real.astype(float).ravel()

    def _refuse_fixed_part(self, op: Op, dims: list[Factors]) -> None:
        whole = {lane.operands.get(0) for lane in lanes_of(op, [self.old.get(name) for name in op.inputs])}
        if not any(follows_picture(factors) and axis not in whole for axis, factors in enumerate(dims)):
            return
        if op.kind == "slice":
            starts, ends = (self.facts[name].elements or () for name in op.inputs[1:3])
            is_fixed = any(type(n) is int and 0 <= n < _TO_THE_END for n in ends) or any(
                type(n) is int and n > 8 for n in starts
            )
        else:
            is_fixed = op.kind != "pad" and any(op.inputs[1:]) and self.source.fixed.issuperset(op.inputs[1:])
        if is_fixed:
            raise refusal(op, "takes a part of the picture at fixed places")


def refusal(op: Op, what: str) -> GraphrtError:
    return GraphrtError(f"The {op.label} {what}. Cut the model before that, or export it again with a dynamic size.")
