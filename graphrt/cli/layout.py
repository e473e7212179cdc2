"""Place a graph's boxes in rows, top to bottom. A value that skips rows gets a free lane through each of them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphrt.errors import GraphrtError

GAP, LANE, ROW_GAP = 12, 2, 34
MAX_CELLS = 1_000_000  # Boxes and pieces of lanes. No viewer opens a picture with more.
_BOX_WEIGHT = 1000  # Lanes give way to boxes, so that a chain of boxes stays straight.


class Node(NamedTuple):
    width: float
    height: float
    sources: Sequence[int]  # Earlier nodes.


class Layout(NamedTuple):
    rows: list[int]  # Of each node.
    centres: list[dict[int, float]]  # For each row, the x of each node that has its box or its lane there.
    tops: list[float]  # Of each row, and of one more.


def lay_out(nodes: Sequence[Node]) -> Layout:
    readers: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for source in node.sources:
            readers[source].append(index)
    rows = _rows(nodes, readers)
    ends = [max((rows[reader] for reader in listed), default=0) for listed in readers]
    if sum(max(end - row, 1) for row, end in zip(rows, ends, strict=True)) > MAX_CELLS:
        raise GraphrtError("This graph is too large to draw. Use --ops, which lists it as text.")
    boxes: defaultdict[int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        boxes[row].append(index)
    layout, above = Layout(rows, [], [0]), dict[int, float]()
    for row in range(len(boxes)):
        cells = [(x, 1, LANE, index) for index, x in above.items() if ends[index] > row]
        beside = max(above.values(), default=0)
        for index in boxes[row]:
            # Go under the nearest sources. A box without any goes beside what it will be combined with.
            sources = nodes[index].sources or [s for reader in readers[index][:1] for s in nodes[reader].sources]
            near = [above[source] for source in sources if source in above and rows[source] == row - 1]
            xs = near or [above[source] for source in sources if source in above] or [beside]
            cells.append((sum(xs) / len(xs), _BOX_WEIGHT if near else 10, nodes[index].width, index))  # type: ignore[arg-type]
        above = _spread(sorted(cells, key=lambda cell: (round(cell[0]), -cell[1])))
        layout.centres.append(above)
        layout.tops.append(layout.tops[-1] + max(nodes[index].height for index in boxes[row]) + ROW_GAP)
    return layout


def _rows(nodes: Sequence[Node], readers: list[list[int]]) -> list[int]:
    """Each node below its sources. A branch that meets no other on its way moves down to where it is read."""
    rows: list[int] = []
    loose: list[bool] = []
    for node in nodes:
        loose.append(all(loose[source] and len(readers[source]) == 1 for source in node.sources))
        rows.append(max((rows[source] + 1 for source in node.sources), default=0))
    for index in reversed(range(len(nodes))):
        if readers[index] and loose[index]:
            rows[index] = min(rows[reader] for reader in readers[index]) - 1
    return rows


def _spread(cells: Sequence[tuple[float, int, float, int]]) -> dict[int, float]:
    """Centres for (wanted x, weight, width, node), in this order, without overlap, and moved the least in squares."""
    offsets, edge = [], 0.0
    groups: list[tuple[float, int, int]] = []  # Of touching cells: the shift that they want, their weight and number.
    for wanted, weight, width, _ in cells:
        offsets.append(edge + width / 2)
        edge += width + GAP
        shift, count = wanted - offsets[-1], 1
        while groups and groups[-1][0] > shift:
            other, other_weight, other_count = groups.pop()
            shift = (shift * weight + other * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        groups.append((shift, weight, count))
    shifts = [shift for shift, _, count in groups for _ in range(count)]
    return {cell[3]: offset + shift for cell, offset, shift in zip(cells, offsets, shifts, strict=True)}
