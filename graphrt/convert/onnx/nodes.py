"""The nodes of a model's graphs as plain data, each read from protobuf once, and the order in which to lower them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from graphrt.convert.onnx.messages import ATTRIBUTE_FIELDS
from graphrt.errors import GraphrtError

if TYPE_CHECKING:
    import onnx


class PlainNode(NamedTuple):
    op_type: str  # With its domain, outside the standard one.
    domain: str
    overload: str
    label: str
    inputs: list[str]
    outputs: list[str]
    attributes: list[onnx.AttributeProto]
    graphs: list[onnx.GraphProto]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain_of(domain) else str(name)  # Protobuf gives bytes for text that is not UTF-8.


def graphs_in(attributes: Sequence[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    graphs: list[onnx.GraphProto] = []
    for attribute in attributes:
        if (field := ATTRIBUTE_FIELDS.get(attribute.type)) in ("g", "graphs"):
            graphs += [attribute.g] if field == "g" else attribute.graphs[:]
    return graphs


def _plain(node: onnx.NodeProto) -> PlainNode:
    domain, outputs, attributes = domain_of(node.domain), node.output[:], node.attribute[:]  # A slice is quickest.
    op_type, label = qualified(domain, node.op_type), str(node.name or (outputs[0] if outputs else ""))
    return PlainNode(op_type, domain, node.overload, label, node.input[:], outputs, attributes, graphs_in(attributes))


class Nodes:
    """The nodes of each graph and function of one model."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[Any, list[PlainNode]]] = {}  # By the identity of the owner, which is kept alive.

    def of(self, owner: onnx.GraphProto | onnx.FunctionProto) -> list[PlainNode]:
        if id(owner) not in self._read:
            self._read[id(owner)] = owner, [_plain(node) for node in owner.node[:]]
        return self._read[id(owner)][1]

    def in_order(self, owner: onnx.GraphProto | onnx.FunctionProto) -> Iterator[PlainNode]:
        """The nodes, each after those that it reads from, and otherwise as the file has them."""
        nodes = self.of(owner)
        makers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
        reads = [self._reads(node) if node.graphs else node.inputs for node in nodes]
        if all(makers.get(name, -1) < index for index, names in enumerate(reads) for name in names):
            return iter(nodes)
        return _sorted(nodes, [{makers[name] for name in names if name in makers} for names in reads])

    def _reads(self, node: PlainNode) -> set[str]:
        """The node's inputs, and what its subgraphs take from outside."""
        names = set(node.inputs)
        for graph in node.graphs:
            used = {item.name for item in graph.output}.union(*map(self._reads, self.of(graph)))
            used -= {item.name for item in (*graph.input, *graph.initializer)}
            used -= {item.values.name for item in graph.sparse_initializer}
            names |= used - {name for inner in self.of(graph) for name in inner.outputs}
        return names


def _sorted(nodes: Sequence[PlainNode], sources: Sequence[set[int]]) -> Iterator[PlainNode]:
    import heapq

    readers: list[list[int]] = [[] for _ in nodes]
    for index, makers in enumerate(sources):
        for maker in makers:
            readers[maker].append(index)
    waiting = list(map(len, sources))
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        yield nodes[index := heapq.heappop(ready)]
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := next((node for node, count in zip(nodes, waiting, strict=True) if count), None):
        raise GraphrtError(f"The graph has a cycle, at or before the {stuck.op_type} node {stuck.label!r}.")
