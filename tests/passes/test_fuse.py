"""Fusion finds what exporters write, and whatever only looks like that keeps its meaning."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import graphrt
from graphrt.ir import Input, TensorType, verify
from graphrt.ir.claims import Claims
from graphrt.runtime.introspect import count_fusions
from tests.passes import formulas
from tests.passes.checked_run import CheckedRun
from tests.passes.formulas import FORMULAS, Writer, written
from tests.passes.fusing import fuse, kinds
from tests.passes.random_programs import RandomProgram

CASES = [pytest.param(kind, formula, id=formula.__name__) for kind, listed in FORMULAS.items() for formula in listed]
SPOILERS = ["constant", "parameter", "rank", "order", "axis", "reader", "fetch"]
TOLERANCES = {"float16": 2e-2, "float32": 1e-5, "float64": 1e-13}


def fused(program, values, dtype="float32", **options):
    """The fused program, once it has given what the program gives."""
    result = fuse(program, **{"direct": True} | options)
    verify(result)
    for found, expected in zip(*(CheckedRun(item, values).results for item in (result, program)), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    return result


def fused_from(w, **options):
    return fused(w.b.build(), w.inputs | w.params, w.dtype, **options)


@pytest.mark.parametrize(("kind", "formula"), CASES)
def test_a_formula_becomes_one_op_whatever_the_order_of_its_operands(kind, formula):
    for seed in range(4):
        w = written(formula, seed=seed)
        program = fused_from(w)
        assert program.ops[-1].kind == kind
        assert program.ops[-1].inputs[0] in w.inputs
        assert kinds(program).keys() <= {kind, "reshape", "transpose", "where", "gather", "mul", "add", "affine"}
        is_folded = kind == "group_norm" or formula is formulas.relative_attention
        assert is_folded or kinds(program).keys().isdisjoint({"mul", "add", "affine"})


def test_a_norm_over_the_channels_is_one_between_two_views():
    w = Writer()
    w.b.output("y", formulas.channels_first_layer_norm(w, w.input(2, 4, 5, 3), 4).name)
    assert kinds(fused_from(w)) == {"transpose": 2, "layer_norm": 1, "reshape": 2}


@pytest.mark.parametrize(("kind", "formula"), [*CASES, ("layer_norm", formulas.channels_first_layer_norm)])
def test_a_near_miss_at_any_place_stays_right(kind, formula):
    for how in SPOILERS:
        for place in range(written(formula, spoil=(how, -1)).places):
            w = written(formula, spoil=(how, place))
            if how == "parameter":
                w.params = {name: np.asarray(value * 1.1 + 0.1, w.dtype) for name, value in w.params.items()}
            try:
                CheckedRun(w.b.build(), w.inputs | w.params)
            except ValueError:
                assert how == "rank"  # More dims do not fit every formula.
            else:
                fused_from(w)


@pytest.mark.parametrize(("kind", "formula"), CASES)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_floats(kind, formula, dtype):
    assert kind == "_attention" or fused_from(written(formula, dtype)).ops[-1].kind == kind


def test_a_float64_formula_with_float32s_constants_is_not_gelu():
    w = Writer("float64")
    x = w.input(3, 4)
    w.b.output("y", (x * ((x / float(np.float32(2**0.5)))("erf") + 1.0) * 0.5).name)
    assert "gelu" not in kinds(fused_from(w))


def test_integers_are_left_alone():
    b = graphrt.Builder()
    x = b.input("x", [9], "int64")
    b.output("y", b.op("div", b.op("mul", x, b.op("clip", b.op("add", x, 3), 0, 6)), 6))
    assert kinds(fused(b.build(), {"x": np.arange(-4, 5)})) == kinds(b.build())


def test_operands_of_two_dtypes_are_still_refused():
    b = graphrt.Builder()
    x = b.input("x", [2], "float32")
    b.output("y", b.op("mul", x, b.constant(1.0)))
    b.output("z", b.op("add", b.op("shape", x), b.constant([1], "int32")))
    for name in "yz":
        with pytest.raises(graphrt.GraphrtError, match="one dtype"):
            graphrt.run_program(b.build(), {"x": [1, 2]}, fetch=[name], executor="direct")


def test_a_value_with_another_reader_is_not_computed_twice():
    w = written(formulas.erf_gelu, spoil=("reader", 1))
    assert kinds(fused_from(w)) == kinds(w.b.build())


def test_a_vector_that_lies_along_another_axis_is_no_scale():
    w = Writer()
    y = w.op("mul", w.input(4, 4, 4)("layer_norm"), w.weight(4), axis=1)
    w.b.output("y", (y("rms_norm") * w.weight(4, 1)).name)
    assert kinds(fused_from(w))["mul"] == 2


@pytest.mark.parametrize(("kind", "formula"), CASES)
def test_ops_with_a_users_kernel_are_neither_matched_nor_added(kind, formula):
    w = written(formula)
    before = kinds(w.b.build())
    for opaque in {kind, *before, "reshape", "where", "transpose"} - {"reduce_prod"}:  # Keras counts its ones so.
        assert kinds(fused_from(w, held=Claims.on(opaque)))[opaque] == before[opaque]
    fused_from(w, held=Claims.on("constant"))


def test_a_masked_score_that_is_not_finite_stays_hidden():
    w = Writer()
    q, k, v, hidden = w.input(2, 3, 4), w.input(2, 4, 5), w.input(2, 5, 4), w.input(5, dtype="bool")
    w.b.output("y", (w.softmax(w.op("where", hidden, -1e9, q @ k)) @ v).name)
    w.inputs["x3"] = np.array([0, 1, 0, 1, 0], bool)
    w.inputs["x1"][:, :, 1], w.inputs["x1"][:, :, 3] = np.nan, np.inf
    assert kinds(fused_from(w))["_attention"] == 1
    assert np.isfinite(graphrt.run_program(w.b.build(), w.inputs, executor="direct")["y"]).all()


def test_a_mask_that_is_expanded_to_the_scores():
    w = Writer()
    x = w.input(2, 3, 5, 4)
    scores = x @ x("transpose", perm=[0, 1, 3, 2]) / 2.0
    hidden = w.input(2, 1, 1, 5, dtype="bool")("expand", scores("shape"))
    w.b.output("y", (w.softmax(w.op("where", hidden, -1e9, scores)) @ x).name)
    found = kinds(fused_from(w))
    assert (found["_attention"], found["matmul"]) == (1, 0)


def test_scalar_parameters_are_fused_by_value_and_can_still_be_changed():
    w = written(formulas.erf_gelu, spoil=("parameter", 0))
    model = graphrt.Model(w.b.build(), w.params, executor="direct")
    for value, count in ((2**0.5, 1), (3, 0), (2**0.5, 1)):
        model.params["w0"] = np.array(value, np.float32)
        (expected,) = CheckedRun(model.program, w.inputs | dict(model.params)).results
        np.testing.assert_allclose(model.run(w.inputs)["y"], expected, rtol=1e-5, atol=1e-5)
        assert count_fusions(model.program, model.params)["gelu"] == count


def test_merged_products_are_for_the_direct_executor_only():
    found = kinds(fused_from(projections(), direct=False))
    assert (found["matmul"], found["_attention"]) == (3, 1)


def projections(after=lambda y: y, **attrs):
    w = Writer()
    x = w.input(2, 3, 8)
    q, k, v = (x("matmul", w.weight(8, 8), **attrs) for _ in range(3))
    q, k, v = (after(y)("reshape", [0, 0, 2, 4]) for y in (q + w.weight(8), k, v + w.weight(8)))
    w.b.output("y", (w.softmax(q("matmul", k, transpose_b=True) * 0.01) @ v).name)
    return w


@pytest.mark.parametrize("transpose_b", [False, True])
def test_products_of_one_operand_are_merged(transpose_b):
    found = kinds(fused_from(projections(transpose_b=transpose_b)))
    assert (found["matmul"], found["add"], found["split"], found["_attention"]) == (1, 1, 1, 1)
    assert kinds(fused_from(projections(after=lambda y: y("relu"))))["matmul"] == 3


def test_merged_weights_follow_the_parameters():
    w = projections()
    model = graphrt.Model(w.b.build(), w.params, executor="direct")
    before = model.run(w.inputs)["y"]
    model.params["w2"] = w.params["w2"] = -w.params["w2"]
    (expected,) = CheckedRun(w.b.build(), w.inputs | w.params).results
    np.testing.assert_allclose(model.run(w.inputs)["y"], expected, rtol=1e-5, atol=1e-5)
    assert not np.allclose(before, expected)


def test_shape_arithmetic_is_done_once_or_not_at_all():
    b = graphrt.Builder()
    x = b.input("x", ["batch", "time", 6], "float32")

    def size(value, axis):
        return b.op("unsqueeze", b.op("gather", b.op("shape", value), axis), [0])

    y = b.op("relu", x)
    b.output("heads", b.op("reshape", y, b.op("concat", size(x, 0), size(y, 1), [2], b.op("div", size(y, 2), [2]))))
    for name, value in (("first", x), ("second", y)):
        b.output(name, b.op("range", [0], size(value, 1), [1]))
    for shape in itertools.product([0, 2], [0, 3], [6]):
        found = kinds(fused(b.build(), {"x": np.ones(shape, np.float32)}))
    assert found == dict.fromkeys(["relu", "reshape", "shape", "gather", "unsqueeze", "range"], 1)


def test_random_ops_and_constants_that_may_be_fed_are_not_merged():
    b = graphrt.Builder()
    first, second = (b.op("random_normal", [3]) for _ in range(2))
    fed, fixed = (b.constant(np.float32(1)) for _ in range(2))
    b.output("y", b.op("sub", b.op("mul", first, fed), b.op("mul", second, fixed)))
    program = fuse(replace(b.build(), overrides=(Input(fed, TensorType((), "float32")),)), direct=True)
    verify(program)
    assert kinds(program) == {"random_normal": 2, "mul": 1, "sub": 1}


def test_a_sub_program_is_fused_by_what_it_gets_and_not_by_what_it_declares():
    inner = projections()
    program = inner.b.build()
    program = replace(program, inputs=(Input("x0", TensorType((7,), "int8")),))
    b = graphrt.Builder()
    x, weights = (
        b.input("x0", [None, None, 8], "float32"),
        [b.param(p.name, p.type.shape, "float32") for p in program.params],
    )
    b.output("y", b.op("if", b.input("c", [], "bool"), x, *weights, then=program, otherwise=program))
    found = kinds(fused(b.build(), inner.inputs | inner.params | {"c": np.array(True)}))
    assert (found["_attention"], found["split"]) == (2, 2)


def test_gradients_through_fused_ops():
    w = Writer()
    x = y = w.input(2, 4, 4, 4)
    for formula in (formula for kind, listed in FORMULAS.items() if kind != "_attention" for formula in listed):
        y = y + formula(w, x, 4)("reshape", [2, -1, 4, 4])
    w.b.output("y", y.name)
    cotangents = {"y": w.rng.standard_normal((2, 4, 4, 4), np.float32)}
    assert "gelu" in kinds(fuse(w.b.build()))
    found, expected = (
        graphrt.run_program_grad(w.b.build(), w.inputs, w.params, cotangents, optimize=choice)
        for choice in (True, False)
    )
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("seed", range(100, 140))
def test_random_programs(seed):
    case = RandomProgram(seed, formulas=0.6)
    values = case.inputs | case.params
    declared = (
        Input(name, TensorType((None, *values[name].shape[1:])[: values[name].ndim], "float32")) for name in case.inputs
    )
    program = replace(case.program, inputs=tuple(declared))
    for found, expected in zip(
        *(CheckedRun(p, values).results for p in (fuse(program, direct=True), program)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * max(1, np.abs(expected).max()), strict=True)


@pytest.mark.parametrize("name", ["transformer_legacy", "transformer_pir", "ppocr_v4_rec_legacy"])
def test_saved_models_lose_their_attention_products(corpus, name):
    assert kinds(fuse(graphrt.load(corpus / "paddle" / name).program, direct=True))["_attention"] == 2


@pytest.mark.parametrize("shape", [None, [2, 3]])
def test_a_concat_of_one_part_still_checks_its_axis(shape):
    b = graphrt.Builder()
    b.output("y", b.op("concat", b.input("x", shape, "float32"), axis=2))
    with pytest.raises(graphrt.GraphrtError, match="concat"):
        graphrt.Model(b.build(), device="cpu").run({"x": np.zeros((2, 3))})
