"""Follow the output channels of some layers through the ops behind them, and note all that counts those channels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.ir.schema import moved
from graphrt.passes.axes import Shape, place_after_reshape, place_after_transpose, place_in, place_of_anchors

LOGIT, SCORE, SHARE, OTHER = range(4)
"""What a channel has become: it is still linear in the layer's result, or has passed a sigmoid, or a softmax."""
NO_ROW = -1
SUPPRESSIONS = ("non_max_suppression", "multiclass_nms", "matrix_nms")
_FAR = 2**31 - 1  # A slice that ends here means to take all.
_NEGLIGIBLE = 1e-3  # As what is added ahead of a root.
_HARMLESS = {"add": 0, "mul": 1, "pow": 0.5}  # A score stays one under these operands.


class Channels(NamedTuple):
    """Where a value has them. A row is the number of one output channel, counted through all the layers."""

    axis: int | None  # It counts from the end if the rank is not known, or is None.
    rows: np.ndarray  # [sources, places along the axis]. Each level or anchor that the value holds is a source.
    stages: np.ndarray  # For each place.

    def part(self, start: int, end: int) -> "Channels":
        return Channels(self.axis, self.rows[:, start:end], self.stages[start:end])

    def at(self, axis: int | None) -> "Channels":
        return self._replace(axis=axis)

    def become(self, stages: np.ndarray | int) -> "Channels":
        return self._replace(stages=np.broadcast_to(stages, self.stages.shape))


class Operand(NamedTuple):
    """A fixed operand with a slice for each of `rows`."""

    node: Node
    position: int
    axis: int
    start: float | None  # What a fresh channel gets. None stands for random numbers.
    rows: np.ndarray


class Count(NamedTuple):
    """An element of an operand that changes with the number of `rows`."""

    node: Node
    position: int
    element: int
    stated: int
    rows: np.ndarray


class _Stuck(Exception):
    """The op may depend on the number of channels in a way that we cannot follow."""


def weight_axis(layer: Node) -> int:
    return int(not layer.attr("transpose_b")) if layer.kind == "matmul" else int(layer.kind == "conv_transpose")


def channel_count(g: Graph, layer: Node) -> int | None:
    """That of a layer whose weights have a slice for each output channel."""
    shape = g.type(layer.inputs[1]).shape
    if shape is None or (layer.kind == "matmul" and len(shape) != 2) or layer.attrs.get("groups", 1) != 1:
        return None
    count = shape[weight_axis(layer)]
    return count if isinstance(count, int) and count else None


class Trace:
    def __init__(self, g: Graph, layers: Sequence[Node]) -> None:
        self.g, self.values = g, dict[str, Channels]()
        self.layers: list[Node] = []  # For each row.
        self.operands: list[Operand] = []
        self.counts: list[Count] = []
        self.stuck: list[tuple[Node, str]] = []
        self.ends = list(g.end.inputs)  # What leaves the model, or goes into a choice among channels.
        self._sized = set[str]()  # What is computed from the shapes of `values`, and so follows them by itself.
        for node in g.nodes:
            sources = [name for name in node.data_inputs() if name in self.values]
            if node in layers:
                self._begin(node)
            elif sources:
                try:
                    results = self._follow(node, max(sources, key=lambda name: len(self.values[name].stages)))
                    self.values |= {name: found for name, found in zip(node.outputs, results, strict=False) if name}
                except _Stuck:
                    results = []
                    self.stuck += [(node, name) for name in sources]
                self.ends += [] if results else sources
            elif any(name in self.values or name in self._sized for name in node.inputs):
                self._sized.update(filter(None, node.outputs))

    def _begin(self, layer: Node) -> None:
        count = channel_count(self.g, layer) or 0
        rows = np.arange(count)[None] + len(self.layers)
        self.layers += [layer] * count
        self.operands.append(Operand(layer, 1, weight_axis(layer), None, rows))
        if layer.operand(2):
            self.operands.append(Operand(layer, 2, 0, 0.0, rows))
        axis = -1 if layer.kind == "matmul" or layer.attr("layout") == "nhwc" else 1
        self.values[layer.outputs[0]] = Channels(axis, rows, np.full(count, LOGIT))

    def _shape(self, name: str) -> Shape:
        return self.g.type(name).shape

    def _placed(self, name: str) -> tuple[Channels, Shape]:
        """With the axis counted from the start, and with its size in the shape, where that is possible."""
        found, shape = self.values[name], self._shape(name)
        if found.axis is None or not shape:
            return found, shape
        axis = found.axis % len(shape)
        return found.at(axis), (*shape[:axis], len(found.stages), *shape[axis + 1 :])

    def _follow(self, node: Node, source: str) -> list[Channels]:
        """The channels of the node's results. There are none if it only chooses among them, whatever their number."""
        (found, shape), signature = self._placed(source), node.signature
        if signature.quantized:
            raise _Stuck
        if signature.elementwise or node.kind in ("identity", "stop_gradient"):
            return [self._elementwise(node, source)]
        if signature.reshapes:
            return self._reshaped(node, found, shape)
        if node.kind in ("softmax", "log_softmax"):
            return [found.become(SHARE if node.kind == "softmax" else OTHER)]
        if node.kind in ("nonzero", *SUPPRESSIONS):
            return []
        if node.kind == "batch_norm":
            self.operands += [Operand(node, at, 0, start, found.rows) for at, start in enumerate((1, 0, 0, 1), 1)]
            return [found]
        if node.kind == "transpose" and found.axis is not None:
            return [found.at(place_after_transpose(found.axis, node.attr("perm")))]
        if found.axis is None or shape is None:
            if not signature.pools:
                raise _Stuck
            return [found]
        if node.kind == "concat":
            return [self._joined(node, found.axis, len(shape))]
        if source != node.inputs[0]:
            raise _Stuck
        if signature.pools:
            self._note_resize(node, found, len(shape))
            return [found.become(OTHER)]
        if signature.reduces or node.kind in ("argmax", "argmin", "top_k"):
            return self._reduced(node, found, found.axis, len(shape))
        by_kind = {"split": self._split, "slice": self._sliced, "gather": self._gathered, "gather_nd": self._gathered}
        if node.kind not in by_kind:
            raise _Stuck
        return by_kind[node.kind](node, found, found.axis, len(shape))

    def _elementwise(self, node: Node, source: str) -> Channels:
        found, mine = self._placed(source)
        width, axis, rows = len(found.stages), found.axis, found.rows
        for position, name in enumerate(node.inputs):
            if name == source or name not in node.data_inputs():
                continue
            if (other := self._shape(name)) is not None and mine is not None and found.axis is not None:
                axis = max(axis or 0, found.axis + len(other) - len(mine))
            if name in self.values and len(self.values[name].stages) == width:
                theirs = self.values[name].rows
                rows = rows if np.array_equal(rows, theirs) else np.vstack([rows, theirs])
                continue
            if other is None or (mine and len(other) > len(mine) and any(n != 1 for n in other[: -len(mine)])):
                raise _Stuck
            if not 0 <= (place := place_in(other, mine, found.axis, width, node.attrs.get("axis", -1))) < len(other):
                continue
            is_bias = node.kind in ("add", "sub")
            if name in self.g.fixed and other[place] == width:
                if width > 1 or (is_bias and not self.g.producer(name, "constant")):
                    self.operands.append(Operand(node, position, place, 0.0 if is_bias else 1.0, found.rows))
            elif other[place] != 1 and name not in self._sized:
                raise _Stuck
        return Channels(axis, rows, self._stages_after(node, source, found.stages))

    def _stages_after(self, node: Node, source: str, stages: np.ndarray) -> np.ndarray:
        others = [name for name in node.data_inputs() if name != source]
        if node.signature.casts or (moved(node) and not others):
            return stages
        if node.kind == "sigmoid":
            return np.where(stages == LOGIT, SCORE, OTHER)
        linear = node.kind in ("add", "sub", "mul", "div", "affine") and self.g.fixed.issuperset(others)
        kept = (stages == LOGIT) & linear | (stages == SCORE) & self._keeps_scores(node, others)
        return np.where(kept, stages, OTHER)

    def _keeps_scores(self, node: Node, others: list[str]) -> bool:
        """Some heads take the product of two scores, or the root of that."""
        if node.kind == "mul" and others and others[0] in self.values:
            return bool((self.values[others[0]].stages == SCORE).all())
        if node.kind == "affine":
            return node.attr("scale") == 1 and abs(node.attr("shift")) < _NEGLIGIBLE
        if node.kind in _HARMLESS and others and (number := self.g.known(others[0])) is not None:
            return bool((np.abs(number - _HARMLESS[node.kind]) < _NEGLIGIBLE).all())
        return node.kind in ("sqrt", "clip")

    def _reshaped(self, node: Node, found: Channels, before: Shape) -> list[Channels]:
        g, after, width = self.g, self._shape(node.outputs[0]), len(found.stages)
        literals = g.literals(node.inputs[1]) if node.kind == "reshape" else None
        if literals is not None and after is None:
            after = tuple(n if n and n > 0 else None for n in literals)
        if after is None:
            if node.kind == "reshape":
                raise _Stuck
            return [found.at(None)]
        if found.axis == 1 and self._only_looks_up(node):
            return []  # The scores of what suppression has kept.
        place = place_after_reshape(before, found.axis, after, width)
        if (place is None or after[place] != width) and (inner := place_of_anchors(before, found.axis, after)):
            place, size = inner
            stages = found.stages.reshape(-1, size)
            found = Channels(
                place, found.rows.reshape(-1, size), np.where((stages == stages[0]).all(0), stages[0], OTHER)
            )
        if place is None:
            raise _Stuck
        stated = literals[place] if literals else None
        if node.kind == "reshape" and after[place] == len(found.stages):
            if stated != -1 and not (stated == 0 and place == found.axis):
                self.counts.append(Count(node, 1, place, len(found.stages), found.rows))
        elif (stated or 0) > 0:
            raise _Stuck
        return [found.at(place)]

    def _only_looks_up(self, node: Node) -> bool:
        """Whether the op takes elements at computed places, or flattens a value for such ops alone."""
        if node.kind == "gather":
            return self.g.known(node.inputs[1]) is None
        stated = self.g.literals(node.inputs[1]) if node.kind == "reshape" else [-1] * node.signature.reshapes
        flattens = stated and set(stated) <= {1, -1} and sum(n != 1 for n in self._shape(node.outputs[0]) or "??") == 1
        return bool(flattens) and all(map(self._only_looks_up, self.g.readers[node.outputs[0]]))

    def _joined(self, node: Node, axis: int, rank: int) -> Channels:
        parts = [self._placed(name)[0] if name in self.values else None for name in node.inputs]
        if any(part and part.axis != axis for part in parts):
            raise _Stuck
        if node.attr("axis") % rank != axis:
            levels = [part for part in parts if part]
            if len(levels) < len(parts) or any(not np.array_equal(part.stages, levels[0].stages) for part in levels):
                raise _Stuck
            return levels[0]._replace(rows=np.vstack([part.rows for part in levels]))
        whole = [part or self._blank(name, axis) for part, name in zip(parts, node.inputs, strict=True)]
        sources = max(len(part.rows) for part in whole)
        rows = np.hstack([part.rows[np.arange(sources) % len(part.rows)] for part in whole])
        return Channels(axis, rows, np.concatenate([part.stages for part in whole]))

    def _blank(self, name: str, axis: int) -> Channels:
        shape = self._shape(name)
        if not shape or not isinstance(width := shape[axis], int):
            raise _Stuck
        return Channels(axis, np.full((1, width), NO_ROW), np.full(width, OTHER))

    def _note_resize(self, node: Node, found: Channels, rank: int) -> None:
        axes = [n % rank for n in node.attrs.get("axes") or range(rank)]
        if node.kind == "resize" and node.operand(2) and found.axis in axes:
            self.counts.append(Count(node, 2, axes.index(found.axis), len(found.stages), found.rows))

    def _reduced(self, node: Node, found: Channels, axis: int, rank: int) -> list[Channels]:
        if node.signature.reduces:
            listed = self.g.literals(node.inputs[1]) if node.operand(1) else None
        else:
            listed = [node.attr("axis")]
        axes = [n % rank for n in listed or () if n is not None] or list(range(rank))
        if axis in axes:
            return []
        dropped = 0 if node.kind == "top_k" or node.attr("keepdims") else sum(n < axis for n in axes)
        return [found.at(axis - dropped).become(OTHER)] * 2

    def _split(self, node: Node, found: Channels, axis: int, rank: int) -> list[Channels]:
        if node.attr("axis") % rank != axis:
            return [found] * len(node.outputs)
        width, count = len(found.stages), len(node.outputs)
        equal = -(-width // count)
        sizes = self.g.literals(node.inputs[1]) if node.operand(1) else [equal] * (count - 1) + [-1]
        if sizes is None or None in sizes:
            raise _Stuck
        known = [n for n in sizes if n is not None]
        edges = np.cumsum([0, *(width - sum(known) - 1 if n == -1 else n for n in known)]).tolist()
        parts = [found.part(start, end) for start, end in zip(edges, edges[1:], strict=False)]
        self.counts += [Count(node, 1, at, len(part.stages), part.rows) for at, part in enumerate(parts)]
        return parts

    def _sliced(self, node: Node, found: Channels, axis: int, rank: int) -> list[Channels]:
        starts, ends, axes, steps = (
            self.g.literals(node.operand(at)) if node.operand(at) else [] for at in range(1, 5)
        )
        if starts is None or axes is None or None in axes:
            raise _Stuck
        sliced = [n % rank for n in axes if n is not None] or list(range(len(starts)))
        if axis not in sliced:
            return [found]
        at = sliced.index(axis)
        start, end = starts[at], ends[at] if ends else None
        if start is None or end is None or steps is None or (steps and steps[at] != 1):
            raise _Stuck
        for position, bound in ((1, start), (2, end)):
            if abs(bound) < _FAR:
                counted = found.rows[:, bound:] if bound < 0 else found.rows[:, :bound]
                self.counts.append(Count(node, position, at, bound, counted))
        return [found.part(start, end)]

    def _gathered(self, node: Node, found: Channels, axis: int, rank: int) -> list[Channels]:
        """Taking some positions, such as the last token's, leaves the channels whole."""
        indices, chooses = self._shape(node.inputs[1]), self.g.known(node.inputs[1]) is None
        if indices is None:
            raise _Stuck
        if node.kind == "gather":
            first, last, added = (along := node.attr("axis") % rank), along + 1, len(indices)
        elif isinstance(indices[-1], int):
            first, last, added = node.attr("batch_dims"), node.attr("batch_dims") + indices[-1], len(indices) - 1
            added -= first
        else:
            raise _Stuck
        if first <= axis < last:
            if not chooses or node.inputs[1] in self.g.fixed:
                raise _Stuck
            return []
        if chooses:
            self.ends.append(node.inputs[0])
        found = found.at(axis if axis < first else axis + added - (last - first))
        return [found.become(OTHER) if chooses else found]
