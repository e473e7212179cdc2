"""Turn convolutions and matrix products into their CPU ops, with weights folded and packed.

The packing is done by ordinary ops on the parameters. The runtime runs those once for inference, and differentiates
through them for training, so gradients keep the source's names and layouts.
"""

from collections.abc import Collection
from dataclasses import replace

from graphrt.ir import Op, Program, TensorType
from graphrt.ir.schema import attributes_of
from graphrt.passes.exposure import inner_convolutions
from graphrt.passes.rewrite import Rewrite


def lower_products(program: Program, opaque: Collection[str], half: bool, training: bool) -> Program:
    """With `half`, wide float32 weights that feed a matrix product are rounded to bfloat16."""
    new = Rewrite(program, opaque)
    norms = {conv.outputs[0]: op for op in program.ops if (conv := _conv_before(new, op))}
    absorbed = {norm.outputs[0] for norm in norms.values()}
    inner = inner_convolutions(program, opaque)
    for op in program.ops:
        new.origin = op.origin
        if op.kind in opaque or len(op.outputs) != 1 or not op.outputs[0]:
            new.keep(op)
        elif op.kind in ("conv", "conv_transpose") and attributes_of(op)["layout"] == "nchw":
            norm = norms.get(op.outputs[0])
            new.alias[(norm or op).outputs[0]] = _convolution(new, op, norm, half, op.outputs[0] in inner)
        elif op.kind == "matmul":
            new.alias[op.outputs[0]] = _matrix_product(new, op, half, training)
        elif op.kind == "softmax":
            new.keep(replace(op, kind="_softmax"))
        elif op.outputs[0] not in absorbed:
            new.keep(op)
    return new.finish()


def _conv_before(new: Rewrite, norm: Op) -> Op | None:
    """The convolution into which `norm` can be folded: its only reader is this batch norm, and all is float32."""
    if norm.kind != "batch_norm" or norm.kind in new.opaque or len(norm.outputs) != 1 or not norm.outputs[0]:
        return None
    conv = new.producer(norm.inputs[0], "conv")
    if conv is None or len(conv.outputs) != 1 or new.uses[norm.inputs[0]] != 1:
        return None
    weights = new.type(conv.inputs[1])
    if (
        weights.dtype != "float32"
        or not weights.shape
        or "nhwc" in (conv.attrs.get("layout"), norm.attrs.get("layout"))
    ):
        return None
    vectors = [new.type(name) for name in (*filter(None, conv.inputs[2:]), *norm.inputs[1:])]
    return conv if all((item.shape, item.dtype) == (weights.shape[:1], "float32") for item in vectors) else None


def _convolution(new: Rewrite, op: Op, norm: Op | None, half: bool, inner: bool) -> str:
    x, w, bias, *size = (*op.inputs, "")[: max(3, len(op.inputs))]
    attrs = {name: value for name, value in op.attrs.items() if name != "layout"}
    weights, factor = new.type(w), ""
    if norm:
        # A constant may be defined after the convolution, so it is defined again here.
        vectors = [new.add("constant", **c.attrs) if (c := new.producer(v, "constant")) else v for v in norm.inputs[1:]]
        factor, bias = new.add_many("_fold_norm", 2, *vectors, bias, epsilon=attributes_of(norm)["epsilon"])
    half = half and op.kind == "conv" and attrs.get("groups", 1) == 1 and _is_wide(weights)
    packed = new.add("_pack", w, factor)
    if half:
        packed, attrs["half"] = new.add("_round", packed), True
    if inner:
        attrs["inner"] = True
    rank = len(weights.shape) if weights.shape else None
    y = new.add(f"_{op.kind}", new.add("_channels_last", x), packed, bias, *size, **attrs)
    return new.add("_channels_first", y, rank=rank)


def _is_wide(weights: TensorType) -> bool:
    """A narrow product waits for memory, not for arithmetic, so bfloat16 would add only error."""
    return weights.dtype == "float32" and all(isinstance(n, int) and n >= 64 for n in (weights.shape or ())[:2])


def _matrix_product(new: Rewrite, op: Op, half: bool, training: bool) -> str:
    (a, b), attrs = op.inputs, dict(op.attrs)
    weights = new.type(b)
    if weights.dtype == "float32" and len(weights.shape or ()) == 2:
        if not training and attrs.pop("transpose_b", False):
            b = new.add("_pack", b)
        if half and _is_wide(weights):
            b, attrs["half"] = new.add("_round", b), True
    return new.add("_matmul", a, b, **attrs)
