"""Placement, over the two host devices that conftest.py asks for."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import graphrt
from graphrt import GraphrtError
from tests.programs import assert_same, dense, dense_reference, one_op

PROGRAM, PARAMS = dense()
X = np.random.default_rng(1).normal(size=(6, 3)).astype(np.float32)
CPUS = jax.devices("cpu")[:2]
MESH = Mesh(np.array(CPUS), ("data",))


@pytest.mark.parametrize("device", ["cpu:1", "npu", CPUS[1]])
def test_a_model_runs_where_it_is_placed(device, registries):
    graphrt.register_device("npu", CPUS[1])
    model = graphrt.Model(PROGRAM, jax.device_put(PARAMS, CPUS[0]), device)
    for x in (X, jax.device_put(X, CPUS[0])):
        y = model.run({"x": x}, keep_on_device=True)["y"]
        assert y.devices() == {CPUS[1]}
        np.testing.assert_allclose(y, dense_reference(X, PARAMS), atol=1e-6)


def test_parameters_move_once(monkeypatch):
    model = graphrt.Model(PROGRAM, PARAMS, "cpu:1")
    model.run({"x": X})
    monkeypatch.setattr(jax, "device_put", lambda *args: pytest.fail("moved again"))
    np.testing.assert_allclose(model.run({"x": X[:1]})["y"], dense_reference(X[:1], PARAMS), atol=1e-6)


def test_outputs_feed_the_next_call_from_the_device():
    model = graphrt.Model(one_op("add", np.zeros(1, np.int64), 2**40)[0], device="cpu:1")
    state = [1]
    for _ in range(3):
        state = model.run({"in0": state}, keep_on_device=True)["out0"]
    assert isinstance(state, jax.Array) and np.asarray(state).tolist() == [3 * 2**40 + 1]


@pytest.mark.parametrize("device", ["gpu:99", "cpu:99", "npu", "", 0, ["cpu"]])
def test_an_absent_device_is_an_error(device):
    with pytest.raises(GraphrtError, match="no device|not a device"):
        graphrt.run_program(PROGRAM, {"x": X}, PARAMS, device)


@pytest.mark.parametrize("mesh", [MESH, jax.make_mesh((2,), ("data",), devices=CPUS)])
def test_batches_shard_over_a_mesh(mesh):
    model = graphrt.Model(PROGRAM, PARAMS, mesh)
    y = model.run({"x": X}, keep_on_device=True)["y"]
    assert [shard.data.shape for shard in y.addressable_shards] == [(3, 4), (3, 4)]
    np.testing.assert_allclose(y, dense_reference(X, PARAMS), atol=1e-6)
    np.testing.assert_allclose(model.run({"x": X[:5]})["y"], dense_reference(X[:5], PARAMS), atol=1e-6)
    got = graphrt.run_program_grad(PROGRAM, {"x": X}, PARAMS, {"linear": np.ones((6, 4))}, device=mesh)
    np.testing.assert_allclose(got["w"], X.T @ np.ones((6, 4)), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu:1", MESH])
def test_host_steps_work_on_any_device(device):
    b = graphrt.Builder()
    x = b.input("x", [None, 3], "float32")
    b.output("y", b.op("exp", b.op("gather_nd", x, b.op("transpose", b.op("nonzero", b.op("relu", x))))))
    np.testing.assert_allclose(graphrt.run_program(b.build(), {"x": X}, {}, device)["y"], np.exp(X[X > 0]), 1e-6)
    got = graphrt.run_program_grad(b.build(), {"x": X}, {}, {"y": np.ones((X > 0).sum())}, device=device)
    np.testing.assert_allclose(got["x"], np.exp(X) * (X > 0), 1e-6)


def test_a_checkpoint_goes_from_any_device_to_any_other(tmp_path, registries):
    graphrt.register_device("npu", CPUS[1])
    want, path = {"big": np.array([2**40 + 1, 5]), "x": X, "odd": X[:5, 0], "scalar": np.array(1.5)}, tmp_path / "c"
    graphrt.save_combine(want, path)
    split, whole = NamedSharding(MESH, PartitionSpec("data")), NamedSharding(MESH, PartitionSpec())
    for device, devices in [
        ("npu", CPUS[1:]),
        (split, CPUS),
        ("cpu", CPUS[:1]),
        (MESH, CPUS),
        (lambda *_: whole, CPUS),
    ]:
        got = graphrt.load_combine(path, device=device)
        for name, array in want.items():
            assert got[name].devices() == set(devices)
            assert_same(got[name], array)
        assert got["x"].is_fully_replicated == (device is not split)
        graphrt.save_combine(got, path)
    with pytest.raises(GraphrtError, match="tensor 'odd' cannot be placed"):
        graphrt.load_combine(path, ["odd"], lambda name, shape: split)


def test_meshes_of_one_shape_keep_their_own_devices():
    for device in CPUS:
        model = graphrt.Model(PROGRAM, PARAMS, Mesh(np.array([device]), ("data",)))
        again = graphrt.Model(PROGRAM, PARAMS, model.device)
        assert again.run({"x": X}, keep_on_device=True)["y"].devices() == {device}
