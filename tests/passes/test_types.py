"""Type inference says only what real runs bear out, and says enough."""

from dataclasses import replace

import numpy as np
import pytest

import graphrt
from graphrt.ir import Input, TensorType
from graphrt.ir.facts import like_first
from graphrt.ir.inference import infer, infer_types
from graphrt.ir.schema import SIGNATURES, every_signature
from tests.kernels.gradient_rows import ROWS
from tests.kernels.test_gradients import build
from tests.passes.checked_run import CheckedRun
from tests.passes.random_programs import RandomProgram

CONTROL = {"if", "loop", "scan", "sequence_map", "run_program", "run_program_grad"}


def declaring(program, values, shape_of):
    types = (Input(name, TensorType(shape_of(values[name]), values[name].dtype.name)) for name, _ in program.inputs)
    return replace(program, inputs=tuple(types))


def assert_sound(program, values):
    """Gives the tally for inputs of fixed shapes."""
    for shape_of in (lambda x: None, lambda x: ("n",) * x.ndim, lambda x: x.shape):
        tally = CheckedRun(declaring(program, values, shape_of), values).tally
    return tally


def test_every_public_op_has_a_rule():
    missing = {kind for kind, item in every_signature().items() if not item.types and kind[0] != "_"}
    assert missing == {"save_combine", "load_combine"}, "Give the op `types`."


def test_each_ops_dtype_and_rank_is_found():
    for row in ROWS:
        if row.kind not in CONTROL:
            tally = assert_sound(*build(row, np.float32))
            assert not (tally[row.kind, "dtype"] or tally[row.kind, "rank"]), row


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_get_every_dim(seed):
    case = RandomProgram(seed)
    tally = assert_sound(case.program, case.inputs | case.params)
    assert not [key for key, count in tally.items() if key[1] != "results" and count]


@pytest.mark.parametrize("name", ["transformer_legacy", "transformer_pir", "cond_while_pir", "int_shapes_legacy"])
def test_saved_models(corpus, name):
    model = graphrt.load(corpus / "paddle" / name)
    with np.load(corpus / "paddle" / name / "io_0.npz") as arrays:
        inputs = {key[3:]: arrays[key] for key in arrays if key.startswith("in.")}
    tally = CheckedRun(model.program, inputs | dict(model.params)).tally
    assert not [key for key, count in tally.items() if key[1] in ("dtype", "rank") and count]


def test_a_wrong_rule_is_noticed(monkeypatch):
    monkeypatch.setitem(SIGNATURES, "transpose", replace(SIGNATURES["transpose"], types=like_first))
    b = graphrt.Builder()
    b.output("y", b.op("transpose", b.input("x", ["a", "b"], "float32")))
    with pytest.raises(AssertionError):
        CheckedRun(b.build(), {"x": np.ones((2, 3), np.float32)})


def test_dims_are_followed_through_shape_arithmetic():
    b = graphrt.Builder()
    x = b.input("x", ["batch", "time", 12], "float16")
    first = b.op("unsqueeze", b.op("gather", b.op("shape", x), 0), [0])
    second = b.op("slice", b.op("shape", x), [1], [2])
    heads = b.op("reshape", x, b.op("concat", first, second, [-1], b.op("div", b.op("shape", x, start=2), [3])))
    rows = b.op("reshape", heads, b.op("concat", b.op("mul", first, second), [-1]), allow_zero=True)
    scale = b.op("sqrt", b.op("cast", b.op("shape", heads, start=-1), dtype="float32"))
    inference = infer(b.build())
    assert inference.types[heads] == TensorType(("batch", "time", 3, 4), "float16")
    assert inference.types[rows] == TensorType((None, 12), "float16")
    assert (inference.constant(scale).tolist(), inference.constant(first)) == ([2.0], None)


@pytest.mark.parametrize("sizes", [(0, 3), (2, 0), (0, 0), (2, 3)])
def test_a_size_of_zero_changes_what_reshape_and_concat_mean(sizes):
    b = graphrt.Builder()
    x, y = b.input("x", ["a", "b"], "float32"), b.input("y", ["c", 5], "float32")
    b.op(
        "shape", b.op("concat", b.op("expand", np.float32(1), b.op("concat", b.op("shape", x, end=1), [7])), y, axis=1)
    )
    b.op("shape", b.op("reshape", y, b.op("concat", b.op("mul", b.op("shape", x, end=1), [1]), [-1])))
    CheckedRun(b.build(), {"x": np.ones(sizes, np.float32), "y": np.ones((2, 5), np.float32)})


def test_a_loops_state_keeps_only_what_every_step_keeps():
    body = graphrt.Builder()
    _, going = body.input("i"), body.input("going")
    grown, kept = body.input("grown", [1, 4], "int8"), body.input("kept")  # What a body declares is not checked.
    longer = body.op("concat", grown, grown)
    for index, value in enumerate([going, longer, body.op("neg", kept), kept]):
        body.output(f"out{index}", value)
    b = graphrt.Builder()
    x = b.input("x", [1, 4], "float32")
    results = b.ops("loop", 3, None, x, x, body=body.build(), carried=2, outputs=3)
    program = b.build()
    inference = infer(program)
    assert [inference.types[name].shape for name in results] == [(None, 4), (1, 4), (3, 1, 4)]
    assert inference.inner(program.ops[-1], "body").types[longer] == TensorType((None, 4), "float32")
    CheckedRun(program, {"x": np.ones((1, 4), np.float32)})


def test_what_cannot_be_known_is_left_open(registries):
    graphrt.op(name="mystery")(lambda x: x)
    b = graphrt.Builder()
    x = b.input("x", [2, 3], "float32")
    values = [b.op("mystery", x), b.op("transpose", x, perm=[0, 5]), b.op("gather", x, 0, axis=7)]
    types = infer_types(b.build())
    assert [types[name] for name in values] == [TensorType()] * 3


def test_a_constant_that_may_be_fed_is_not_known():
    b = graphrt.Builder()
    shape = b.constant(np.array([3, 2]))
    y = b.op("reshape", b.input("x", [2, 3], "float32"), shape)
    inference = infer(replace(b.build(), overrides=(Input(shape, TensorType((2,), "int64")),)))
    assert (inference.types[y].shape, inference.constant(shape)) == ((None, None), None)
