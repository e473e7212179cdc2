"""The optimiser changes speed, and nothing else."""

import os

import numpy as np
import pytest

import graphrt
from tests.passes.random_programs import RandomProgram

PROGRAMS = int(os.environ.get("GRAPHRT_RANDOM_PROGRAMS", 24))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-4 * max(1, np.abs(value).max()), err_msg=name)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs_keep_their_results_and_gradients(seed):
    case = RandomProgram(seed)
    args = case.program, case.inputs, case.params
    expected = graphrt.run_program(*args, optimize=False)
    assert_same(graphrt.run_program(*args), expected)
    if seed % 3 == 0:
        cotangents = {name: case.rng.standard_normal(value.shape, np.float32) for name, value in expected.items()}
        gradients = [graphrt.run_program_grad(*args, cotangents, optimize=choice) for choice in (True, False)]
        assert_same(*gradients)
