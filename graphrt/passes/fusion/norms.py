"""Norms and softmax that were written out as arithmetic, and the scale and bias that follow a norm."""

from collections.abc import Callable
from typing import Any

from graphrt.ir.graph import Graph, Node
from graphrt.passes.fusion.patterns import Call, Pattern, Value, close_to, fusion, number, rewrite, shared

x, scale, bias = Value("x"), Value("scale"), Value("bias")
Axes = tuple[int, ...]


def _kept_axes(g: Graph, node: Node) -> dict[str, Any] | None:
    """The axes of a reduction that keeps its dims, counted from the end."""
    listed = g.facts[node.inputs[1]].numbers if node.inputs[1:] and node.inputs[1] else None
    if not listed or not node.attr("keepdims") or any(type(axis) is not int for axis in listed):
        return None
    if (rank := g.rank(node.inputs[0])) is None:
        return {"axes": (-1,)} if listed == (-1,) else None
    return (
        {"axes": tuple(sorted({axis % rank - rank for axis in listed}))}
        if all(-rank <= n < rank for n in listed)
        else None
    )


def _over_axes(kind: str, operand: Pattern) -> Pattern:
    return Call(kind, operand, details=_kept_axes)


def _pooled_axes(g: Graph, node: Node) -> dict[str, Any] | None:
    rank = g.rank(node.inputs[0]) or 0
    is_mean = node.attr("mode") == "avg" and node.attr("layout") == "nchw" and rank > 2
    return {"axes": tuple(range(2 - rank, 0))} if is_mean else None


def _mean(operand: Pattern) -> Pattern:
    """tf2onnx writes a mean over all but the first two axes as a pool."""
    return _over_axes("reduce_mean", operand) | Call("global_pool", operand, details=_pooled_axes)


_MEAN = _mean(x)
_INVERSE_DEVIATION = (_mean((x - _MEAN) ** 2) + number("epsilon")) ** -0.5
_FACTOR = shared(_INVERSE_DEVIATION * scale)


def _are_last(axes: Axes) -> bool:
    return axes == tuple(range(-len(axes), 0))


@fusion("layer_norm", (x - _MEAN) * _INVERSE_DEVIATION)
def layer_norm(g: Graph, x: str, axes: Axes, epsilon: float) -> str | None:
    """Over the spatial axes of an image, it is an instance norm, which can take the channels in either place."""
    rank = g.rank(x)
    if rank is None:
        return None
    if len(axes) == rank - 2 > 1 and axes in (tuple(range(2 - rank, 0)), tuple(range(1 - rank, -1))):
        has_channels = type(channels := g.facts[x].shape[1 if _are_last(axes) else -1]) is int and channels > 0
        if has_channels:
            return g.op("group_norm", x, epsilon=epsilon, layout="nchw" if _are_last(axes) else "nhwc")
    return _norm_over(g, "layer_norm", x, axes, epsilon)


def _norm_over(g: Graph, kind: str, x: str, axes: Axes, epsilon: float) -> str | None:
    """One inner axis, such as an image's channels, is moved to the end and back. In memory it usually is there."""
    if _are_last(axes):
        return g.op(kind, x, axis=axes[0], epsilon=epsilon)
    if len(axes) > 1:
        return None
    rank = g.rank(x) or 0
    there = (*(axis for axis in range(rank) if axis != rank + axes[0]), rank + axes[0])
    y = g.op(kind, g.op("transpose", x, perm=there), axis=-1, epsilon=epsilon)
    return g.op("transpose", y, perm=tuple(map(there.index, range(rank))))


@fusion("layer_norm", x * _FACTOR + (bias - _MEAN * _FACTOR))
def tensorflow_layer_norm(g: Graph, x: str, scale: str, bias: str, axes: Axes, epsilon: float) -> str | None:
    vectors = [_per_element(g, name, x, axes[0]) for name in (scale, bias)]
    if not _are_last(axes) or not all(vectors):
        return None
    return g.op("layer_norm", x, *vectors, axis=axes[0], epsilon=epsilon)


def _filled(value: float) -> Pattern:
    def is_vector_of_it(g: Graph, expand: Node) -> dict[str, Any] | None:
        return {} if g.facts[expand.inputs[0]].values == (value,) and g.rank(expand.outputs[0]) == 1 else None

    return Call("expand", details=is_vector_of_it)


def _with_listed(key: str) -> Callable[[Graph, Node], Any]:
    """Bind the elements of the second operand."""
    return lambda g, node: {key: g.facts[node.inputs[1]].values} if node.inputs[1:] and node.inputs[1] else None


_ROWS = Call("reshape", x, details=_with_listed("rows"))
_ROW_MEAN = _over_axes("reduce_mean", _ROWS)
_ROW_NORM = Call(
    "batch_norm",
    _ROWS,
    _filled(1),
    _filled(0),
    Call("squeeze", _ROW_MEAN, details=_with_listed("listed")),
    shared(Call("reduce_sum", (_ROWS - _ROW_MEAN) ** 2, details=_with_listed("listed")) * number("share")),
    details=lambda g, node: {"norm": node} if node.attr("layout") == "nchw" and g.rank(node.inputs[4]) == 1 else None,
)


@fusion("layer_norm", Call("reshape", _ROW_NORM, details=_with_listed("shape")))
def keras_layer_norm(
    g: Graph, x: str, rows: Any, shape: Any, axes: Axes, listed: Any, share: float, norm: Node
) -> str | None:
    """Keras takes each row for a channel of a batch norm."""
    dims = g.facts[x].shape
    if not dims or shape != dims or rows != (1, -1, dims[-1], 1) or (axes, listed) != ((-4, -2, -1), (0, 2, 3)):
        return None
    if type(dims[-1]) is not int or not close_to(share * dims[-1], 1, g.facts[x].dtype):
        return None
    return g.op("layer_norm", x, epsilon=norm.attr("epsilon"))


@fusion("rms_norm", x * (_mean(x**2) + number("epsilon")) ** -0.5)
def rms_norm(g: Graph, x: str, axes: Axes, epsilon: float) -> str | None:
    return _norm_over(g, "rms_norm", x, axes, epsilon) if g.rank(x) else None


_POWERS = Call("exp", x - _over_axes("reduce_max", x))


@fusion("softmax", _POWERS / _over_axes("reduce_sum", _POWERS))
def softmax(g: Graph, x: str, axes: Axes) -> str | None:
    return g.op("softmax", x, axis=axes[0]) if len(axes) == 1 else None


def _per_element(g: Graph, name: str, x: str, axis: int) -> str:
    """`name` shaped as the dims of `x` from `axis` on, if it has a value for each element of those, or else ""."""
    shape, whole = g.facts[name].shape, g.facts[x].shape
    if not shape or not whole or g.facts[name].dtype != g.facts[x].dtype or len(shape) > len(whole):
        return ""
    dims = whole[axis:]
    if shape != (1,) * (len(shape) - len(dims)) + dims:
        is_vector = len(shape) == len(dims) == 1 and type(dims[0]) is not int and shape[0] != 1
        return name if is_vector else ""  # Such a vector broadcasts in the norm as it did outside.
    if len(shape) == len(dims):
        return name
    return g.op("reshape", name, g.constant(dims)) if all(type(n) is int and n for n in dims) else ""


def _per_channel(g: Graph, name: str, x: str, layout: str) -> str:
    """`name` as a vector, if it has a value for each channel of `x`, or else ""."""
    shape, whole = g.facts[name].shape, g.facts[x].shape
    if not shape or not whole or g.facts[name].dtype != g.facts[x].dtype or len(shape) > len(whole):
        return ""
    at = 1 if layout == "nchw" else len(whole) - 1
    fits = (1,) * (len(whole) - len(shape)) + shape == tuple(n if i == at else 1 for i, n in enumerate(whole))
    return g.op("reshape", name, g.constant([-1])) if fits and type(whole[at]) is int else ""


def _norm_and_operand(g: Graph, node: Node, *kinds: str) -> tuple[Node, str] | None:
    for result, other in (node.inputs, node.inputs[::-1]):
        if (norm := g.sole(result, *kinds)) and g.broadcasts_plainly(node):
            return norm, other
    return None


@rewrite("", "mul", "add")
def norm_weights(g: Graph, node: Node) -> str | None:
    """A layer or RMS norm takes the scale, and then the bias, that it does not have yet."""
    if not (found := _norm_and_operand(g, node, "layer_norm", "rms_norm")):
        return None
    norm, other = found
    vector = _per_element(g, other, norm.inputs[0], norm.attr("axis"))
    return _with_vector(g, norm, node.kind, vector) if vector else None


def _with_vector(g: Graph, norm: Node, kind: str, vector: str) -> str | None:
    x, scale, bias = (*norm.inputs, "", "")[:3]
    taken = bias or (scale if kind == "mul" else norm.kind == "rms_norm")
    return None if taken else g.op(norm.kind, x, *([vector] if kind == "mul" else [scale, vector]), **norm.attrs)


@rewrite("", "mul", "add", needs=["transpose"])
def moved_norm_weights(g: Graph, node: Node) -> str | None:
    """The same for a norm over the channels, whose result has been moved back."""
    if not (found := _norm_and_operand(g, node, "transpose")):
        return None
    back, other = found
    norm, rank = g.sole(back.inputs[0], "layer_norm", "rms_norm"), g.rank(back.outputs[0]) or 0
    if not norm or norm.attr("axis") != -1 or tuple(back.attr("perm") or ()) != (0, rank - 1, *range(1, rank - 1)):
        return None
    vector = _per_channel(g, other, back.outputs[0], "nchw")
    y = vector and _with_vector(g, norm, node.kind, vector)
    return g.again(back, {0: y})[0] if y else None


@rewrite("", "mul", "add", needs=["group_norm"])
def group_norm_weights(g: Graph, node: Node) -> str | None:
    """A group norm's scale and bias are multiplied or added to instead of its result."""
    if not (found := _norm_and_operand(g, node, "group_norm")):
        return None
    norm, other = found
    x, scale, bias = (*norm.inputs, "", "")[:3]
    if not (vector := _per_channel(g, other, x, norm.attr("layout"))):
        return None
    wanted = g.facts[vector].dtype, g.facts[vector].shape
    if any((g.facts[name].dtype, g.facts[name].shape) != wanted for name in (scale, bias) if name):
        return None
    if node.kind == "mul":
        scale, bias = g.op("mul", scale, vector) if scale else vector, bias and g.op("mul", bias, vector)
    else:
        bias = g.op("add", bias, vector) if bias else vector
    return g.op("group_norm", x, scale, bias, **norm.attrs)


@rewrite("group_norm", "reshape", needs=["group_norm"])
def group_norm(g: Graph, node: Node) -> str | None:
    """PyTorch writes an instance norm of [batch, groups, -1], between two reshapes."""
    norm = g.sole(node.inputs[0], "group_norm")
    if not norm or norm.attr("groups") is not None or norm.attr("layout") != "nchw":
        return None
    if not (split := g.sole(norm.inputs[0], "reshape")):
        return None
    x = split.inputs[0]
    whole, grouped = g.facts[x].shape, g.facts[norm.inputs[0]].shape
    if not whole or not grouped or len(whole) < 3 or len(grouped) != 3 or grouped[0] != whole[0]:
        return None
    channels, groups = whole[1], grouped[1]
    if g.facts[node.inputs[1]].values != whole or type(channels) is not int or type(groups) is not int:
        return None
    if not groups or channels % groups or any(g.facts[name].shape != (groups,) for name in norm.inputs[1:] if name):
        return None
    repeats = g.constant([channel * groups // channels for channel in range(channels)])
    vectors = [name and g.op("gather", name, repeats) for name in norm.inputs[1:]]
    return g.op("group_norm", x, *vectors, **{**norm.attrs, "groups": groups})


FUSIONS = (
    *(layer_norm, tensorflow_layer_norm, keras_layer_norm, rms_norm, softmax),
    *(norm_weights, moved_norm_weights, group_norm_weights, group_norm),
)
