"""Recognise a detector by the ops behind its last layers: which channels are classes, and what only decodes boxes."""

from typing import NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Op
from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.ir.schema import moved
from graphrt.passes.channels import LOGIT, NO_ROW, SCORE, SHARE, SUPPRESSIONS, Channels, Trace, channel_count
from graphrt.passes.heads import LAYERS, Head, head_from


class Scores(NamedTuple):
    """A value of three dims that has the classes' scores, for all candidates or for one level's."""

    value: str
    axis: int
    first: int  # The place of the first class.
    width: int
    stage: int  # What the classes' channels have become.
    layers: tuple[Node, ...]


class Detector(NamedTuple):
    head: Head
    trace: Trace
    scores: list[Scores]
    queries: bool  # Whether it gives a set of queries, and not a candidate for each cell.
    objectness: bool  # Whether a score for "any object" comes just before the classes.
    no_object: bool  # Whether the classes share a softmax with one for "no object", which comes just after them.
    boxes: str  # The output with the boxes of queries, if they have one of their own.
    tail: list[Node]  # All that lies behind the last layers.

    @property
    def suppresses(self) -> bool:
        return any(op.kind in SUPPRESSIONS for node in self.tail for op in _with_inner_ops(node))

    @property
    def constants(self) -> set[str]:
        """The weights that only decode, such as anchors, or the 0 to 15 that average a distribution."""
        g, found = self.trace.g, set[str]()
        learnt = {node for layer in self.layers for node in self.linear_part(layer)}
        pending = [name for node in self.tail if node not in learnt for name in node.inputs if name in g.fixed]
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += g.producers[name].inputs if name in g.producers else ()
        return found & g.weights

    @property
    def layers(self) -> list[Node]:
        return list(dict.fromkeys(self.trace.layers))

    def linear_part(self, layer: Node) -> list[Node]:
        """One of the last layers, with the bias or the norm that follows it."""
        part, per_channel = [layer], {item.node for item in self.trace.operands}
        while (node := self.trace.g.only_reader(part[-1].outputs[0])) and node in per_channel:
            part.append(node)
        return part


def find_detector(g: Graph) -> Detector:
    """The error says what was found instead."""
    layers, tail = _last_layers(g)
    trace = Trace(g, layers)
    names = (_with_batch(g, name) for name in trace.ends)
    ends = {name: trace.values[name] for name in names if name in trace.values and g.rank(name) == 3}
    queries = bool(layers) and all(layer.kind == "matmul" for layer in layers)
    boxes = _query_boxes(g) if queries else ""
    stages = (LOGIT, SCORE, SHARE) if boxes else (SCORE,)
    scores, rows = _scores_in({name: found for name, found in ends.items() if name != boxes}, stages, trace)
    if not scores or (queries and not boxes and scores[0].width != rows.shape[1] + 4):
        raise GraphrtError(_what_was_found(g, layers, tail))
    objectness = not queries and _starts_with_objectness(trace, rows)
    # Queries that give their boxes outright are DETR's. Those that move a reference point score each class by itself.
    outright = boxes in ends and (ends[boxes].stages == SCORE).all()
    no_object = scores[0].stage == SHARE or (scores[0].stage == LOGIT and bool(outright))
    classes = rows[:, objectness : rows.shape[1] - no_object]
    if not classes.size or (not queries and len(trace.layers) - len(np.unique(rows)) < 4):
        raise GraphrtError(_what_was_found(g, layers, tail))
    try:
        head = head_from(trace, np.unique(classes, axis=0))
    except GraphrtError as error:
        raise GraphrtError(f"Its score {scores[0].value!r} {error}.") from None
    scores = [item._replace(first=item.first + objectness) for item in scores]
    return Detector(head, trace, scores, queries, objectness, no_object, boxes, tail)


def detector_in(g: Graph) -> Detector | None:
    try:
        return find_detector(g)
    except GraphrtError:
        return None


def _last_layers(g: Graph) -> tuple[list[Node], list[Node]]:
    """The layers from which the outputs follow without any further one, and the ops on the way."""
    layers, tail, wanted = [], [], set(g.end.inputs)
    for node in reversed(g.nodes):
        if wanted.isdisjoint(node.outputs) or g.fixed.issuperset(node.outputs):
            continue
        if node.kind in LAYERS and node.inputs[1] in g.fixed and not _averages_a_distribution(g, node):
            layers += [node] * bool(channel_count(g, node))
        else:
            tail.append(node)
            wanted.update(node.data_inputs())
    return layers[::-1], tail[::-1]


def _averages_a_distribution(g: Graph, product: Node) -> bool:
    maker = _computing(g, product.inputs[0])
    return bool(maker and maker.kind == "softmax") and channel_count(g, product) in (None, 1)


def _computing(g: Graph, name: str) -> Node | None:
    """The op that makes the value's numbers. Those after it only move them."""
    while (node := g.producers.get(name)) and (moved(node) == [0] or node.signature.casts):
        name = node.inputs[0]
    return node


def _with_batch(g: Graph, name: str) -> str:
    """Suppression may be given one picture's scores at a time."""
    while g.rank(name) == 2 and (node := g.producers.get(name)) and moved(node) == [0]:
        name = node.inputs[0]
    return name


def _query_boxes(g: Graph) -> str:
    """The output that holds four numbers from a sigmoid for each query. Classes come first, where both would fit."""
    for name in reversed(g.end.inputs):
        shape, maker = g.type(name).shape, _computing(g, name)
        if shape and len(shape) == 3 and shape[2] in (4, None) and maker and maker.kind == "sigmoid":
            return name
    return ""


def _scores_in(ends: dict[str, Channels], stages: tuple[int, ...], trace: Trace) -> tuple[list[Scores], np.ndarray]:
    """The values that have one stretch of channels at one of `stages`, and its rows: [sources, channels]."""
    scores, rows = list[Scores](), list[np.ndarray]()
    for name, found in ends.items():
        places = np.flatnonzero(np.isin(found.stages, stages))
        own = found.rows[:, places]
        if not len(places) or np.ptp(places) >= len(places) or NO_ROW in own or found.axis is None:
            continue
        if not rows or (own.shape[1] == rows[0].shape[1] and not np.isin(own, np.vstack(rows)).any()):
            layers = tuple(dict.fromkeys(trace.layers[row] for row in own[:, -1]))
            scores.append(
                Scores(name, found.axis % 3, int(places[0]), len(found.stages), int(found.stages[places[0]]), layers)
            )
            rows.append(own)
    return scores, np.vstack(rows) if rows else np.zeros((0, 0), int)


def _starts_with_objectness(trace: Trace, rows: np.ndarray) -> bool:
    """It has a layer of its own; or, as in YOLOv3 to v7, one layer gives a box, it and the classes for each anchor."""
    if rows.shape[1] < 2:
        return False
    layer, first = trace.layers[rows[0, 0]], rows[0, 0]
    if layer is not trace.layers[rows[0, 1]]:
        return True
    anchors = sum(trace.layers[row] is layer for row in np.unique(rows[:, 0]))
    if trace.layers.count(layer) != anchors * (4 + rows.shape[1]) or trace.layers.index(layer) != first - 4:
        return False
    return any(first - 4 in found.rows[:, found.stages == SCORE] for found in trace.values.values())


def _with_inner_ops(node: Node) -> list[Op]:
    return [node.op, *(op for program in node.op.subprograms for op in program.walk())]


def _what_was_found(g: Graph, layers: list[Node], tail: list[Node]) -> str:
    outputs = ", ".join(f"{item.name!r} ({g.type(item.value)})" for item in g.outputs[:8])
    counts = ", ".join(str(channel_count(g, layer)) for layer in layers[:12])
    kinds = ", ".join(dict.fromkeys(node.kind for node in tail if not moved(node))) or "no arithmetic"
    found = f"last layers of {counts} channels, followed by {kinds}" if layers else "no layer with stored weights"
    return (
        f"It gives {outputs}, from {found}. A detector gives, for each candidate, a box or four distributions over "
        "distances, and either a sigmoid for each class or, for a set of queries, a logit."
    )
