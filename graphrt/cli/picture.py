"""A program as an SVG picture. Names are text in it, to be searched and copied, and never markup."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from graphrt.cli.layout import ROW_GAP, Layout, Node, lay_out
from graphrt.cli.terminal import counted, printable
from graphrt.ir import Op, Program, TensorType
from graphrt.ir.program import format_name
from graphrt.ir.schema import has_effects, is_random

CHARACTER, LINE, PADDING, MARGIN = 7.3, 15, 7, 20  # In pixels, for a monospaced font of 12.
LONGEST = 48  # A longer line loses its middle. The box's tooltip has all of it.
FILLS = {"input": "#d7ecd9", "output": "#fbe3c0", "weighted": "#d9e6f7", "plain": "#f2f2f2"}
_TITLE = ' font-weight="bold"'


class Box(NamedTuple):
    style: str
    lines: list[str]  # The first is its title.
    sources: list[int]


def draw(program: Program, types: Mapping[str, TensorType]) -> str:
    """Inputs, ops and outputs are boxes. Parameters are listed in the ops that read them; constants are left out."""
    boxes = _boxes(program, types)
    nodes = [
        Node(max(map(_width, box.lines)) + 2 * PADDING, LINE * len(box.lines) + PADDING, box.sources) for box in boxes
    ]
    layout = lay_out(nodes)
    edges = [
        x + side * (nodes[index].width / 2 if layout.rows[index] == row else 0)
        for row, centres in enumerate(layout.centres)
        for index, x in centres.items()
        for side in (-1, 1)
    ]
    left, right = min(edges, default=0) - MARGIN, max(edges, default=0) + MARGIN
    width, height = f"{right - left:.0f}", f"{layout.tops[-1] - ROW_GAP + 2 * MARGIN:.0f}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="{left:.0f} {-MARGIN} {width} {height}" font-family="DejaVu Sans Mono, Menlo, monospace" '
        'font-size="12" text-anchor="middle">',
        f'<rect x="{left:.0f}" y="{-MARGIN}" width="{width}" height="{height}" fill="white"/>',
        '<marker id="arrow" refX="5" refY="3" markerWidth="6" markerHeight="6" orient="90">'
        '<path d="M0 0L6 3L0 6z" fill="#666"/></marker>',
        '<g fill="none" stroke="#666">',
        *_lines(nodes, layout),
        "</g>",
        *(
            _box(box, node, layout.centres[row][index], layout.tops[row])
            for index, (box, node, row) in enumerate(zip(boxes, nodes, layout.rows, strict=True))
        ),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _boxes(program: Program, types: Mapping[str, TensorType]) -> list[Box]:
    boxes = [Box("input", [name, str(type_)], []) for name, type_ in program.inputs]
    makers = {item.name: index for index, item in enumerate(program.inputs)}
    params = {param.name: param.type for param in program.params}

    def add(style: str, lines: list[str], operands: Sequence[str]) -> None:
        weights = [f"{name} {list(params[name].shape or ())}" for name in operands if name in params]
        sources = list(dict.fromkeys(makers[name] for name in operands if name in makers))
        boxes.append(Box("weighted" if weights and style == "plain" else style, lines + weights, sources))

    for op in program.ops:
        if any(name in makers or name in params for name in op.inputs) or is_random(op) or has_effects(op):
            add("plain", [op.kind, *_details(op, types)], op.inputs)
            makers.update((name, len(boxes) - 1) for name in op.outputs if name)
    for name, value, type_ in program.outputs:
        add("output", [name, str(types.get(value, type_))], [value])
    return boxes


def _details(op: Op, types: Mapping[str, TensorType]) -> Iterator[str]:
    yield op.origin or ", ".join(map(format_name, op.outputs))
    yield from (str(types[name]) for name in op.outputs[:4] if name in types)
    for name, value in op.attrs.items():
        if isinstance(value, Program):
            yield f"{name}: {counted(sum(1 for _ in value.walk()), 'op')}"


def _shortened(line: str) -> str:
    line = printable(line)
    return line if len(line) <= LONGEST else f"{line[: LONGEST // 3]}…{line[-2 * LONGEST // 3 + 1 :]}"


def _width(line: str) -> float:
    return CHARACTER * sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in _shortened(line))


def _box(box: Box, node: Node, x: float, top: float) -> str:
    tooltip = "\n".join(escape(printable(line)) for line in box.lines)
    texts = "".join(
        f'<text x="{x:.0f}" y="{top + LINE * (row + 1):.0f}"{"" if row else _TITLE}>{escape(_shortened(line))}</text>'
        for row, line in enumerate(box.lines)
    )
    return (
        f'<g><title>{tooltip}</title><rect x="{x - node.width / 2:.0f}" y="{top:.0f}" width="{node.width:.0f}" '
        f'height="{node.height:.0f}" rx="5" fill="{FILLS[box.style]}" stroke="#666"/>{texts}</g>'
    )


def _lines(nodes: Sequence[Node], layout: Layout) -> Iterator[str]:
    """Each value's line down its lane, and an arrow from that to each reader. Lines bend only between rows."""

    def bend(start: float, end: float, row: int) -> str:
        top = layout.tops[row]
        return f"C{start:.0f} {top - ROW_GAP * 0.4:.0f} {end:.0f} {top - ROW_GAP * 0.8:.0f} {end:.0f} {top:.0f}"

    has_readers = {source for node in nodes for source in node.sources}
    for index, (node, row) in enumerate(zip(nodes, layout.rows, strict=True)):
        x = layout.centres[row][index]
        starts = sorted(layout.centres[row - 1][source] for source in node.sources)
        for position, start in enumerate(starts):
            end = x + (position - (len(starts) - 1) / 2) * min(24, node.width / len(starts))
            path = f"M{start:.0f} {layout.tops[row] - ROW_GAP:.0f}{bend(start, end, row)}"
            yield f'<path d="{path}" marker-end="url(#arrow)"/>'
        if index in has_readers:
            steps = [f"M{x:.0f} {layout.tops[row] + node.height:.0f}"]
            while index in layout.centres[row := row + 1]:
                if round(following := layout.centres[row][index]) != round(x):
                    steps.append(f"V{layout.tops[row] - ROW_GAP:.0f}{bend(x, following, row)}")
                    x = following
            yield f'<path d="{"".join(steps)}V{layout.tops[row] - ROW_GAP:.0f}"/>'
