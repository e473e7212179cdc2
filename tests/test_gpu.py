"""The GPU path. Lowering for CUDA needs no GPU; the other tests skip without one."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import graphrt
from graphrt.ir.schema import SIGNATURES
from graphrt.runtime.devices import available
from tests.programs import assert_same, dense, dense_reference, one_op

needs_gpu = pytest.mark.skipif(available()[0].platform != "gpu", reason="there is no GPU")
# Their shapes depend on data, so they are several executables, and no one function.
SEGMENTED = ("nms_", "nonzero_then_gather", "if_branch_shapes", "UnequalBranches")


def cases(folder, marks=()):
    found = sorted(io.parent for io in Path(folder).rglob("io_0.npz")) if folder else []
    return [pytest.param(case, id=case.name, marks=marks) for case in found if not case.name.startswith(SEGMENTED)]


CASES = cases(Path(__file__).parent / "data") + cases(os.environ.get("GRAPHRT_CORPUS"), pytest.mark.corpus)


def read(case, prefix):
    with np.load(case / "io_0.npz") as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def lowered(model, inputs):
    with jax.enable_x64(True):
        function = jax.jit(lambda params: model.apply(params, inputs))
        return jax.export.export(function, platforms=["cuda"])(model.params)


@pytest.fixture
def as_gpu(registries):
    """A device that gets the GPU's kernels and passes."""
    graphrt.register_device("as-gpu", jax.devices()[0], fallback="gpu")
    return "as-gpu"


@pytest.mark.parametrize("case", CASES)
def test_the_corpus_lowers_for_cuda(case, as_gpu):
    model = graphrt.load(case, as_gpu)
    inputs = read(case, "in.")
    decides = {
        name
        for op in model.program.ops
        for name, role in zip(op.inputs, SIGNATURES[op.kind].roles(len(op.inputs)), strict=True)
        if role == "static"
    }
    floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f" and name not in decides}
    with jax.enable_x64(True):
        function = jax.jit(lambda params, floats: list(model.apply(params, inputs | floats).values()))
        exported = jax.export.export(function, platforms=["cuda"])(model.params, floats)
    want = read(case, "out.")
    assert [aval.shape for aval in exported.out_avals] == [want[str(i)].shape for i in range(len(want))]
    code = exported.mlir_module()
    assert "optimization_barrier" not in code  # The CPU's rewrites stay off.
    assert ("stablehlo.convolution" in code) == any(op.kind.startswith("conv") for op in model.program.walk())
    assert all("HIGHEST" in line for line in re.findall(r"stablehlo.(?:convolution|dot_general).*f32>", code))


def test_reduced_precision_is_opt_in(as_gpu):
    inputs = {"x": np.ones((2, 3), np.float32)}
    code = {p: lowered(graphrt.Model(*dense(), as_gpu, precision=p), inputs).mlir_module() for p in ("float32", "tf32")}
    assert "HIGHEST" in code["float32"] and "bf16" not in code["float32"]
    assert "HIGHEST" not in code["tf32"]


@needs_gpu
def test_the_gpu_is_the_default_and_float32_is_full_precision():
    a = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    program, inputs = one_op("matmul", a, a)
    result = graphrt.Model(program).run(inputs, keep_on_device=True)["out0"]
    assert {device.platform for device in result.devices()} == {"gpu"}
    np.testing.assert_allclose(result, a.astype(float) @ a, atol=2e-4)  # TF32 is off by about 2e-2.


@needs_gpu
def test_a_checkpoint_goes_between_gpu_and_cpu(tmp_path):
    program, params = dense("float64")
    graphrt.save_combine(params, tmp_path / "c")
    graphrt.save_combine(graphrt.load_combine(tmp_path / "c", device="gpu"), tmp_path / "c")
    back = graphrt.load_combine(tmp_path / "c", device="cpu")
    assert_same(back["w"], params["w"])
    x = np.ones((2, 3))
    np.testing.assert_allclose(graphrt.run_program(program, {"x": x}, back, "gpu")["y"], dense_reference(x, params))
