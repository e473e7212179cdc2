"""Models that Paddle exported, against the outputs and gradients that Paddle computed."""

import jax
import numpy as np
import pytest

import graphrt
from tests.convert.paddle.files import DATA, FORMATS, arrays
from tools.paddle_check.compare import difference, problems


@pytest.mark.parametrize("case", sorted(io.parent.name for io in DATA.glob("*/io_0.npz")))
def test_a_stored_case_matches_paddle(case):
    assert problems(DATA / case) == []


def test_the_comparison_notices_a_wrong_value_shape_or_dtype():
    want = np.float32([1, 2])
    assert all(difference(got, want) for got in (want * 1.001, want[:1], want.astype("float64")))


@pytest.mark.parametrize("format_", FORMATS)
def test_control_flow_differentiates_under_the_callers_jit_after_a_round_trip(format_, tmp_path):
    case = DATA / f"cond_while_{format_}"
    graphrt.load(case).save(tmp_path / "m.grt")
    model, inputs = graphrt.load(tmp_path / "m.grt"), arrays(case / "io_0.npz", "in")
    (cotangent,) = arrays(case / "grad.npz", "cot").values()

    def loss(params, inputs):
        return (next(iter(model.apply(params, inputs).values())) * cotangent).sum()

    got, want = jax.jit(jax.grad(loss))(dict(model.params), inputs), arrays(case / "grad.npz", "dparam")
    assert sorted(want) == sorted(model.trainable)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("format_", FORMATS)
def test_running_statistics_are_not_trainable(format_, corpus):
    case = corpus / "paddle" / f"resnet_{format_}"
    model = graphrt.load(case)
    assert set(model.trainable) == arrays(case / "grad.npz", "dparam").keys() < model.params.keys()
