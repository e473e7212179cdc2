"""Find the stored arrays that a model multiplies or looks up, and the layers that could multiply in integers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.ir.schema import first_passed_on, moved

_SMALLEST_TABLE_ROW = 8  # A shorter row would not be smaller with its scale.


class Layer(NamedTuple):
    """A convolution, or a product `x @ matrix`, of the main program."""

    name: str  # Of its result.
    x: str
    is_conv: bool
    groups: int
    bias: str  # A parameter that nothing else reads, or "".
    activated: str  # The result after its relu or clip, which spares the codes a range that nobody reads.

    @property
    def channels(self) -> int:
        """Their axis, in `x` and in the result."""
        return 1 if self.is_conv else -1


@dataclass(eq=False)
class Weight:
    name: str  # Of a fixed value.
    label: str
    array: np.ndarray
    summed: tuple[int, ...]  # The axes along which elements share a scale.
    uses: list[Node] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # Those of the uses that are layers.

    @property
    def is_table(self) -> bool:
        return any(node.kind == "gather" for node in self.uses)

    @property
    def is_matrix(self) -> bool:
        """Whether only products `x @ matrix` read it."""
        return len(self.layers) == len(self.uses) and not self.layers[0].is_conv

    @property
    def is_depthwise(self) -> bool:
        return self.uses[0].attrs.get("groups", 1) > 1 and self.array.shape[1] == 1

    @property
    def layer(self) -> Layer | None:
        """The layer that has it to itself."""
        return self.layers[0] if len(self.layers) == len(self.uses) == 1 else None

    def rows(self, array: np.ndarray) -> np.ndarray:
        """A layer's array, which has the weight's shape, as [groups, outputs, inputs, taps]."""
        array, groups = array.T if self.summed == (0,) else array, self.layers[0].groups
        return array.reshape(groups, len(array) // groups, array.shape[1], -1)

    def from_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(self.array.shape[::-1]).T if self.summed == (0,) else rows.reshape(self.array.shape)


class _Use(NamedTuple):
    node: Node
    place: int
    value: str
    flipped: bool | None  # Whether the operand is the value transposed. None if it is rearranged in another way.


def weights_of(g: ModelGraph) -> list[Weight]:
    """In the order of their first use, be that inside a branch or a loop."""
    found: dict[str, Weight] = {}
    for use in _uses(g):
        if use.value not in found and not _is_stored(g, use.value):
            continue
        array = found[use.value].array if use.value in found else g.data(use.value)
        if (summed := _summed(use, array.shape)) is None:
            continue
        label = use.node.origin or g.root(use.value)
        weight = found.setdefault(use.value, Weight(use.value, label, array, summed))
        weight.uses.append(use.node)
        if summed == weight.summed and (layer := _layer(g, use, array)):
            weight.layers.append(layer)
    return list(found.values())


def is_convolution(node: Node) -> bool:
    return node.signature.product and "groups" in node.signature.attributes


def behind(g: Graph, name: str) -> tuple[str, bool]:
    """The value that `name` is a copy of, and whether that copy is a transposed matrix."""
    flipped = False
    while node := g.producer(name, "identity", "transpose"):
        if node.kind == "transpose" and node.attr("perm") != (1, 0) and (node.attr("perm") or g.rank(name) != 2):
            break
        name, flipped = node.inputs[0], flipped ^ (node.kind == "transpose")
    return name, flipped


def activated(g: Graph, name: str) -> str:
    activation = g.only_reader(name, "relu", "clip")
    return activation.outputs[0] if activation and activation.inputs[0] == name else name


def before_a_logarithm(g: ModelGraph, weights: list[Weight]) -> set[str]:
    """The weights of a front end that takes the logarithm of a spectrum, where quiet bands count as much as loud ones.

    The search ends at what such a front end has none of: a bias, or an exponential.
    """
    layers = {layer.name: (weight, layer) for weight in weights for layer in weight.layers}
    pending, seen, found = [node.inputs[0] for node in g.nodes if node.kind == "log"], set[str](), set[str]()
    while pending:
        if (name := pending.pop()) in seen or name in g.fixed or not (node := g.producers.get(name)):
            continue
        seen.add(name)
        signature = node.signature
        if name in layers and not node.operand(2):
            found.add(layers[name][0].name)
            pending.append(node.inputs[0])
        elif node.kind == "add" and any(item in g.params and g.data(item).size > 1 for item in node.inputs):
            continue
        elif moved(node) or signature.reduces or (signature.elementwise and node.kind not in ("exp", "sigmoid")):
            pending += node.data_inputs()
    return found


def _uses(g: Graph) -> Iterator[_Use]:
    for node in g.nodes:
        for place in _places(g, node):
            if node.inputs[place] in g.fixed:
                yield _Use(node, place, *behind(g, node.inputs[place]))
        for program in node.op.subprograms:
            passed = zip(reversed(program.arguments), reversed(node.inputs[first_passed_on(node) :]), strict=False)
            outer, inner = {argument: name for argument, name in passed if name and name in g.fixed}, Graph(program)
            inner.weights = set(outer)
            for use in _uses(inner):
                for source in _sources(inner, use.value):
                    value, flipped = behind(g, outer[source])
                    is_plain = source == use.value and use.flipped is not None
                    yield _Use(use.node, use.place, value, flipped != use.flipped if is_plain else None)


def _places(g: Graph, node: Node) -> range:
    """Those of the operands that may be weights."""
    if node.kind == "gather":  # Fixed positions may be looked up too, but one fixed row is a part of another weight.
        return range(not node.attr("axis") and (node.inputs[1] not in g.fixed or bool(g.rank(node.inputs[1]))))
    if g.fixed.issuperset(node.inputs):
        return range(0)
    if node.kind in ("rnn", "gru", "lstm"):
        return range(1, 3)
    return range(is_convolution(node), min(2, len(node.inputs))) if node.signature.product else range(0)


def _sources(g: Graph, name: str) -> list[str]:
    """The arguments whose elements a fixed value of a sub-program has."""
    if not (node := g.producers.get(name)):
        return [name]
    return list(dict.fromkeys(source for place in moved(node) for source in _sources(g, node.inputs[place])))


def _is_stored(g: ModelGraph, name: str) -> bool:
    """Whether it is float32, and its codes would take less room than what it is computed from."""
    shape = g.facts[name].shape
    if g.facts[name].dtype != "float32" or not shape or len(shape) < 2 or not all(type(n) is int and n for n in shape):
        return False
    if name in g.arrays or g.producer(name, "constant"):
        return True
    return sum(g.arrays[param.name].nbytes for param in g.part(name).params) > math.prod(shape)


def _summed(use: _Use, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    node, rank = use.node, len(shape)
    axes = [rank - 1]
    if is_convolution(node):
        axes = [axis for axis in range(rank) if axis != (node.kind == "conv_transpose")]
    elif node.kind == "matmul" and node.attr(("transpose_a", "transpose_b")[use.place]) != bool(use.place):
        axes = [rank - 2] if use.flipped is not None else axes
    elif node.kind == "einsum" and "->" in (equation := node.attr("equation").replace(" ", "")):
        operands, result = equation.split("->")
        letters = operands.split(",")[use.place]
        axes = [axis for axis, letter in enumerate(letters) if letter not in result] if len(letters) == rank else axes
    elif node.kind == "gather" and (rank != 2 or shape[not use.flipped] < _SMALLEST_TABLE_ROW):
        return None
    return tuple(rank - 1 - axis if use.flipped else axis for axis in axes) or None


def _layer(g: ModelGraph, use: _Use, array: np.ndarray) -> Layer | None:
    node, name = use.node, use.node.outputs[0]
    if g.producers.get(name) is not node or use.place != 1:
        return None
    if node.kind == "conv" and node.attr("layout") == "nchw":
        bias, outputs = node.operand(2), len(array)
    elif node.kind == "matmul" and array.ndim == 2 and not node.attr("transpose_a"):
        add = g.only_reader(name, "add")
        bias = add.inputs[1 - add.inputs.index(name)] if add and add.attr("axis") == -1 else ""
        outputs = array.shape[use.flipped == node.attr("transpose_b")]
    else:
        return None
    is_own = bias in g.arrays and len(g.readers[bias]) == 1 and g.arrays[bias].shape == (outputs,)
    is_conv = node.kind == "conv"
    result = activated(g, name) if is_conv else name
    return Layer(name, node.inputs[0], is_conv, node.attrs.get("groups", 1), bias if is_own else "", result)
