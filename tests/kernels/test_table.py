import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.kernels.table import KERNELS, candidates
from tests.programs import dense, dense_reference, one_op, run_op, steps_of

pytestmark = pytest.mark.usefixtures("registries")
X = np.array([-1, 2], np.float32)


def test_precedence_is_target_then_dtype_then_layout():
    graphrt.op(name="probe")(lambda x: x)
    KERNELS["probe"].clear()
    keys = list(itertools.product(["npu", "cpu", "any"], ["float32", "any"], ["nhwc", "any"]))
    for key in [*reversed(keys), ("gpu", "any", "any"), ("npu", "int32", "any"), ("npu", "any", "nchw")]:
        graphrt.kernel("probe", *key)(lambda x: x)
    assert [kernel.key for kernel in candidates("probe", ["npu", "cpu", "any"], "float32", "nhwc")] == keys


def test_unknown_ops_and_taken_keys_are_refused():
    with pytest.raises(GraphrtError, match="no op named 'nope'"):
        graphrt.kernel("nope")
    with pytest.raises(GraphrtError, match="has a kernel for any/any/any already"):
        graphrt.kernel("relu")(lambda x: x)
    graphrt.kernel("relu", dtype="float32")(lambda x: x)
    with pytest.raises(GraphrtError, match="any/float32/any already"):
        graphrt.kernel("relu", dtype=np.float32)(lambda x: x)
    with pytest.raises(GraphrtError, match="exists already"):
        graphrt.op(name="relu")(lambda x: x)
    with pytest.raises(GraphrtError, match="not a layout"):
        graphrt.kernel("relu", layout="chwn")
    for target in ("cuda", "CPU", "gpu:1"):
        with pytest.raises(GraphrtError, match="not a target"):
            graphrt.kernel("relu", target=target)


def test_a_missing_kernel_lists_what_is_registered():
    graphrt.op(name="probe")(lambda x: x)
    KERNELS["probe"].clear()
    graphrt.kernel("probe", dtype="int32")(lambda x: x)
    with pytest.raises(GraphrtError, match=r"no kernel for \wpu/float32/nchw. Registered: any/int32/any"):
        run_op("probe", X)


def test_registering_invalidates_only_the_plans_that_it_affects(compiles):
    program, params = dense()
    model, x = graphrt.Model(program, params), np.ones((2, 3), np.float32)
    model.run({"x": x})
    count = len(compiles)
    graphrt.kernel("tanh", dtype="float32")(lambda x: x)
    graphrt.kernel("relu", target="elsewhere")(lambda x: x)
    model.run({"x": x})
    assert len(compiles) == count
    graphrt.kernel("relu", dtype="float32")(lambda x: jnp.maximum(x, 0) + 100)
    np.testing.assert_allclose(model.run({"x": x})["y"], dense_reference(x, params) + 100, rtol=1e-6)
    np.testing.assert_allclose(model.apply(params, {"x": x})["y"], dense_reference(x, params) + 100, rtol=1e-6)


def test_the_passes_leave_an_op_with_a_custom_kernel_alone():
    program, params = dense()
    graphrt.kernel("matmul", target="cpu", dtype="float32")(lambda a, b: 2 * a @ b)
    x = np.ones((2, 3), np.float32)
    got = graphrt.run_program(program, {"x": x}, params, "cpu")["y"]
    np.testing.assert_allclose(got, dense_reference(2 * x, params), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "key", "fuses"),
    [
        ("gather", {"dtype": "complex64"}, True),
        ("gather", {"dtype": "float32"}, True),
        ("sqrt", {"dtype": "float16"}, True),
        ("sqrt", {"layout": "nhwc"}, True),
        ("sqrt", {"dtype": "float32"}, False),
        ("sqrt", {"target": "cpu"}, False),
    ],
)
def test_a_kernel_holds_back_only_the_ops_that_it_could_receive(kind, key, fuses):
    b, table = graphrt.Builder(), np.arange(12, dtype=np.float32).reshape(3, 4) ** 2
    x = b.op("gather", b.param("table", [3, 4], "float32"), b.input("ids", [None], "int64"))
    centred = b.op("sub", x, b.op("reduce_mean", x, [-1], keepdims=True))
    variance = b.op("reduce_mean", b.op("mul", centred, centred), [-1], keepdims=True)
    b.output("y", b.op("div", centred, b.op("sqrt", b.op("add", variance, np.float32(1e-5)))))
    graphrt.kernel(kind, **key)({"gather": lambda x, ids: x[ids], "sqrt": jnp.sqrt}[kind])
    model = graphrt.Model(b.build(), {"table": table})
    assert ("layer_norm" in steps_of(model, {"ids": [2, 0]})) == fuses
    want = (table - table.mean(1, keepdims=True)) / np.sqrt(table.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(model.run({"ids": [2, 0]})["y"], want[[2, 0]], rtol=1e-5)


def test_a_users_result_is_held_to_the_type_rule():
    graphrt.kernel("relu", dtype="float16")(lambda x: jnp.maximum(x, 0).astype("float32"))
    assert run_op("relu", np.ones(2, np.float16)).dtype == np.float16
    graphrt.op(name="halve", types=lambda x: x)(lambda x: x[::2])
    with pytest.raises(GraphrtError, match=r"gave the shape \[2\], but the op's type rule says float64\[4\]"):
        run_op("halve", np.ones(4))


def test_a_users_rule_never_stands_for_its_body():
    graphrt.op(name="next", elementwise=True, types=lambda x: x)(lambda x: x + 1)
    b = graphrt.Builder()
    b.output("y", b.op("neg", b.op("next", b.op("shape", b.input("x", [3], "float32")))))
    assert graphrt.run_program(b.build(), {"x": np.ones(3)})["y"].tolist() == [-4]


def test_facts_that_make_no_sense_are_refused():
    for facts, message in [
        ({"folds": True}, "no fact named"),
        ({"types": 1}, "function"),
        ({"moves": "y"}, "operands"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            graphrt.op(name="new", **facts)(lambda x: x)
    with pytest.raises(GraphrtError, match="built in"):
        graphrt.onnx_form("relu")


def test_a_kernel_can_decline():
    graphrt.kernel("relu", dtype="float32")(lambda x: x * 10 if x.size == 2 else NotImplemented)
    assert run_op("relu", X).tolist() == [-10, 20]
    assert run_op("relu", X[:1]).tolist() == [0]


def test_an_attribute_that_a_kernel_ignores_is_an_error():
    graphrt.kernel("add", dtype="float32")(lambda x, y: x - y)
    assert run_op("add", X, X, axis=-1).tolist() == [0, 0]
    with pytest.raises(GraphrtError, match="does not take axis=0"):
        run_op("add", X, X, axis=0)


def test_a_new_op_is_one_function():
    @graphrt.op
    def repeat_scaled(x, times: graphrt.Static, *, scale: float = 1.0):
        return jnp.tile(x, int(times)) * scale

    program, inputs = one_op("repeat_scaled", X, np.array(2), scale=3.0)
    assert graphrt.run_program(program, inputs)["out0"].tolist() == [-3, 6, -3, 6]
    assert graphrt.run_program_grad(program, inputs, {}, {"out0": np.ones(4)})["in0"].tolist() == [6, 6]


def test_a_custom_device_has_its_own_kernels_and_a_fallback():
    cpu = jax.devices("cpu")[0]
    graphrt.kernel("relu", target="npu", dtype="float32", layout="any")(lambda x: x + 1)
    graphrt.kernel("neg", target="cpu")(lambda x: x + 2)
    graphrt.register_device("npu", cpu)
    graphrt.register_device("like-cpu", cpu, fallback="cpu")
    graphrt.register_device("strict", cpu, fallback=None)

    def run(kind, device):
        return graphrt.run_program(*one_op(kind, X), {}, device)["out0"].tolist()

    assert (run("relu", "npu"), run("relu", "cpu"), run("relu", "like-cpu")) == ([0, 3], [0, 2], [0, 2])
    assert (run("neg", "npu"), run("neg", "cpu"), run("neg", "like-cpu")) == ([1, -2], [1, 4], [1, 4])
    with pytest.raises(GraphrtError, match="no kernel for strict/float32/nchw"):
        run("relu", "strict")


@pytest.mark.parametrize(
    ("name", "device", "fallback", "message"),
    [
        ("cpu", None, "any", "taken"),
        ("a:1", None, "any", "cannot name a device"),
        ("npu", "cpu", "any", "needs a jax.Device"),
        ("npu", None, "tpu", "cannot be the fallback"),
    ],
)
def test_register_device_refuses(name, device, fallback, message):
    with pytest.raises(GraphrtError, match=message):
        graphrt.register_device(name, device or jax.devices()[0], fallback=fallback)
