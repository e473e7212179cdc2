"""Find a model's heads: the last linear layer or convolution before an output, and all else that counts its classes."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import TensorType
from graphrt.ir.graph import Graph
from graphrt.ir.node import Node
from graphrt.passes.axes import place_after_reshape
from graphrt.passes.channels import Operand, Trace, channel_count

LAYERS = ("matmul", "conv", "conv_transpose")
_PROBABILITIES = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid"})
_SELECTIONS = frozenset({"slice", "gather"})
# Other activations, such as a tanh, make features.
_AFTER_A_HEAD = _PROBABILITIES | _SELECTIONS | {"add", "sub", "mul", "div", "affine", "relu", "exp", "log", "cast"}
_AFTER_A_HEAD |= {"transpose", "batch_norm", "top_k", "argmax", "argmin", "reduce_mean", "reduce_sum", "reduce_max"}


class PerClass(NamedTuple):
    """An operand with a slice for each class, in one run or several."""

    node: Node
    position: int
    axis: int
    start: float | None  # What a fresh class gets. None stands for random numbers.
    runs: tuple[int, ...]  # Where each begins.
    param: str | None  # The parameter that holds it, if that serves nothing else.
    param_axis: int
    is_bias: bool  # Whether it is the first that is added to its layer's result.


class Size(NamedTuple):
    """An element of an operand that counts the classes `runs` times."""

    node: Node
    position: int
    element: int
    stated: int
    runs: int

    def after(self, added: int) -> int:
        """What it must be once so many classes are added. A negative one counts from the end."""
        return self.stated + self.runs * (added if self.stated >= 0 else -added)


@dataclass
class Head:
    layer: Node  # The first, if there are several.
    classes: int
    gives_probabilities: bool = False
    operands: list[PerClass] = field(default_factory=list)  # The layer's weight comes first.
    sizes: list[Size] = field(default_factory=list)
    values: dict[str, int | None] = field(default_factory=dict)  # What has the classes, and on which axis, if known.
    runs: dict[str, int] = field(default_factory=dict)  # How many times each of those has them.


def find_heads(g: Graph) -> dict[str, Head | str]:
    """For each output, its head, or a sentence on what stands in the way. Outputs may share a head."""
    found: dict[str, Head | str] = {}
    heads: dict[Node, Head] = {}
    for output in g.outputs:
        try:
            layer, passed = _last_layer(g, output.value)
            if layer not in heads:
                trace = Trace(g, [layer])
                heads[layer] = head_from(trace, trace.values[layer.outputs[0]].rows)
            found[output.name] = heads[layer]
            heads[layer].gives_probabilities |= not _PROBABILITIES.isdisjoint(passed)
        except GraphrtError as error:
            found[output.name] = f"Output {output.name!r} {error}."
    return found


def head_from(trace: Trace, rows: np.ndarray) -> Head:
    """The head whose classes are these rows of the trace: [runs, classes]."""
    head, labels = Head(trace.layers[rows[0, 0]], rows.shape[1]), np.full(len(trace.layers) + 1, -1)
    labels[rows] = np.arange(head.classes)

    def runs_in(some: np.ndarray, node: Node) -> tuple[int, ...]:
        each = labels[some]
        firsts = np.flatnonzero(each.max(0) == 0)
        places = (firsts[:, None] + np.arange(head.classes)).ravel()
        if not np.array_equal(places, np.flatnonzero(each.max(0) >= 0)):
            raise _in_the_way(head, node)
        if (each[:, places] != np.tile(np.arange(head.classes), len(firsts))).any():
            raise _in_the_way(head, node)
        return tuple(firsts.tolist())

    for name, found in trace.values.items():
        if runs := runs_in(found.rows, trace.g.producers[name]):
            head.values[name], head.runs[name] = found.axis, len(runs)
    for node, name in trace.stuck:
        if name in head.values:
            raise _in_the_way(head, node)
    sizes = [Size(*item[:4], len(runs_in(item.rows, item.node))) for item in trace.counts]
    changing = {size.node for size in sizes if size.runs}
    head.sizes += [size for size in sizes if size.node in changing]
    operands = [(item, runs) for item in trace.operands if (runs := runs_in(item.rows, item.node))]
    own, biased = {item.node for item, _ in operands}, set[Node]()
    for item, runs in operands:
        layer = trace.layers[item.rows[0, runs[0]]]
        is_bias = item.start == 0 and item.node.kind != "sub" and layer not in biased
        biased.update([layer] * is_bias)
        param, axis = _parameter_behind(trace.g, head, own, item, len(runs))
        head.operands.append(PerClass(*item[:4], runs, param, axis, is_bias))
    return head


def retyped(declared: TensorType, name: str, head: Head, classes: int) -> TensorType:
    """The type that a file declares for the value `name`, once the head has so many classes."""
    if name not in head.values or declared.shape is None:
        return declared
    axis, runs, dims = head.values[name], head.runs[name], list(declared.shape)
    for index, dim in enumerate(dims):
        if isinstance(dim, int) and axis in (index, index - len(dims)):
            dims[index] = dim + runs * (classes - head.classes)
        elif isinstance(dim, int) and axis is None and dim % head.classes == 0:
            dims[index] = None
    return replace(declared, shape=tuple(dims))


def _last_layer(g: Graph, name: str) -> tuple[Node, list[str]]:
    passed: list[str] = []
    while True:
        node = g.producers.get(name)
        through = f", through {', '.join(dict.fromkeys(reversed(passed)))}" if passed else ""
        if node is None:
            raise GraphrtError(f"comes from {name!r}{through}, without any layer")
        if node.kind in LAYERS and node.inputs[1] in g.fixed:
            if {"relu", "batch_norm"} <= set(passed):
                raise GraphrtError(f"comes from the {node.label}{through}, as features do")
            if channel_count(g, node) is None:
                groups = f" in {node.attrs['groups']} groups" if node.attrs.get("groups", 1) != 1 else ""
                raise GraphrtError(f"comes from the {node.label}, with weights {g.type(node.inputs[1])}{groups}")
            return node, passed
        sources = [source for source in node.data_inputs() if source not in g.fixed]
        sources = [name for name in sources if name == node.inputs[0]] if node.kind in _SELECTIONS else sources
        if node.signature.quantized or node.kind == "stop_gradient" or any(_is_sums(g, name) for name in sources):
            raise GraphrtError(f"comes from the quantised {node.label}{through}: dequantize the model first")
        if not (node.kind in _AFTER_A_HEAD or node.signature.reshapes or node.signature.pools) or len(sources) != 1:
            raise GraphrtError(f"comes from the {node.label}{through}, which is not a layer with stored weights")
        passed.append(node.kind)
        name = sources[0]


def _is_sums(g: Graph, name: str) -> bool:
    """Whether this is an integer product's result, as floats."""
    product = (cast := g.producer(name, "cast")) and g.producer(cast.inputs[0])
    return bool(product and product.signature.quantized and product.signature.product)


def _in_the_way(head: Head, node: Node) -> GraphrtError:
    return GraphrtError(
        f"comes from the {head.layer.label}, but the {node.label} after it depends on its {head.classes} classes: "
        f"cut the model at {head.layer.outputs[0]!r} or another value before that op"
    )


def _is_view(node: Node) -> bool:
    """Whether it merely presents its operand in another shape or dtype."""
    return node.signature.reshapes or node.signature.casts or node.kind == "transpose"


def _serves_only(g: Graph, name: str, own: set[Node]) -> bool:
    """Several levels of a detector may share one layer."""
    readers = (node for node in g.readers[name] if name in node.data_inputs())
    return all(node in own or (_is_view(node) and _serves_only(g, node.outputs[0], own)) for node in readers)


def _parameter_behind(g: Graph, head: Head, own: set[Node], item: Operand, runs: int) -> tuple[str | None, int]:
    """Follow the operand back to a parameter that serves only the nodes in `own`."""
    name, axis, width = item.node.inputs[item.position], item.axis, item.rows.shape[1]
    views: dict[str, int | None] = {}
    sizes: list[Size] = []
    while _serves_only(g, name, own):
        views[name] = axis
        if name in g.weights:
            head.values |= views
            head.runs |= dict.fromkeys(views, runs)
            head.sizes += sizes
            return name, axis
        view = g.producer(name)
        if view is None or not _is_view(view):
            break
        if (before := g.type(view.inputs[0]).shape) is None or (after := g.type(name).shape) is None:
            break
        if view.kind == "transpose":
            axis = (view.attr("perm") or range(len(before))[::-1])[axis] % len(before)
        elif view.signature.reshapes:
            if (place := place_after_reshape(after, axis, before, width)) is None:
                break
            if view.kind == "reshape" and (g.literals(view.inputs[1]) or [None] * len(after))[axis] != -1:
                sizes.append(Size(view, 1, axis, width, runs))
            axis = place
        name = view.inputs[0]
    return None, item.axis
