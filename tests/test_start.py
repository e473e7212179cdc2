"""A direct run on a CPU imports no JAX and little else, and works where only the slim install's packages are."""

import numpy as np
import pytest
from PIL import Image

import graphrt
from tests.processes import python

MODELS = """
import sys, numpy as np
digits, picture = "programs/digits.grt", {"image": np.ones((2, 8, 8), np.float32)}
onnx, case = "tests/data/onnx/softmax_opset11/model.onnx", np.load("tests/data/onnx/softmax_opset11/io_0.npz")
feed = {name[3:]: case[name] for name in case if name.startswith("in.")}
before = set(sys.modules)

def assert_absent(*names):
    assert not (found := (sys.modules.keys() - before) & {"jax", "jaxlib", "optax", *names}), found
"""
SLOW = ("ml_dtypes", "onnx", "google.protobuf", "importlib.metadata", "hashlib", "logging", "tempfile", "difflib")


def test_loading_and_running_import_no_jax_and_nothing_slow():
    python(f"""
        exec({MODELS!r})
        import graphrt, graphrt.onnxruntime
        assert np.allclose([*graphrt.load(onnx).run(feed).values()][0], case["out.0"], atol=1e-6)
        graphrt.onnxruntime.install()
        import onnxruntime
        session = onnxruntime.InferenceSession(onnx, providers=onnxruntime.get_available_providers())
        session.run(None, feed), session.get_outputs()[0].shape
        assert_absent(*{SLOW}, "msgpack", "graphrt.convert.onnx.writer", "graphrt.convert.onnx.ops.fused")
        model = graphrt.load(digits)
        model.params["head.bias"] = model.params["head.bias"] + 1
        model.run({{"image": np.ones((2, 8, 8)).tolist()}})
        assert_absent(*{SLOW})

        model.run(picture, ["features"]), model.warm_up([{{"image": [3, 8, 8]}}])
        graphrt.load(digits, buckets={{"image:0": [4]}}, precision="bfloat16").run(picture)
        graphrt.run_program(model.program, picture, model.params, executor="direct")
        graphrt.load("tests/data/paddle/mlp_legacy")
        assert_absent()
    """)


def test_predicting_and_evaluating_import_no_jax(tmp_path):
    b = graphrt.Builder()
    colour = b.op("reduce_mean", b.input("x", ["n", 3, 4, 4], "float32"), [2, 3])
    b.output("p", b.op("softmax", b.op("matmul", colour, b.param("w", [3, 3], "float32"))))
    model = graphrt.Model(b.build().with_metadata({"labels": '["red", "green", "blue"]'}), {"w": np.eye(3)})
    model.save(tmp_path / "m.grt")
    for name in ("red", "blue"):
        (tmp_path / "pictures" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4), name).save(tmp_path / "pictures" / name / "a.png")
    python(f"""
        exec({MODELS!r})
        import graphrt, os
        os.chdir({str(tmp_path)!r})
        options = {{"mean": [0, 0, 0], "std": [1, 1, 1]}}
        assert next(graphrt.predict("m.grt", ["pictures/blue/a.png"], **options))["label"] == "blue"
        assert graphrt.evaluate("m.grt", "pictures", **options)["accuracy"] == 1
        assert_absent("onnx", "ml_dtypes")
    """)


@pytest.mark.parametrize("command", [["run", "--random"], ["inspect"]])
def test_the_command_line_imports_no_jax(command):
    python(f"""
        exec({MODELS!r})
        from graphrt.cli import main
        assert not main([{command[0]!r}, digits, *{command[1:]}])
        assert_absent()
    """)


def test_the_slim_install_runs_and_saves_and_says_what_needs_jax(tmp_path):
    python(f"""
        exec({MODELS!r})
        slim = {{"graphrt", "numpy", "msgpack", "xxhash", "ml_dtypes", *sys.stdlib_module_names}}

        class OnlySlim:
            def find_spec(name, *_):
                if name.partition(".")[0] not in slim | {{"jax_plugins"}}:
                    raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

        sys.meta_path.insert(0, OnlySlim)
        import graphrt
        graphrt.load(onnx).save(path := {str(tmp_path / "m.grt")!r})
        assert np.allclose([*graphrt.load(path).run(feed).values()][0], case["out.0"], atol=1e-6)
        model = graphrt.load(digits)
        graphrt.save_combine(model.params, path := {str(tmp_path / "w.safetensors")!r})
        model.params.update(graphrt.load_combine(path))
        for code in [
            "model.apply(model.params, picture)",
            "model.run(picture, keep_on_device=True)",
            "graphrt.load(digits, executor='compiled').run(picture)",
            "graphrt.load(digits, 'gpu')",
            "graphrt.load_combine(path, device='cpu')",
            "graphrt.run_program_grad(model.program, picture, model.params, {{}})",
            "graphrt.train(model, None, [], None)",
        ]:
            try:
                eval(code)
            except graphrt.GraphrtError as error:
                assert "pip install jax" in str(error), (code, error)
            else:
                raise AssertionError(code)
    """)
