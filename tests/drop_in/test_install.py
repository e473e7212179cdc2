"""`install()` changes a whole process, so each test has its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

SCRIPT = """
import importlib.metadata, importlib.util, multiprocessing, sys
import onnxruntime
import neighbour
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

def runtime():
    return onnxruntime.__name__

if __name__ == "__main__":
    assert InferenceSession is onnxruntime.InferenceSession and _pybind_state.NoSuchFile is NoSuchFile
    assert onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile is NoSuchFile
    assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.capi")
    from onnxruntime.datasets import get_example
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(runtime(), pool.apply(runtime), InferenceSession(get_example("sigmoid.onnx")).get_inputs(), sys.argv[1:])
    sys.exit(3)
"""


def python(*arguments, cwd=ROOT):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def test_a_script_and_its_workers_get_graphrt(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    done = python("-m", "graphrt.onnxruntime", tmp_path / "script.py", "--help", "a b")
    inputs = "[NodeArg(name='x', type='tensor(float)', shape=[3, 4, 5])]"
    assert done.stdout == f"graphrt.onnxruntime graphrt.onnxruntime {inputs} ['--help', 'a b']\n", done.stderr
    assert done.returncode == 3


def test_a_module_runs_where_onnxruntime_is_not_installed(tmp_path):
    (tmp_path / "tool.py").write_text("""if True:
        import importlib.metadata, importlib.util, sys
        sys.path[:] = [entry for entry in sys.path if "-packages" not in entry]
        import onnxruntime
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        assert importlib.util.find_spec("onnxruntime.quantization") is None
        assert not [path for module in list(sys.modules.values()) if "/capi/" in (path := str(module))]
        print(__name__, onnxruntime.get_available_providers()[-1], sys.argv[1:])
    """)
    done = python("-m", "graphrt.onnxruntime", "-m", "tool", "-x", cwd=tmp_path)
    assert done.stdout == "__main__ CPUExecutionProvider ['-x']\n", done.stderr


TOOLS = """
import numpy as np, onnx, onnx.parser
from onnxruntime import quantization, datasets
import onnxruntime.backend as backend
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]> g (float[1,1,4,4] x) => (float[1,2] y)
<float[2,1,1,1] w = {1, 2}, float[2] s = {2, 3}, float[2] v = {1, 4}> {
    c = Conv(x, w)  n = BatchNormalization(c, s, s, s, v)  f = Flatten(n)  y = MatMul(f, head)
}''')
model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(64, dtype="f").reshape(32, 2), "head"))
onnx.save(model, "in.onnx")
quantization.quant_pre_process("in.onnx", "out.onnx", skip_symbolic_shape=True)
quantizer = MatMulNBitsQuantizer(onnx.load("out.onnx"), block_size=16)
quantizer.process()
print(datasets.__name__, backend.__name__, onnx.printer.to_text(quantizer.model.model))
"""


def test_the_tools_give_what_they_give_on_onnxruntime(tmp_path):
    (tmp_path / "script.py").write_text(TOOLS)
    theirs, ours = (python(*first, "script.py", cwd=tmp_path) for first in ([], ["-m", "graphrt.onnxruntime"]))
    assert "MatMulNBits" in theirs.stdout and "BatchNorm" not in theirs.stdout, theirs.stderr
    assert ours.stdout == theirs.stdout, ours.stderr


def test_installing_late_warns_once_and_importing_alone_changes_nothing():
    code = """if True:
        import graphrt.onnxruntime, onnxruntime as before
        graphrt.onnxruntime.install()
        graphrt.onnxruntime.install()
        import onnxruntime as after
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        print(before.__name__, after.__name__, issubclass(Fail, graphrt.GraphrtError))
    """
    done = python("-c", code)
    assert done.stdout == "onnxruntime graphrt.onnxruntime True\n", done.stderr
    assert done.stderr.count("already imported") == 1
