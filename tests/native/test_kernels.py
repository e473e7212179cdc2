"""Each native kernel against its op's JAX body, on every instruction set that this processor has."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.kernels.table import KERNELS, NATIVE
from tests.native import cases
from tests.native.cases import FAMILIES, Case
from tests.programs import one_op

pytestmark = pytest.mark.skipif(not native.kernels, reason="the extension is not built")
UNDER_JAX, CASES = 3 * len(FAMILIES), 10 * len(FAMILIES)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    cases = {seed: Case(seed) for seed in range(UNDER_JAX)}
    results = {n: graphrt.run_program(c.program, c.inputs, c.params, "cpu", optimize=False) for n, c in cases.items()}
    path = tmp_path_factory.mktemp("native") / "expected.pickle"
    path.write_bytes(pickle.dumps(results))
    return path


@pytest.mark.parametrize("isa", native.RUNNABLE)
def test_random_cases(isa, expected):
    command = [sys.executable, "-m", "tests.native.check", f"--cases={CASES}", f"--expected={expected}"]
    done = subprocess.run(command, env=os.environ | {"GRAPHRT_ISA": isa}, capture_output=True, text=True)
    assert done.stdout == f"{isa}: {2 * CASES} passed, 0 failed\n", done.stdout + done.stderr


def test_the_cases_reach_every_native_kernel():
    reached = {op.kind for seed in range(CASES) for op in Case(seed).program.ops} | {"_fused"}
    rows = {kind for kind, table in KERNELS.items() for key in table if key.target == NATIVE}
    assert rows - reached == set()


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"using .*aligned\(", []),  # Clang ignores the alignment, and the loads then crash.
        (r"__builtin_shuffle\(", ["simd.h"]),  # Clang lacks it.
        (r"__builtin_shufflevector|_Float16", []),  # GCC 11 lacks these.
    ],
)
def test_the_source_needs_no_one_compiler(pattern, allowed):
    sources = [*Path("graphrt/native").glob("*/*.h"), *Path("graphrt/native").glob("*/*.cc")]
    assert sources
    assert [path.name for path in sources if re.search(pattern, path.read_text())] == allowed


SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 3e38, -3e38, 88.7, -88.7, 89, -103, 20, -20]
FUNCTIONS = ["exp", "erf", "tanh", "sigmoid", "silu", "mish", "gelu", "elu", "relu", "hard_swish", "sqrt", "rsqrt"]


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_over_its_whole_range(kind):
    """The reference is the body in float64. GELU's tail cancels in float32, as it does in the body."""
    x = np.concatenate([SPECIAL, np.linspace(-30, 30, 20001), np.geomspace(1e-20, 1, 999)]).astype(np.float32)
    got, want = (graphrt.run_program(*one_op(kind, v), executor="direct")["out0"] for v in (x, x.astype(np.float64)))
    with np.errstate(over="ignore"):
        want = want.astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=5e-7, atol={"gelu": 1e-6, "hard_swish": 2e-7}.get(kind, 1e-36))


@pytest.mark.parametrize(
    ("kind", "attrs"),
    [("max_pool", {"kernel": [2, 3]}), ("global_pool", {"mode": "max"}), ("softmax", {"axis": 1}), ("log_softmax", {})],
)
def test_nan_and_infinity_spread_as_in_the_body(kind, attrs):
    x = np.random.default_rng(0).normal(size=(2, 19, 9, 37)).astype(np.float32)
    x[0, 3, 4, 5], x[0, 18, 8, 36], x[1, 2, 2, 2], x[1, :, 5, :] = np.nan, np.nan, np.inf, -np.inf
    got, want = (
        graphrt.run_program(*one_op(kind, v, **attrs), executor="direct")["out0"] for v in (x, x.astype(float))
    )
    np.testing.assert_allclose(got, want, atol=2e-6)


def test_a_long_sum_is_as_exact_as_float32_allows():
    x = np.random.default_rng(0).uniform(1, 2, (3_000_000, 2)).astype(np.float32)
    for values, axis in ((x, 0), (np.ascontiguousarray(x.T), 1)):
        got = graphrt.run_program(*one_op("reduce_sum", values, [axis]), executor="direct")["out0"]
        np.testing.assert_allclose(got, x.sum(0, np.float64), rtol=5e-7)


@pytest.mark.parametrize(
    "family", [cases.separable, cases.winograd, cases.linear, cases.pointwise, cases.conv_of_parts]
)
def test_no_bit_depends_on_which_thread_took_what(family):
    for seed in range(6):
        case = Case(seed, families=[family])
        model = graphrt.Model(case.program, case.params, "cpu", threads=3)
        first, *others = (model.run(case.inputs) for _ in range(8))
        for other in others:
            np.testing.assert_equal(other, first)


@pytest.mark.parametrize(("x", "x_zero", "w", "w_zero"), [(255, 0, 255, 0), (0, 255, 255, 0), (0, 255, 0, 255)])
def test_the_largest_sums_of_a_layer_of_3x3_are_exact(x, x_zero, w, w_zero):
    b, image = graphrt.Builder(), np.full([1, 512, 6, 7], x, np.uint8)
    operands = np.full([32, 512, 3, 3], w, np.uint8), np.uint8(x_zero), np.uint8(w_zero)
    b.output("y", b.op("integer_conv", b.input("x", image.shape, "uint8"), *operands))
    sums = graphrt.run_program(b.build(), {"x": image}, executor="direct")["y"]
    np.testing.assert_array_equal(sums, np.full([1, 32, 4, 5], 9 * 512 * (x - x_zero) * (w - w_zero)))
