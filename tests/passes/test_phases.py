import numpy as np
import onnx
import pytest

import graphrt

PHASE = """<ir_version: 9, opset_import: ["": 18]>
g(float[1,N] x) => (float[1,F,3] phase, float[1,N] plain) <int64 zero = {0}, int64 one = {1}, int64 four = {4}> {
    spectrum = STFT(x, four, , four)
    real = Gather<axis=3>(spectrum, zero)
    imaginary = Gather<axis=3>(spectrum, one)
    ratio = Div(imaginary, real)
    phase = Atan(ratio)
    other = Div(x, x)
    plain = Atan(other)
}"""
SIGNAL = np.array([[2, 2, 2, 2, 0, 0, 0, 0, 5, 1, 2, -3, 1, np.nan, 1, 1]], np.float32)


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"executor": "compiled"}])
def test_only_an_empty_bin_loses_its_nan(options):
    results = graphrt.load(onnx.parser.parse_model(PHASE), **options).run({"x": SIGNAL})
    expected = np.angle(np.fft.rfft(SIGNAL.reshape(1, 4, 4)))  # No real part is negative.
    np.testing.assert_allclose(results["phase"], expected, atol=1e-6)
    np.testing.assert_array_equal(np.isnan(results["plain"]), ~(np.abs(SIGNAL) > 0))


def test_its_gradient_is_zero():
    program = graphrt.load(onnx.parser.parse_model(PHASE)).program
    slopes = graphrt.run_program_grad(program, {"x": SIGNAL[:, 4:12]}, {}, {"phase": np.ones((1, 2, 3))})["x"]
    assert not slopes[0, :4].any() and np.isfinite(slopes).all() and slopes[0, 4:].any()
