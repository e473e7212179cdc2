"""What is checked before any node is lowered, and the order in which nodes are."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import onnx

from graphrt.convert import custom
from graphrt.convert.onnx.registry import lowering_for
from graphrt.errors import GraphrtError
from graphrt.ir.verify import MAX_NESTING, MAX_OPS

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MAX_DEPTH = 2 * MAX_NESTING  # Of subgraphs and function calls together.

Functions = Mapping[tuple[str, str], onnx.FunctionProto]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if _domain(domain) else str(name)  # Protobuf gives bytes for text that is not UTF-8.


def op_type_of(node: onnx.NodeProto) -> str:
    return _qualified(node.domain, node.op_type)


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(_qualified(item.domain, item.name), item.overload): item for item in model.functions}


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    opsets = {_domain(item.domain): item.version for item in owner.opset_import}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise GraphrtError(
            f"It uses opset {opsets['']}, and the newest that this graphrt knows is {NEWEST_OPSET}. "
            "Upgrade graphrt, or export the model with an older opset."
        )
    return opsets


def opset_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> int:
    domain = _domain(node.domain)
    if not domain and domain not in opsets:
        raise GraphrtError("It does not say which opset it uses. The file is incomplete, or is not an ONNX model.")
    return opsets.get(domain, 1)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def handler_of(node: onnx.NodeProto, opset: int, functions: Functions) -> Any:
    """What lowers the node: a Lowering, a user's function, a FunctionProto, or None."""
    op_type = op_type_of(node)
    builtin, function = lowering_for(op_type, opset), functions.get((op_type, node.overload))
    if op_type == node.op_type and opset < OLDEST_OPSET and not _same_as_in_oldest(op_type, opset):
        builtin = None
    if builtin is None and ("onnx", op_type) in custom.LOWERINGS:
        return custom.LOWERINGS["onnx", op_type]
    return builtin if function is None else function


@cache
def _same_as_in_oldest(op_type: str, opset: int) -> bool:
    if not onnx.defs.has(op_type, OLDEST_OPSET):
        return False
    return onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset


def survey(model: onnx.ModelProto) -> None:
    """Refuse a model with unsupported ops, or one that its functions would make too large, without expanding them."""
    functions = functions_of(model)
    unsupported: Counter[str] = Counter()
    sizes: dict[tuple[str, str], tuple[int, int] | None] = {}  # None while the function is being measured.

    def measure(nodes: Sequence[onnx.NodeProto], opsets: Mapping[str, int], level: int) -> tuple[int, int]:
        """How many nodes these expand to, and how deep they nest."""
        count, depth = len(nodes), 0
        for node in nodes if level <= MAX_DEPTH else ():
            parts = [measure(graph.node, opsets, level + 1) for graph in subgraphs(node)]
            opset = opset_of(node, opsets)
            handler = handler_of(node, opset, functions)
            if isinstance(handler, onnx.FunctionProto):
                parts.append(measure_call(node, handler, opsets, level + 1))
            elif handler is None and op_type_of(node) != "Constant":
                too_old = lowering_for(op_type_of(node), NEWEST_OPSET) is not None
                unsupported[op_type_of(node) + f" at opset {opset}" * too_old] += 1
            for inner_count, inner_depth in parts:
                count, depth = count + inner_count, max(depth, inner_depth + 1)
        if level + depth > MAX_DEPTH:
            raise GraphrtError(
                f"Its subgraphs and functions are nested more than {MAX_DEPTH} deep, which is the limit."
            )
        if count > MAX_OPS:
            raise GraphrtError(f"With its functions expanded it has more than {MAX_OPS:,} nodes, which is the limit.")
        return count, depth

    def measure_call(
        node: onnx.NodeProto, function: onnx.FunctionProto, opsets: Mapping[str, int], level: int
    ) -> tuple[int, int]:
        key = op_type_of(node), node.overload
        if any(item.HasField("g") or item.graphs for item in (*node.attribute, *function.attribute_proto)):
            raise GraphrtError(f"The function {key[0]!r} takes a graph as an attribute, which is not supported.")
        if key not in sizes:
            sizes[key] = None
            sizes[key] = measure(function.node, {**opsets, **opsets_of(function)}, level)
        if (size := sizes[key]) is None:
            raise GraphrtError(f"The function {key[0]!r} calls itself, which ONNX forbids.")
        return size

    measure(model.graph.node, opsets_of(model), 0)
    if unsupported:
        listed = ", ".join(f"{name} ({count})" for name, count in unsupported.most_common())
        raise GraphrtError(
            f"It holds ops that are not supported: {listed}. Export it without them, with opset {OLDEST_OPSET} "
            f'to {NEWEST_OPSET}, or map each with @graphrt.lowering("onnx", NAME).'
        )


def in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, each after those that it reads from, and otherwise as the file has them."""
    nodes = list(nodes)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for index, node in enumerate(nodes):
        sources = {makers[name] for name in _reads(node) if name in makers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        yield nodes[index := heapq.heappop(ready)]
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := next((node for node, count in zip(nodes, waiting, strict=True) if count), None):
        raise GraphrtError(f"The graph has a cycle, at or before the {stuck.op_type} node {label_of(stuck)!r}.")


def label_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _reads(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        used = {item.name for item in graph.output}.union(*map(_reads, graph.node))
        used -= {item.name for item in (*graph.input, *graph.initializer)}
        used -= {item.values.name for item in graph.sparse_initializer}
        names |= used - {name for inner in graph.node for name in inner.output}
    return names
