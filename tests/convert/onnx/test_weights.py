"""Which tensors are weights, and writing them back."""

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphrt
from graphrt import GraphrtError
from tests.convert.onnx.graphs import assert_runs_as_onnxruntime, normal, onnxruntime_outputs, parsed


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def test_only_weights_are_trainable():
    source = parsed(
        """g (float[n, 3, 2, 2] x) => (y) {
            a = Sub (x, pixel_mean)  b = Conv (a, kernel)  c = BatchNormalization (b, gamma, beta, mean, variance)
            d = Resize (c, "", zoom)  n = InstanceNormalization (d, val_7, val_8)  e = PRelu (n, slope)
            f = Add (e, eps)  g = Div (f, root)  h = Add (g, mask)
            i = Clip (h, low)  j = Mul (i, gain)  k = Sub (j, frozen_running_mean)  l = Reshape (k, dims)
            codes, scale, zero = DynamicQuantizeLinear (l)  sums = MatMulInteger (codes, table, zero)
            floats = Cast <to = 1> (sums)  scales = Mul (scale, table_scale)  m = Mul (floats, scales)
            y = Add (m, bias)
        }""",
        **{name: normal(3) ** 2 for name in ("gamma", "beta", "mean", "variance")},
        val_7=np.ones(3, np.float32),
        val_8=normal(3),
        zoom=np.float32([1, 1, 2, 2]),
        slope=np.float32([0.25]),
        eps=np.float32([1e-5]),
        root=np.float32([8**0.5]),
        mask=np.triu(np.full((4, 4), -1e9, np.float32), 1),
        low=np.float32(-3),
        frozen_running_mean=normal(4),
        dims=[-1, 4],
        table=np.ones((4, 2), np.uint8),
        table_scale=normal(2),
        bias=np.zeros(2, np.float32),
        unused=normal(5),
    )
    traced = "/model/Constant_3_output_0"
    source.graph.node[0].input[1] = traced
    for name, value in {traced: normal(3, 1, 1), "kernel": normal(3, 3, 1, 1), "gain": np.float32([0.8317])}.items():
        source.graph.node.insert(0, constant(name, value))
    model = graphrt.load(source)
    assert set(model.trainable) == {"kernel", "gamma", "beta", "slope", "gain", "bias", "val_8"}
    assert {"mean", "variance", "table", "table_scale"} <= model.params.keys()
    assert model.params.keys().isdisjoint({"zoom", "dims", "unused"})


def scattered():
    """A model with a weight in every place and field that can hold one."""
    source = parsed(
        """g (float[n, 3] x, bool go) => (float[n, 2048] y) <float[3] typed = {0.3, 0.1, 0.7}> {
            listed = Constant <value_floats = [0.5, 1.5, 2.25]> ()
            a = Mul (x, listed)  b = Add (a, typed)  wide = Cast <to = 1> (half)  c = Add (b, wide)  d = local.f (c)
            e = If (go) <then_branch = p () => (t) { t = MatMul (d, inner) }, else_branch = q () => (t) { t = Neg (d) }>
            f = MatMul (e, node)  y = MatMul (f, raw)
        }
        <domain: "local", opset_import: ["": 21]>
        f (x) => (y) { w = Constant <value = float[3] {1.1, 2.2, 3.3}> ()  y = Mul (x, w) }""",
        raw=normal(3, 2048) / 100,
        unused=normal(7),
    )
    source.graph.initializer.append(helper.make_tensor("half", onnx.TensorProto.FLOAT16, [3], [0.1, 0.2, 0.3]))
    source.graph.node[6].attribute[0].g.initializer.append(numpy_helper.from_array(normal(3, 3), "inner"))
    source.graph.node.insert(0, constant("node", normal(3, 3)))
    helper.set_model_props(source, {"character": "a\nb"})
    return source


def saved(folder, external):
    path = folder / "source.onnx"
    onnx.save(scattered(), path, save_as_external_data=external, size_threshold=0, convert_attribute=True, location="w")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("external", [False, True])
def test_onnxruntime_runs_the_new_weights_and_nothing_else_changes(tmp_path, external):
    source, feed = saved(tmp_path, external), {"x": normal(2, 3), "go": np.array(True)}
    before, model = contents(tmp_path), graphrt.load(source)
    assert set(model.trainable) == {"typed", "listed", "half", "d/w", "inner", "node", "raw"}
    new = {name: jnp.asarray(value / 2) for name, value in model.params.items()}
    new["inner"] = np.asarray(new["inner"], np.float64, order="F")
    graphrt.export_weights(new, source, tuned := tmp_path / "tuned.onnx")
    assert before.items() <= contents(tmp_path).items()
    np.testing.assert_equal(assert_runs_as_onnxruntime(tuned, feed).params, {k: np.asarray(v) for k, v in new.items()})
    assert not np.allclose(onnxruntime_outputs(tuned, feed), onnxruntime_outputs(source, feed))
    graphrt.export_weights(model.params, tuned, back := tmp_path / "back.onnx")
    assert onnx.load(back) == onnx.load(source)
    assert external or back.read_bytes() == source.read_bytes()


def test_a_subset_is_enough_and_a_proto_is_left_alone(tmp_path):
    source = scattered()
    before, params = source.SerializeToString(), graphrt.load(source).params
    graphrt.export_weights({"typed": [1, 2, 3]}, source, tmp_path / "m.onnx")
    np.testing.assert_equal(graphrt.load(tmp_path / "m.onnx").params, {**params, "typed": np.float32([1, 2, 3])})
    assert source.SerializeToString() == before


def test_packed_integers_are_written_back(tmp_path):
    codes = np.arange(-7, 8).astype("int4")
    source = parsed("g (float scale) => (y) { y = DequantizeLinear (w, scale) }", w=codes)
    graphrt.export_weights({"w": codes[::-1]}, source, tmp_path / "m.onnx")
    (y,) = onnxruntime_outputs(tmp_path / "m.onnx", {"scale": np.array(1, np.float32)})
    assert y.tolist() == list(range(7, -8, -1))
    with pytest.raises(GraphrtError, match="int4, which cannot hold"):
        graphrt.export_weights({"w": np.arange(15)}, source, tmp_path / "m.onnx")


@pytest.mark.posix
@pytest.mark.parametrize(
    ("params", "destination", "message"),
    [
        ({"innr": normal(3, 3)}, "new.onnx", "no parameter named 'innr'. Did you mean 'inner'"),
        ({"raw": normal(2048, 3)}, "new.onnx", r"has shape \(3, 2048\), but the new value has shape \(2048, 3\)"),
        ({"half": np.float32([1, 2, 1e6])}, "new.onnx", "float16, which cannot hold"),
        ({"half": [1, [2], 3]}, "new.onnx", "not a regular array"),
        ({}, "source.onnx", "part of the source model"),
        ({}, "w", "part of the source model"),
        ({}, "link.onnx", "part of the source model"),
        ({}, "missing/new.onnx", "Create its folder"),
    ],
)
def test_a_refused_export_changes_no_file(tmp_path, params, destination, message):
    source = saved(tmp_path, external=True)
    (tmp_path / "link.onnx").symlink_to(source)
    before = contents(tmp_path)
    with pytest.raises(GraphrtError, match=message):
        graphrt.export_weights(params, source, tmp_path / destination)
    assert contents(tmp_path) == before
