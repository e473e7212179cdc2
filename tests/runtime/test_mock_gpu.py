"""What only a GPU would show, with mocks: a start that fails, folding on the default device, and late copies."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

import graphrt
from graphrt.formats.buffers import aligned_empty
from graphrt.runtime import devices
from graphrt.runtime.compiled.driver import Driver
from tests.programs import one_op

SECOND = jax.devices("cpu")[1]

FAILING_PLUGIN = """
from jax._src import hardware_utils, xla_bridge

def fail():
    raise RuntimeError("the driver is too old")

def initialize():
    hardware_utils.has_visible_nvidia_gpu = lambda: True
    {}
"""
OPEN_A_MODEL = """
import graphrt
from graphrt.runtime import devices

devices._NVIDIA_NODES = ["programs"]
print(graphrt.load("programs/square_root.grt").run({"x": [4.0]})["root"])
try:
    graphrt.load("programs/square_root.grt", "gpu")
except graphrt.GraphrtError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ('xla_bridge.register_backend_factory("cuda", fail, fail_quietly=False)', "the driver is too old"),
        ('xla_bridge.register_backend_factory("cuda", fail, fail_quietly=True)', "the driver is too old"),
        ("fail()", "xla_cuda13 did not start"),
    ],
    ids=["raised", "kept quiet", "in the plugin"],
)
def test_a_gpu_that_fails_to_start_is_reported(tmp_path, start, cause):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "xla_cuda13.py").write_text(FAILING_PLUGIN.format(start))
    env = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run([sys.executable, "-c", OPEN_A_MODEL], env=env, capture_output=True, text=True)
    result, refusal = done.stdout.splitlines()
    [warning] = [line for line in done.stderr.splitlines() if "RuntimeWarning: graphrt is running on the CPU" in line]
    assert result == "[2.]" and cause in refusal and cause in warning


def test_a_machine_without_a_gpu_has_no_failure_to_report(monkeypatch):
    monkeypatch.setattr(devices, "_NVIDIA_NODES", [])
    assert devices._gpu_failure() is None


@pytest.mark.parametrize("how", ["run", "apply", "grad"])
def test_folding_happens_on_the_chosen_device(registries, how):
    seen = set()

    @graphrt.op
    def probed(x):
        """`x`, noting where it is."""
        if not isinstance(x := x + 0, jax.core.Tracer):
            seen.update(x.devices())
        return x

    b = graphrt.Builder()
    b.output("y", b.op("reshape", b.input("x", [4], "float32"), b.op("probed", np.array([2, 2]))))
    model, feed = graphrt.Model(b.build(), device=SECOND, executor="compiled"), {"x": np.ones(4, np.float32)}
    if how == "grad":
        graphrt.run_program_grad(model.program, feed, {}, {"y": np.ones((2, 2))}, device=SECOND)
    else:
        assert (model.run(feed) if how == "run" else model.apply({}, feed))["y"].shape == (2, 2)
    assert seen == {SECOND}


def test_an_input_may_be_refilled_before_the_device_has_read_it(monkeypatch):
    class Gpu(devices.Device):
        platform = "gpu"

    queued, run = [], Driver.run
    monkeypatch.setattr(Driver, "run", lambda self, env, *args: (queued.append(dict(env)), run(self, env, *args))[1])
    x = np.ones(4, np.float32)
    model = graphrt.Model(one_op("neg", x)[0], device=Gpu("late", ("late", "any"), make_single_device_sharding(SECOND)))
    y = model.run({"in0": x}, keep_on_device=True)["out0"]
    x.fill(7)
    assert np.asarray(queued[-1]["in0"]).tolist() == [1] * 4 and y.tolist() == [-1] * 4


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_a_result_that_stays_on_the_device_does_not_follow_its_input(executor):
    (x := aligned_empty([4096], np.float32)).fill(1)  # A CPU would share this one.
    y = graphrt.Model(one_op("identity", x)[0], executor=executor).run({"in0": x}, keep_on_device=True)["out0"]
    x.fill(7)
    assert y[0] == 1
