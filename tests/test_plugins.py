import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError, plugins
from graphrt.convert.custom import USER_FORMS, USER_LOWERINGS
from tests.programs import one_op, run_op

ROOT = Path(__file__).parents[1]

USES_THE_EXAMPLE = """
import numpy as np, graphrt, graphrt_tiled
from tests.programs import one_op

launched, launch = [], graphrt_tiled.tiled
graphrt_tiled.tiled = lambda body, *arrays: launched.append(body.__name__) or launch(body, *arrays)
x = np.linspace(-4, 4, 600, dtype=np.float32).reshape(3, 200)
program, inputs = one_op("silu", x)
silu = lambda x: x / (1 + np.exp(-x))
slope = (silu(x.astype(float) + 1e-6) - silu(x.astype(float) - 1e-6)) / 2e-6
for device, kernels in [("cpu", []), ("tiled", ["silu_forward", "silu_forward", "silu_backward"])]:
    np.testing.assert_allclose(graphrt.run_program(program, inputs, {}, device)["out0"], silu(x), atol=1e-6)
    got = graphrt.run_program_grad(program, inputs, {}, {"out0": np.ones_like(x)}, device=device)["in0"]
    np.testing.assert_allclose(got, slope, atol=1e-6)
    assert launched == kernels, launched

import onnx.parser
source = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 20, "com.example": 1]>
    g (float[3, 200] x) => (float[3, 200] y) { y = com.example.Snake<alpha = 2.0>(x) }''')
np.testing.assert_allclose(graphrt.load(source).run({"x": x})["y"], x + np.sin(2 * x) ** 2 / 2, atol=1e-6)

import onnxruntime, sys
from graphrt.ir.inference import infer_types
model = graphrt.load(source)
assert str(infer_types(model.program)["y"]) == "float32[3, 200]"
model.save(sys.argv[1])
(y,) = onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": x})
np.testing.assert_allclose(y, x + np.sin(2 * x) ** 2 / 2, atol=1e-6)
"""


def test_the_example_plugins_kernel_runs_and_is_differentiated_on_its_device_only(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "source")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", USES_THE_EXAMPLE, tmp_path / "snake.onnx"], env=env, cwd=ROOT, check=True)


@pytest.fixture
def install(tmp_path, monkeypatch, registries):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "STATUS", {})

    def install(name, code, attribute=""):
        (tmp_path / f"{name}.py").write_text(f"import graphrt, jax\n{code}")
        metadata = tmp_path / f"{name}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[graphrt.plugins]\n{name} = {name}{attribute}\n")

    return install


def test_a_broken_plugin_is_named_leaves_nothing_and_stops_no_other(install):
    half = """
graphrt.register_device("half", jax.devices()[0])
graphrt.op(name="half_op")(lambda x: x)
graphrt.onnx_form("half_op")(lambda g, x: x)
graphrt.kernel("relu", dtype="float64")(lambda x: x + 100)
graphrt.lowering("onnx", "half.Op")(lambda b, x: x)
raise RuntimeError("no driver")
"""
    install("a_half", half)
    install("b_absent", "", ":register")
    install("c_good", "def register(): graphrt.op(name='twice')(lambda x: 2 * x)", ":register")
    with pytest.warns(plugins.PluginWarning) as caught:
        plugins.load_plugins()
    assert ["'a_half'" in str(caught[0].message), "no driver" in str(caught[0].message)] == [True, True]
    assert [name for name, problem in plugins.STATUS.items() if problem] == ["a_half", "b_absent"]
    assert run_op("twice", run_op("relu", np.array([-1.0, 2.0]))).tolist() == [0, 4]
    assert ("onnx", "half.Op") not in USER_LOWERINGS and "half_op" not in USER_FORMS
    with pytest.raises(GraphrtError, match="no op named 'half_op'"):
        run_op("half_op", np.ones(1))
    with pytest.raises(GraphrtError, match="no device 'half'"):
        graphrt.run_program(*one_op("relu", np.ones(1)), device="half")


def test_a_model_file_never_causes_an_import(tmp_path, monkeypatch, registries):
    from graphrt.ir.schema import SIGNATURES

    (tmp_path / "stranger.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    graphrt.op(name="stranger.run")(lambda x: x)
    b = graphrt.Builder()
    b.output("y", b.op("stranger.run", b.input("x"), name="saved_with_an_unknown_op"))
    graphrt.save_program(b.build(), tmp_path / "m.grt")
    del SIGNATURES["stranger.run"], b
    with pytest.raises(GraphrtError, match="no op named 'stranger.run'"):
        graphrt.load(tmp_path / "m.grt")
    assert "stranger" not in sys.modules
