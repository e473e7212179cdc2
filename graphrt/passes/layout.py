"""Keep activations channels-last from one convolution to the next."""

from collections.abc import Collection
from dataclasses import replace

from graphrt.ir import Op, Program
from graphrt.ir.schema import attributes_of
from graphrt.passes.kinds import BINARY, ELEMENTWISE, REDUCTIONS, SPATIAL
from graphrt.passes.rewrite import Rewrite

_CODES = ("quantize", "dequantize")


def keep_channels_last(program: Program, opaque: Collection[str]) -> Program:
    """Move each `_channels_first` down, past the ops that commute with it, until it meets a `_channels_last`.

    Every old value stays defined, as `_channels_first` of its twin. Those that nothing reads are pruned later.
    """
    layout = _Layout(program, opaque)
    for op in program.ops:
        layout.origin = op.origin
        layout.visit(op)
    return layout.finish()


class _Layout(Rewrite):
    def __init__(self, program: Program, opaque: Collection[str]) -> None:
        super().__init__(program, opaque)
        self.twins: dict[str, str] = {}  # A value -> the same value with its channels last.
        self.ranks = {param.name: len(param.type.shape or ()) for param in program.params}

    def visit(self, op: Op) -> None:
        if op.kind in self.opaque or not op.outputs or not all(op.outputs):
            return self.keep(op)
        result = op.outputs[0]
        if (rank := self._rank(op)) is not None:
            self.ranks.update(dict.fromkeys(op.outputs, rank))
        if op.kind == "_channels_first":
            self.twins[result] = op.inputs[0]
        elif op.kind == "_channels_last" and op.inputs[0] in self.twins:
            self.alias[result] = self.twins[op.inputs[0]]
            return None
        elif op.kind == "cast_like" and op.inputs[1] in self.twins:  # Only its dtype is read.
            op = replace(op, inputs=(op.inputs[0], self.twins[op.inputs[1]]))
        elif rank is not None and any(name in self.twins for name in op.inputs) and (twins := self._move(op, rank)):
            for name, twin in zip(op.outputs, twins, strict=True):
                self.twins[name] = twin
                self.keep(Op("_channels_first", (twin,), (name,), {}, op.origin))
            return None
        return self.keep(op)

    def _rank(self, op: Op) -> int | None:
        """The rank of the op's results, where that does not depend on the inputs."""
        kind, ranks = op.kind, [self.ranks.get(name) for name in op.inputs if name]
        if kind == "constant":
            return len(op.attrs["value"].shape)
        if kind == "_channels_first":
            return op.attrs.get("rank")
        if kind == "transpose" and op.attrs.get("perm"):
            return len(op.attrs["perm"])
        if kind == "reshape" and (shape := self.constant(op.inputs[1])) is not None:
            return shape.size
        if kind == "unsqueeze" and (axes := self.constant(op.inputs[1])) is not None and ranks[0] is not None:
            return ranks[0] + axes.size
        if (
            kind in SPATIAL
            or kind in ("cast_like", "split", "pad", *_CODES)
            or (kind in REDUCTIONS and op.attrs.get("keepdims"))
        ):
            return ranks[0]
        if (kind in ELEMENTWISE or kind == "concat") and None not in ranks:
            return max(filter(None, ranks), default=0)
        return None

    def _move(self, op: Op, rank: int) -> tuple[str, ...] | None:
        """Add the op's channels-last form, if it has one."""
        kind, attrs, (first, *rest) = op.kind, attributes_of(op), op.inputs
        count, order = len(op.outputs), (0, rank - 1, *range(1, rank - 1))  # Where each old axis is now.
        if kind in ELEMENTWISE:
            axis = attrs.get("axis", -1)
            if axis not in (-1, 0) and all(self.ranks[name] == rank for name in op.inputs):
                return None  # Such an axis may shift one of two operands of equal rank.
            operands = [self._broadcast_operand(name, rank, axis) for name in op.inputs]
            if None in operands:
                return None
            return self.add_many(kind, count, *operands, **({} if kind in BINARY else op.attrs))  # type: ignore[arg-type]
        if kind == "concat" and -rank <= attrs["axis"] < rank and all(self.ranks[name] == rank for name in op.inputs):
            parts = [self.twins.get(name) or self.add("_channels_last", name) for name in op.inputs]
            return self.add_many(kind, count, *parts, axis=order[attrs["axis"]])
        if first not in self.twins:
            return None
        x = self.twins[first]
        if kind in _CODES and not attrs["block_size"] and -rank <= attrs["axis"] < rank:
            if any(self.ranks.get(name, 2) > 1 for name in rest if name):
                return None
            return self.add_many(kind, count, x, *rest, **{**op.attrs, "axis": order[attrs["axis"]]})
        if kind in SPATIAL and op.attrs.get("layout", "nchw") == "nchw":
            if kind == "batch_norm" and any(self.ranks.get(name) != 1 for name in rest if name):
                return None
            return self.add_many(kind, count, x, *rest, **{**op.attrs, "layout": "nhwc"})
        if kind == "split" and -rank <= attrs["axis"] < rank:
            return self.add_many(kind, count, x, *rest, **{**op.attrs, "axis": order[attrs["axis"]]})
        if kind in REDUCTIONS and rest and (axes := self._axes(rest[0], rank)):
            return self.add_many(kind, count, x, self.add_ints([order[axis] for axis in axes]), **op.attrs)
        if kind == "pad":
            pads, value, listed = (*rest, "", "")[:3]
            if axes := self._axes(listed, rank) if listed else list(range(rank)):
                return self.add_many(kind, count, x, pads, value, self.add_ints([order[a] for a in axes]), **op.attrs)
        return None

    def _axes(self, name: str, rank: int) -> list[int] | None:
        axes = self.constant(name)
        return None if axes is None or not ((-rank <= axes) & (axes < rank)).all() else axes.ravel().tolist()

    def _broadcast_operand(self, name: str, rank: int, axis: int) -> str | None:
        """An operand as it broadcasts against a channels-last result of `rank`."""
        own = self.ranks.get(name, 0)
        before = rank - own if axis == -1 or own == rank else axis
        if not 0 <= before <= rank - own:
            return None
        if own == 0:
            return name
        if own == rank and name in self.twins:
            return self.twins[name]
        return self.add("_channels_last", name, before=before, after=rank - own - before)
