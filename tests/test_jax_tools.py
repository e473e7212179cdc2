"""`apply` under JAX's debugging modes, and on the meshes of `jax.make_mesh`."""

from contextlib import nullcontext

import jax
import numpy as np
import onnx.parser
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import graphrt

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
g (int64[N, 2] ids) => (float[N, 2] y, float total) <
    float[3, 2] table = {1, 2, 3, 5, 8, 6}, float[4] s = {1, 2, 3, 4}, float[4, 2] w = {1, 0, 2, 1, 0, 3, 1, 1},
    int64[1] flat = {-1}, int64[2] rows = {-1, 4}
> {
    found = Gather(table, ids)
    row = Reshape(found, flat)
    x = Reshape(row, rows)
    normed = LayerNormalization(x, s)
    y = MatMul(normed, w)
    total = ReduceSum<keepdims = 0>(y)
}"""
IDS = np.array([[0, 1], [2, 0]], np.int32)


@pytest.fixture(scope="module")
def model():
    return graphrt.load(onnx.parser.parse_model(MODEL))


def expected(params):
    """The output, and the gradient of its sum by `w`."""
    x = params["table"][IDS].reshape(2, 4)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * params["s"]
    return normed @ params["w"], normed.T @ np.ones((2, 2))


def with_gradient(model):
    def function(params, ids):
        results = model.apply(params, {"ids": ids})
        return results["total"], results["y"]

    return jax.grad(function, has_aux=True)


def check(model, gradients, y):
    for found, wanted in zip((y, gradients["w"]), expected(model.params), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_without_jit(model):
    with jax.disable_jit():
        check(model, *with_gradient(model)({"w": model.params["w"]}, IDS))


def test_debug_nans_names_the_op(model):
    with jax.debug_nans(True):
        np.testing.assert_allclose(model.apply({}, {"ids": IDS})["y"], expected(model.params)[0], rtol=1e-4)
        with pytest.raises(FloatingPointError, match="layer_norm"):
            model.apply({"table": np.full((3, 2), np.inf, "float32")}, {"ids": IDS})


@pytest.mark.parametrize(("transform", "context"), [(jax.jit, nullcontext), (lambda f: f, jax.set_mesh)])
def test_on_explicit_axes(model, transform, context):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    params = jax.device_put(
        {name: model.params[name] for name in model.trainable}, NamedSharding(mesh, PartitionSpec())
    )
    with context(mesh):
        gradients, y = transform(with_gradient(model))(
            params, jax.device_put(IDS, NamedSharding(mesh, PartitionSpec("data")))
        )
    check(model, gradients, y)
    assert transform is not jax.jit or y.sharding.shard_shape(y.shape) == (1, 2)
