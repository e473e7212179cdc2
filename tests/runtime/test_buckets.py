"""What is cropped depends on this call alone, and padding never reaches a scale."""

import itertools
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import graphrt
from graphrt.runtime.padding import quantises_by_range

RNG = np.random.default_rng(0)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_no_real_row_is_cut_whatever_came_before(executor):
    source = parsed("g (float[1,1,H,W] x) => (float[1,1,A,B] y) <float[4] s = {1,1,2,2}> { y = Resize (x, , s) }")
    model = graphrt.load(source, executor=executor, buckets={"H": [32, 64], "W": [32, 64]})
    for height, width in [(24, 48), (30, 40), (24, 48), (20, 20), (20, 30)]:
        x = RNG.normal(size=(1, 1, height, width)).astype("float32")
        y = model.run({"x": x})["y"]
        np.testing.assert_array_equal(y[..., : 2 * height, : 2 * width], x.repeat(2, 2).repeat(2, 3))
    assert y.shape == (1, 1, 64, 64)


def test_every_order_of_calls_gives_the_same_shapes():
    source = parsed("""g (float[n] x, float[m] z) => (float[a] head, float[b] both, float[c] flat)
        <int64[1] zero = {0}, int64[1] five = {5}, int64[1] all = {-1}>
        { head = Slice (x, zero, five)  both = Concat <axis = 0> (x, z)  flat = Reshape (z, all) }""")
    calls, seen = [(2, 2), (3, 6), (4, 3), (7, 2)], {}
    for order in itertools.permutations(calls):
        model = graphrt.load(source, buckets={"n": [4, 8], "m": [4, 8]})
        for n, m in order:
            shapes = [y.shape for y in model.run({"x": np.ones(n), "z": np.ones(m)}).values()]
            assert seen.setdefault((n, m), shapes) == shapes
            assert shapes[0] == (min(n, 5),) and shapes[1][0] >= n + m and shapes[2] == (m,)


def test_dims_of_one_name_are_cropped_each_to_its_own_size():
    source = parsed("g (float[n,2] a, float[n,2] b) => (float[n,n] y) { t = Transpose (b)  y = MatMul (a, t) }")
    a, b = np.arange(6.0).reshape(3, 2), np.arange(10.0).reshape(5, 2)
    assert graphrt.load(source, buckets={"n": [8]}).run({"a": a, "b": b})["y"].tolist() == (a @ b.T).tolist()


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_arrays_on_the_device_are_padded_and_cropped_exactly(executor):
    source = parsed("g (int64[n] x) => (int64[n] y) { y = Neg (x) }")
    model, x = graphrt.load(source, executor=executor, buckets={"n": [8]}), [2**40, 1, 2]
    for _ in range(2):
        x = model.run({"x": x}, keep_on_device=True)["y"]
    assert np.asarray(x).tolist() == [2**40, 1, 2]


def test_the_result_of_a_users_op_is_cropped(registries):
    @graphrt.op
    def doubled(x):
        """Twice `x`."""
        return x * 2

    b = graphrt.Builder()
    b.output("y", b.op("doubled", b.input("x", ["n"], "float32")))
    assert graphrt.Model(b.build(), buckets={"n": [8]}).run({"x": [1, 2, 3]})["y"].tolist() == [2, 4, 6]


ROUND_TRIPS = {
    "op": "q, s, z = DynamicQuantizeLinear (h)  y = DequantizeLinear (q, s, z)",
    "scale": "m = ReduceMax <keepdims=0> (h)  s = Div (m, big)  q = QuantizeLinear (h, s)  y = DequantizeLinear (q, s)",
    "round": "m = ReduceMax (h)  s = Div (big, m)  t = Mul (h, s)  q = Round (t)  y = Div (q, s)",
}


@pytest.mark.parametrize("form", ROUND_TRIPS)
def test_padding_does_not_change_a_dynamically_quantised_model(form):
    source = parsed(
        f"g (float[n,4] x) => (float[n,4] y) <float big = {{99}}> {{ h = Add (x, big) {ROUND_TRIPS[form]} }}"
    )
    feed = {"x": RNG.uniform(-99, -98, (3, 4))}
    want = graphrt.load(source).run(feed)["y"]
    np.testing.assert_array_equal(graphrt.load(source, buckets={"n": [8]}).run(feed)["y"], want)


def test_fixed_scales_and_scales_of_weights_leave_padding_on():
    source = parsed("""g (float[n,2] x) => (float[n,2] y) <float s = {0.1}, float[2] w = {1, 2}> {
        m = ReduceMax (x)  d = Sub (x, m)  q = QuantizeLinear (d, s)  h = DequantizeLinear (q, s)
        wq, ws, wz = DynamicQuantizeLinear (w)  v = DequantizeLinear (wq, ws, wz)  y = Mul (h, v) }""")
    assert not quantises_by_range(graphrt.load(source).program, ["x"])


def test_buckets_do_not_start_jax():
    code = """import numpy as np, graphrt
from jax._src import xla_bridge
model = graphrt.load("programs/digits.grt", buckets={"batch": [8]})
print(model.run({"image": np.zeros((5, 8, 8))}, ["logits"])["logits"].shape, xla_bridge.backends_are_initialized())"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "(5, 10) False\n"
