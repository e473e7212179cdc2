"""Models that Paddle exported, against the outputs and gradients that Paddle computed."""

import jax
import numpy as np
import pytest

import graphrt
from tests.convert.paddle.files import DATA, FORMATS, arrays, pir_op, write_pir
from tools.check.paddle_ops.compare import difference, problems


@pytest.mark.parametrize("case", sorted(io.parent.name for io in DATA.glob("*/io_0.npz")))
def test_a_stored_case_matches_paddle(case):
    assert problems(DATA / case) == []


def test_the_comparison_notices_a_wrong_value_shape_or_dtype():
    want = np.float32([1, 2])
    assert all(difference(got, want) for got in (want * 1.001, want[:1], want.astype("float64")))


@pytest.mark.parametrize(
    "name",
    ["cond_while_legacy", "cond_while_pir", "EarlyExit_legacy", "NestedControl_legacy", "Decoding_pir", "Ranges_pir"],
)
def test_control_flow_differentiates_under_the_callers_jit_after_a_round_trip(name, tmp_path):
    """The trip counts are traced too."""
    case = DATA / name
    graphrt.load(case).save(tmp_path / "m.grt")
    model, inputs = graphrt.load(tmp_path / "m.grt"), arrays(case / "io_0.npz", "in")
    cotangents = arrays(case / "grad.npz", "cot")

    def loss(params, inputs):
        outputs = list(model.apply(params, inputs).values())
        return sum((outputs[int(i or 0)] * cotangent).sum() for i, cotangent in cotangents.items())

    to_params, to_inputs = jax.jit(jax.grad(loss, (0, 1), allow_int=True))(dict(model.params), inputs)
    wanted = arrays(case / "grad.npz", "dparam") | arrays(case / "grad.npz", "din")
    assert wanted
    for key, want in wanted.items():
        np.testing.assert_allclose((to_params | to_inputs)[key], want, rtol=1e-4, atol=1e-5)


def test_an_index_outside_a_range_is_an_error():
    with pytest.raises(graphrt.GraphrtError, match="out of range"):
        graphrt.load(DATA / "Ranges_pir").run({"x0": np.ones((1, 4), "float32"), "x1": np.array(2)})


@pytest.mark.parametrize("format_", FORMATS)
def test_running_statistics_are_not_trainable(format_, corpus):
    case = corpus / "paddle" / f"resnet_{format_}"
    model = graphrt.load(case)
    assert set(model.trainable) == arrays(case / "grad.npz", "dparam").keys() < model.params.keys()


@pytest.mark.parametrize(("method", "want"), [("bicubic", 0.90625), ("bilinear", 1.0), ("nearest", 1.0)])
def test_resizing_to_one_row_samples_where_paddle_does(method, want, tmp_path):
    """The values are those of Paddle 2.6.2 and 3.3.1."""
    attrs = {"interp_method": method, "out_h": 1, "out_w": 1, "align_corners": False, "align_mode": 0}
    ops = [
        pir_op("reshape", [1], [2], shape=(1, 1, 2, 1), shape_=[1, 1, 2, 1]),
        pir_op(f"{method}_interp", [2], [3], **attrs),
    ]
    assert graphrt.load(write_pir(tmp_path / "m.json", ops, 3)).run({"x": np.float32([1, 2])})["y"].item() == want
