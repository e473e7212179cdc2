"""Saved cases with outputs from onnxruntime. tests/data/onnx holds a few; the reference corpus has them all."""

from pathlib import Path

import numpy as np
import pytest

import graphrt

CASES = sorted(path.parent for path in (Path(__file__).parents[2] / "data" / "onnx").glob("*/model.onnx"))


def read(path, prefix):
    with np.load(path) as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_saved_case(case, tmp_path):
    graphrt.load(case).save(tmp_path / "m.grt")
    model = graphrt.load(tmp_path / "m.grt")
    assert (runs := sorted(case.glob("io_*.npz")))
    for path in runs:
        inputs, expected = read(path, "in."), read(path, "out.")
        outputs = model.run(inputs)
        assert len(outputs) == len(expected)
        for index, got in enumerate(outputs.values()):
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, expected[str(index)], rtol=1e-4, atol=1e-6, strict=True)
            else:
                np.testing.assert_array_equal(got, expected[str(index)], strict=True)
        if (grad := path.with_name(path.name.replace("io", "grad"))).exists():
            cotangents = {list(outputs)[int(index)]: value for index, value in read(grad, "cot.").items()}
            gradients = graphrt.run_program_grad(model.program, inputs, model.params, cotangents)
            for name, want in read(grad, "grad.").items():
                np.testing.assert_allclose(gradients[name], want, rtol=2e-3, atol=1e-5)
