"""What is checked before any node is lowered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from graphrt.convert import custom
from graphrt.convert.onnx.messages import is_message
from graphrt.convert.onnx.nodes import Nodes, PlainNode, domain_of, graphs_in, qualified
from graphrt.convert.onnx.registry import lowering_for
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.verify import MAX_NESTING, MAX_OPS

if TYPE_CHECKING:
    import onnx

OLDEST_OPSET, NEWEST_OPSET = 7, 29
MAX_DEPTH = 2 * MAX_NESTING  # Of subgraphs and function calls together.

Functions = Mapping[tuple[str, str], "onnx.FunctionProto"]


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(qualified(item.domain, item.name), item.overload): item for item in model.functions}


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    opsets = {domain_of(item.domain): item.version for item in owner.opset_import}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise GraphrtError(
            f"It uses opset {opsets['']}, and the newest that this graphrt knows is {NEWEST_OPSET}. "
            "Upgrade graphrt, or export the model with an older opset."
        )
    return opsets


def opset_of(node: PlainNode, opsets: Mapping[str, int]) -> int:
    if not node.domain and "" not in opsets:
        raise GraphrtError("It does not say which opset it uses. The file is incomplete, or is not an ONNX model.")
    return opsets.get(node.domain, 1)


def handler_of(node: PlainNode, opset: int, functions: Functions) -> Any:
    """What lowers the node: a Lowering, a user's function, a FunctionProto, or None."""
    op_type = node.op_type
    builtin = lowering_for(op_type, opset)
    if opset < OLDEST_OPSET and not node.domain and not _same_as_in_oldest(op_type, opset):
        builtin = None
    if builtin is None and ("onnx", op_type) in custom.USER_LOWERINGS:
        return custom.USER_LOWERINGS["onnx", op_type]
    return functions.get((op_type, node.overload), builtin)


@cache
def _same_as_in_oldest(op_type: str, opset: int) -> bool:
    defs = require("onnx.defs", extra="convert")
    return not defs.has(op_type) or (
        defs.has(op_type, OLDEST_OPSET) and defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset
    )


def survey(model: onnx.ModelProto, functions: Functions, index: Nodes) -> None:
    """Refuse a model with unsupported ops, or one that its functions would make too large, without expanding them."""
    unsupported: Counter[str] = Counter()
    sizes: dict[tuple[str, str], tuple[int, int] | None] = {}  # None while the function is being measured.

    def measure(nodes: Sequence[PlainNode], opsets: Mapping[str, int], level: int) -> tuple[int, int]:
        """How many nodes these expand to, and how deep they nest."""
        count, depth = len(nodes), 0
        for node in nodes if level <= MAX_DEPTH else ():
            opset = opset_of(node, opsets)
            if node.op_type == "Constant":
                continue
            parts = [measure(index.of(graph), opsets, level + 1) for graph in node.graphs]
            handler = handler_of(node, opset, functions)
            if is_message(handler, "FunctionProto"):
                parts.append(measure_call(node, handler, opsets, level + 1))
            elif handler is None:
                too_old = lowering_for(node.op_type, NEWEST_OPSET) is not None
                unsupported[node.op_type + f" at opset {opset}" * too_old] += 1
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
        node: PlainNode, function: onnx.FunctionProto, opsets: Mapping[str, int], level: int
    ) -> tuple[int, int]:
        key = node.op_type, node.overload
        if node.graphs or graphs_in(function.attribute_proto[:]):
            raise GraphrtError(f"The function {key[0]!r} takes a graph as an attribute, which is not supported.")
        if key not in sizes:
            sizes[key] = None
            sizes[key] = measure(index.of(function), {**opsets, **opsets_of(function)}, level)
        if (size := sizes[key]) is None:
            raise GraphrtError(f"The function {key[0]!r} calls itself, which ONNX forbids.")
        return size

    measure(index.of(model.graph), opsets_of(model), 0)
    index, functions = Nodes(), {}  # The two functions are a cycle, which would keep the parsed file in memory.
    if unsupported:
        listed = ", ".join(f"{name} ({count})" for name, count in unsupported.most_common())
        raise GraphrtError(
            f"It holds ops that are not supported: {listed}. Export it without them, with opset {OLDEST_OPSET} "
            f'to {NEWEST_OPSET}, or map each with @graphrt.lowering("onnx", NAME).'
        )
