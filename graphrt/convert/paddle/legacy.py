"""Read the protobuf program of Paddle 1.x and 2.x: `.pdmodel` or `__model__`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from graphrt.convert.paddle import proto
from graphrt.convert.paddle.branches import join_branches
from graphrt.convert.paddle.graph import Block, Graph, Node, Weight, check_size, positional
from graphrt.errors import GraphrtError
from graphrt.ir import TensorType

_DENSE, _ARRAY = 7, 13
# Ops list these as outputs, but inference neither changes nor reads them.
_TRAINING_OUTPUTS = {"MeanOut", "VarianceOut", "SavedMean", "SavedVariance", "ReserveSpace", "Reserve", "XShape"}
_TRAINING_OUTPUTS |= {"DropoutState", "OutScale", "OutScales", "OutState", "OutAccum"}
_MEASURE_SCALES = {"fake_quantize_abs_max", "fake_channel_wise_quantize_abs_max"}  # Their OutScale is read.
_ATTRIBUTE_FIELDS = (  # By attribute type.
    *("i", "f", "s", "ints", "floats", "strings", "b", "bools", "block", "l", "blocks", "longs", "doubles"),
    *("var", "vars", "d", "scalar", "scalars"),
)


def read_legacy(data: bytes) -> Graph:
    blocks = proto.parse("Program", data).blocks
    if not blocks:
        raise GraphrtError("It holds no Paddle program.")
    check_size(sum(len(block.ops) for block in blocks), 0)
    variables = {var.name: var for block in reversed(blocks) for var in block.vars if var.type.kind in (_DENSE, _ARRAY)}
    types = {name: _type(var.type) for name, var in variables.items()}
    nodes = _read_nodes(dict(enumerate(blocks)), 0, types, 0)
    inputs = [node.outputs["Out"][0] for node in _by_column(nodes, "feed")]
    outputs = tuple(node.inputs["X"][0] for node in _by_column(nodes, "fetch"))
    for name in inputs:
        if variables[name].type.dense.lod_level:
            raise GraphrtError(
                f"The input {name!r} is a LoD tensor (a batch of sequences of unequal length), which is not supported. "
                "Export the model with padded inputs."
            )
    marks_parameters = any(var.is_parameter for var in variables.values())  # Paddle 2.1 and earlier do not.
    weights = {
        name: Weight(types[name], marks_parameters and not var.is_parameter)
        for name, var in variables.items()
        if var.persistable and var.type.kind == _DENSE
    }
    body = tuple(node for node in nodes if node.type not in ("feed", "fetch"))
    block = Block(body, outputs, {name: types[name] for name in inputs})
    views = _changing_views(block, weights)
    return Graph("legacy", _refreshed(block, views) if views else block, outputs, weights)


def _changing_views(block: Block, weights: Iterable[str]) -> dict[str, Node]:
    """Each result of `share_data` whose source is assigned again, and the op that takes it from that source.

    The result is a view, which shows the source's new value. Paddle relies on that: it puts a loop body's `detach`
    before the loop.
    """
    writes = Counter([*block.args, *weights, *(name for node in block.walk() for name in node.results)])
    views: dict[str, Node] = {}
    for node in block.walk():
        if node.type == "share_data":
            (source,), (view,) = node.operands, node.results
            if writes[view] == 1 and (writes[source] > 1 or source in views):
                views[view] = replace(node, inputs=views.get(source, node).inputs)
    return views


def _refreshed(block: Block, views: dict[str, Node]) -> Block:
    """`block` with each view taken anew wherever it is read."""
    nodes: list[Node] = []
    for node in block.nodes:
        nodes += [views[name] for name in node.operands if name in views]
        nodes.append(replace(node, blocks=tuple(_refreshed(inner, views) for inner in node.blocks)))
    nodes += [views[name] for name in block.results if name in views]
    return replace(block, nodes=tuple(nodes))


def _type(var_type: Any) -> TensorType:
    if var_type.kind == _ARRAY:
        return TensorType(None, proto.tensor_type(var_type.array.tensor).dtype, sequence=True)
    return proto.tensor_type(var_type.dense.tensor)


def _by_column(nodes: tuple[Node, ...], type_: str) -> list[Node]:
    return sorted((node for node in nodes if node.type == type_), key=lambda node: node.attrs["col"])


def _read_nodes(unread: dict[int, Any], index: int, types: dict[str, TensorType], depth: int) -> tuple[Node, ...]:
    check_size(0, depth)
    if index not in unread:
        raise GraphrtError(f"An op runs block {index}, which is missing or belongs to another op.")
    nodes = []
    for op in unread.pop(index).ops:
        inputs, outputs = (
            {slot.name: tuple(slot.variables) for slot in slots if slot.variables} for slots in (op.inputs, op.outputs)
        )
        if op.type not in _MEASURE_SCALES:
            outputs = {slot: names for slot, names in outputs.items() if slot not in _TRAINING_OUTPUTS}
        attrs = {}
        for attr in op.attrs:
            if attr.name.startswith("op_"):  # The call stack, role, name scope and device.
                continue
            if not 0 <= attr.type < len(_ATTRIBUTE_FIELDS):
                raise GraphrtError(f"The attribute {attr.name!r} of a {op.type} op has the unknown type {attr.type}.")
            field = _ATTRIBUTE_FIELDS[attr.type]
            if field in ("var", "vars"):  # An attribute that is computed is an operand.
                inputs[attr.name] = (attr.var,) if field == "var" else tuple(attr.vars)
            else:
                attrs[attr.name] = _value(getattr(attr, field))
        if op.type == "while":
            condition = inputs["Condition"]
            body = Block(_read_nodes(unread, attrs["sub_block"], types, depth + 1), condition)
            nodes.append(Node("while", positional(condition), {}, {}, types, (body,)))
        elif op.type in ("conditional_block", "conditional_block_infer"):
            if not attrs.get("is_scalar_condition"):
                raise GraphrtError("A conditional_block op has is_scalar_condition=False, which is not supported.")
            body = Block(_read_nodes(unread, attrs["sub_block"], types, depth + 1))
            nodes.append(Node("if", positional(inputs["Cond"]), {}, {}, types, (body, Block())))
        else:
            if op.type == "write_to_array":  # It also reads the array, to keep the other items.
                inputs["Out"] = outputs["Out"]
            if op.type == "fake_channel_wise_quantize_abs_max" and attrs.get("is_test"):  # It keeps the stored scales.
                inputs["OutScale"] = outputs.pop("OutScale")
            nodes.append(Node(op.type, inputs, outputs, attrs, types))
    return join_branches(nodes)


def _value(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if hasattr(value, "kind"):
        return {1: value.b, 2: value.i, 3: value.r, 4: complex(value.c.real, value.c.imag)}[value.kind]
    return [_value(item) for item in value]
