"""What a case is written with. This runs under Paddle's Python, not graphrt's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import _C_ops

FORMAT = "pir" if paddle.__version__ >= "3" else "legacy"
LEGACY = FORMAT == "legacy"


class Spec(NamedTuple):
    """An input. A negative size is declared as dynamic, and its magnitude is used for the data."""

    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

    @property
    def declared(self):
        return [-1 if n < 0 else n for n in self.shape]

    def sample(self, rng):
        return np.asarray(self.draw(rng, tuple(map(abs, self.shape))))


def floats(*shape, low=-2.0, high=2.0, dtype="float32"):
    return Spec(shape, lambda rng, size: rng.uniform(low, high, size).astype(dtype))


def ints(*shape, low=0, high, dtype="int64"):
    return Spec(shape, lambda rng, size: rng.integers(low, high, size).astype(dtype))


def bools(*shape):
    return Spec(shape, lambda rng, size: rng.random(size) < 0.5)


def given(values, dtype, shape=None):
    return Spec(shape or np.shape(values), lambda rng, size: np.array(values, dtype))


def boxes(*shape, extent=1.0):
    def draw(rng, size):
        corner = rng.uniform(0, 0.6, (*size[:-1], 2))
        return (extent * np.concatenate([corner, corner + rng.uniform(0.1, 0.4, corner.shape)], -1)).astype("float32")

    return Spec((*shape, 4), draw)


class Case(NamedTuple):
    function: Callable
    inputs: tuple[Spec, ...]
    is_network: bool
    gradients: bool
    like: Callable | None  # Gives the expected results, where Paddle can export the case but not run it on a CPU.
    rewrite: Callable | None  # Changes the exported model, given its prefix and a sample of its inputs.


CASES: dict[str, Case] = {}


def add(name, function, inputs, *, only=None, is_network=False, gradients=False, like=None, rewrite=None):
    assert name not in CASES, name
    if only in (None, FORMAT):
        CASES[name] = Case(function, inputs, is_network, gradients, like, rewrite)


def case(*inputs, only=None, like=None):
    """A function from tensors to a list of tensors, which is built as a static program."""
    return lambda function: add(function.__name__, function, inputs, only=only, like=like)


def network(*inputs, only=None, gradients=True):
    """A Layer's class, or a function that returns a Layer. It is exported with paddle.jit.save, as users do."""
    return lambda function: add(function.__name__, function, inputs, only=only, is_network=True, gradients=gradients)


def raw(type_, inputs, outputs="Out", /, **attrs):
    """Add a legacy op that Paddle 2.6's Python API no longer writes. `outputs` lists slots, as "Out" or "Out:int32"."""
    helper = paddle.base.layer_helper.LayerHelper(type_)
    slots = [(*slot.split(":"), "float32")[:2] for slot in outputs.split()]
    results = [helper.create_variable_for_type_inference(dtype) for _, dtype in slots]
    by_slot = {slot: [y for (own, _), y in zip(slots, results, strict=True) if own == slot] for slot, _ in slots}
    helper.append_op(type=type_, inputs=inputs, outputs=by_slot, attrs=attrs)
    return results


def either(name, inputs, outputs="Out", /, **attrs):
    """An op that has no Python function in one version. `inputs` and `attrs` are in the order of Paddle 3's."""
    if LEGACY:
        return raw(name, {slot: x for slot, x in inputs.items() if x is not None}, outputs, **attrs)
    return paddle.utils.flatten(getattr(_C_ops, name)(*inputs.values(), *attrs.values()))


def retired(type_, inputs, outputs, /, **attrs):
    """Add a legacy op that this Paddle lacks. `outputs` has shapes by slot. It gets its name once it is exported."""
    block = paddle.static.default_main_program().global_block()
    results = {slot: block.create_var(shape=shape, dtype="float32") for slot, shape in outputs.items()}
    op = raw("share_data", {"X": next(iter(inputs.values()))})[0].op.desc
    op.remove_input("X")
    op.remove_output("Out")
    for assign, slots in ((op.set_input, inputs), (op.set_output, results)):
        for slot, variable in slots.items():
            assign(slot, [variable.name])
    for name, value in {"retired": type_, **attrs}.items():
        op._set_attr(name, value)
    return list(results.values())


def constant(values, dtype="int64"):
    return paddle.assign(np.array(values, dtype))


def multiclass_nms(boxes, scores, counts, score_threshold, top, keep, iou, normalized, eta, background):
    """As PaddleDetection calls it. A legacy program gets every version of the op."""
    if not LEGACY or paddle.in_dynamic_mode():
        return [
            _C_ops.multiclass_nms3(boxes, scores, counts, score_threshold, top, keep, iou, normalized, eta, background)
        ]
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    attrs = {"score_threshold": score_threshold, "nms_top_k": top, "keep_top_k": keep, "nms_threshold": iou}
    attrs |= {"normalized": normalized, "nms_eta": eta, "background_label": background}
    older = [("multiclass_nms", "Out"), ("multiclass_nms2", "Out Index:int32")] if counts is None else []
    versions = [*older, ("multiclass_nms3", "Out Index:int32 NmsRoisNum:int32")]
    return [raw(name, inputs, outputs, **attrs) for name, outputs in versions]
