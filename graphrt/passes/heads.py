"""Find a model's heads: the last linear layer or convolution before an output, and all else that counts its classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphrt.errors import GraphrtError
from graphrt.ir import Dim, Op, TensorType
from graphrt.ir.schema import attributes_of
from graphrt.passes.flow import Flow, data_inputs

_LAYERS = frozenset({"matmul", "conv", "conv_transpose"})
_PROBABILITIES = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid"})
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_RESHAPES = frozenset({"reshape", "flatten", "as_matrix", "squeeze", "unsqueeze"})
_POOLS = frozenset({"global_pool", "avg_pool", "max_pool", "adaptive_pool", "resize"})
_REDUCTIONS = frozenset({"reduce_mean", "reduce_sum", "reduce_max", "argmax", "argmin"})
_SELECTIONS = frozenset({"slice", "gather"})
_IN_PLACE = _PROBABILITIES | {"identity", "cast", "affine", "stop_gradient", "relu", "exp", "log", "clip"}
_AFTER_A_HEAD = _IN_PLACE - {"clip"} | _ARITHMETIC | _RESHAPES | _POOLS | _REDUCTIONS | _SELECTIONS
_AFTER_A_HEAD |= {"transpose", "top_k", "batch_norm"}
_QUANTIZED = frozenset({"quantize", "dequantize", "integer_matmul", "integer_conv", "stop_gradient"})


class PerClass(NamedTuple):
    """An operand with a slice for each class."""

    op: Op
    position: int
    axis: int
    start: float | None  # What a fresh class gets. None stands for random numbers.
    param: str | None  # The parameter that holds it, if that serves nothing else.
    param_axis: int


@dataclass
class Head:
    layer: Op
    classes: int
    gives_probabilities: bool
    operands: list[PerClass] = field(default_factory=list)  # The layer's weight comes first.
    sizes: list[tuple[Op, int, int]] = field(default_factory=list)  # (op, operand, element) that states the count.
    values: dict[str, int | None] = field(default_factory=dict)  # What has the classes, and on which axis, if known.


def find_heads(flow: Flow) -> dict[str, Head | str]:
    """For each output, its head, or a sentence on what stands in the way. Outputs may share a head."""
    found: dict[str, Head | str] = {}
    heads: dict[str, Head] = {}
    for output in flow.program.outputs:
        try:
            layer, passed = _last_layer(flow, output.value)
            if layer.outputs[0] not in heads:
                heads[layer.outputs[0]] = _survey(flow, layer)
            found[output.name] = head = heads[layer.outputs[0]]
            head.gives_probabilities |= not _PROBABILITIES.isdisjoint(passed)
        except GraphrtError as error:
            found[output.name] = f"Output {output.name!r} {error}."
    return found


def retyped(declared: TensorType, name: str, head: Head, classes: int) -> TensorType:
    """The type that a file declares for the value `name`, once the head has so many classes."""
    if name not in head.values or declared.shape is None:
        return declared
    axis, dims = head.values[name], list(declared.shape)
    for index, dim in enumerate(dims):
        if isinstance(dim, int) and dim % head.classes == 0 and axis in (None, index, index - len(dims)):
            dims[index] = None if axis is None else dim // head.classes * classes
    return replace(declared, shape=tuple(dims))


def _last_layer(flow: Flow, name: str) -> tuple[Op, list[str]]:
    passed: list[str] = []
    while True:
        op = flow.producers.get(name)
        through = f", through {', '.join(dict.fromkeys(reversed(passed)))}" if passed else ""
        if op is None:
            raise GraphrtError(f"comes from {name!r}{through}, without any layer")
        if op.kind in _LAYERS and op.inputs[1] in flow.fixed:
            if {"relu", "batch_norm"} <= set(passed):
                raise GraphrtError(f"comes from the {op.label}{through}, as features do")
            return op, passed
        sources = [source for source in data_inputs(op) if source not in flow.fixed]
        sources = [name for name in sources if name == op.inputs[0]] if op.kind in _SELECTIONS else sources
        if op.kind in _QUANTIZED or any(flow.producer(source, "cast") and _is_sums(flow, source) for source in sources):
            raise GraphrtError(f"comes from the quantised {op.label}{through}: dequantize the model first")
        if op.kind not in _AFTER_A_HEAD or len(sources) != 1:
            raise GraphrtError(f"comes from the {op.label}{through}, which is not a layer with stored weights")
        passed.append(op.kind)
        name = sources[0]


def _is_sums(flow: Flow, cast: str) -> bool:
    return flow.producer(flow.producers[cast].inputs[0], "integer_matmul", "integer_conv") is not None


def _survey(flow: Flow, layer: Op) -> Head:
    attrs, shape = attributes_of(layer), flow.shape(layer.inputs[1])
    if shape is None or (layer.kind == "matmul" and len(shape) != 2) or attrs.get("groups", 1) != 1:
        groups = f" in {attrs['groups']} groups" if attrs.get("groups", 1) != 1 else ""
        raise GraphrtError(f"comes from the {layer.label}, with weights {flow.types[layer.inputs[1]]}{groups}")
    axis = int(not attrs["transpose_b"]) if layer.kind == "matmul" else int(layer.kind == "conv_transpose")
    if not isinstance(classes := shape[axis], int) or not classes:
        raise GraphrtError(f"comes from the {layer.label}, whose number of classes is not known")
    head = Head(layer, classes, False)
    _add_operand(flow, head, layer, 1, axis, None)
    if layer.inputs[2:3] not in ((), ("",)):
        _add_operand(flow, head, layer, 2, 0, 0.0)
    head.values[layer.outputs[0]] = -1 if layer.kind == "matmul" or attrs["layout"] == "nhwc" else 1
    for op in flow.program.ops:
        if source := next((n for n in data_inputs(op) if n in head.values and n not in flow.fixed), None):
            _follow(flow, head, op, source)
    return head


def _follow(flow: Flow, head: Head, op: Op, source: str) -> None:
    """Note where the classes are in the results of `op`, and which of its operands count them."""
    axis, shape = head.values[source], flow.shape(source)
    if axis is not None and shape is not None:
        axis %= len(shape)
    known = axis is not None and shape is not None
    if op.kind in _IN_PLACE or op.kind == "cast_like":
        pass
    elif op.kind in _ARITHMETIC:
        axis = _follow_arithmetic(flow, head, op, source, axis)
    elif op.kind in _RESHAPES:
        axis = _follow_reshape(flow, head, op, axis)
    elif op.kind == "transpose" and axis is not None:
        perm = op.attrs.get("perm")
        axis = -1 - axis if perm is None else [n % len(perm) for n in perm].index(axis % len(perm))
    elif op.kind == "batch_norm":
        for position, start in enumerate((1.0, 0.0, 0.0, 1.0), 1):
            _add_operand(flow, head, op, position, 0, start)
    elif op.kind in _POOLS:
        if op.kind == "resize" and op.inputs[2:3] not in ((), ("",)) and known:
            axes = [n % len(shape or ()) for n in op.attrs.get("axes") or range(len(shape or ()))]
            head.sizes += [(op, 2, axes.index(axis))] if axis in axes else []
    elif op.kind in _REDUCTIONS | {"top_k"} and axis is not None and shape is not None:
        reduced = _reduced_axes(flow, op, len(shape))
        if axis in reduced:
            return
        if op.kind != "top_k" and not attributes_of(op)["keepdims"]:
            axis -= sum(n < axis for n in reduced)
    elif op.kind in _SELECTIONS and source == op.inputs[0] and axis is not None and shape is not None:
        axis = _follow_selection(flow, head, op, axis, len(shape))
    else:
        raise _in_the_way(head, op)
    head.values.update(dict.fromkeys(filter(None, op.outputs), axis))


def _in_the_way(head: Head, op: Op) -> GraphrtError:
    return GraphrtError(
        f"comes from the {head.layer.label}, but the {op.label} after it depends on its {head.classes} classes: "
        f"cut the model at {head.layer.outputs[0]!r} or another value before that op"
    )


def _reduced_axes(flow: Flow, op: Op, rank: int) -> list[int]:
    attrs = attributes_of(op)
    listed = [attrs["axis"]] if "axis" in attrs else flow.literals(op.inputs[1]) if any(op.inputs[1:]) else None
    return [n % rank for n in listed or () if n is not None] or list(range(rank))


def _follow_selection(flow: Flow, head: Head, op: Op, axis: int, rank: int) -> int:
    """Taking some positions, such as the last token's, leaves the classes whole."""
    if op.kind == "gather":
        indices, along = flow.shape(op.inputs[1]), attributes_of(op)["axis"] % rank
        if indices is not None and along != axis:
            return axis + (len(indices) - 1) * (along < axis)
    elif any(op.inputs[3:4]):
        axes = flow.literals(op.inputs[3])
        if axes is not None and all(n is not None and n % rank != axis for n in axes):
            return axis
    elif (starts := flow.literals(op.inputs[1])) is not None and len(starts) <= axis:
        return axis
    raise _in_the_way(head, op)


def _follow_arithmetic(flow: Flow, head: Head, op: Op, source: str, axis: int | None) -> int | None:
    position = 1 - op.inputs.index(source)
    name, mine = op.inputs[position], flow.shape(source)
    other = flow.shape(name)
    if name in head.values and name not in flow.fixed:
        return axis
    if other is None or (mine is not None and len(other) > len(mine) and any(n != 1 for n in other[: -len(mine)])):
        raise _in_the_way(head, op)
    start = op.attrs.get("axis", -1)
    if axis is not None and mine is not None:
        place = axis - (len(mine) - len(other) if start < 0 else start)
        axis += max(len(other) - len(mine), 0)
    elif axis is not None and axis < 0 and start < 0:
        place = len(other) + axis
    else:
        place = other.index(head.classes) if head.classes > 1 and head.classes in other else -1
    if not 0 <= place < len(other):
        return axis
    if name in flow.fixed and other[place] == head.classes:
        is_bias = op.kind in ("add", "sub")
        if head.classes > 1 or (is_bias and flow.constant(name) is None):
            _add_operand(flow, head, op, position, place, 0.0 if is_bias else 1.0)
    elif other[place] != 1:
        raise _in_the_way(head, op)
    return axis


def _follow_reshape(flow: Flow, head: Head, op: Op, axis: int | None) -> int | None:
    before, after = flow.shape(op.inputs[0]), flow.shape(op.outputs[0])
    literals = flow.literals(op.inputs[1]) if op.kind == "reshape" else None
    if literals is not None and after is None:
        after = tuple(n if n and n > 0 else None for n in literals)
    if after is None and (op.kind != "reshape" or literals is not None):
        return None
    place = None if after is None else _place_after_reshape(before, axis, after, head.classes)
    if after is None or place is None:
        raise _in_the_way(head, op)
    if op.kind == "reshape" and after[place] == head.classes:
        stated = literals[place] if literals else None
        if stated != -1 and not (stated == 0 and place == axis):
            head.sizes.append((op, 1, place))
    elif literals and (literals[place] or 0) > 0:
        raise _in_the_way(head, op)
    return place


def _place_after_reshape(
    before: Sequence[Dim] | None, axis: int | None, after: Sequence[Dim], classes: int
) -> int | None:
    """The axis of the result that has the classes: as many elements must lie on either side of it as did before."""
    places = list(range(len(after)))
    if before is not None and axis is not None:
        sides = before[:axis], before[axis + 1 :]
        places = [n for n in places if _may_equal(sides[0], after[:n]) and _may_equal(sides[1], after[n + 1 :])]
    elif axis == -1:
        places = places[-1:]
    exact = [n for n in places if after[n] == classes]
    open_ = [n for n in places if not isinstance(after[n], int) and classes > 1 and axis is not None]
    if len(exact) > 1 and classes > 1:
        return axis if axis in exact else None
    return next(reversed(exact or open_), None)


def _may_equal(first: Sequence[Dim], second: Sequence[Dim]) -> bool:
    """Whether the two lists of dims can have the same product."""
    a, b = (math.prod(n for n in dims if isinstance(n, int)) or 1 for dims in (first, second))
    a_known, b_known = (all(isinstance(n, int) for n in dims) for dims in (first, second))
    return (not a_known or a % b == 0) and (not b_known or b % a == 0)


def _add_operand(flow: Flow, head: Head, op: Op, position: int, axis: int, start: float | None) -> None:
    """Follow the operand back to its parameter, through ops that merely present it in another shape or dtype."""
    name, inner = op.inputs[position], axis
    views: dict[str, int | None] = {}
    sizes: list[tuple[Op, int, int]] = []
    while len(flow.readers[name]) == 1 and name not in flow.outputs:
        views[name] = inner
        if name in flow.params:
            head.operands.append(PerClass(op, position, axis, start, name, inner))
            head.values |= views
            head.sizes += sizes
            return
        view = flow.producer(name, "identity", "cast", "cast_like", "transpose", *_RESHAPES)
        before, after = flow.shape(view.inputs[0]) if view else None, flow.shape(name)
        if view is None or before is None or after is None:
            break
        if view.kind == "transpose":
            inner = (view.attrs.get("perm") or range(len(before))[::-1])[inner] % len(before)
        elif view.kind in _RESHAPES:
            if (place := _place_after_reshape(after, inner, before, head.classes)) is None:
                break
            if view.kind == "reshape" and (flow.literals(view.inputs[1]) or [None] * len(after))[inner] != -1:
                sizes.append((view, 1, inner))
            inner = place
        name = view.inputs[0]
    head.operands.append(PerClass(op, position, axis, start, None, axis))
