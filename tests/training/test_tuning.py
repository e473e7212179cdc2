"""Which weights train and how: layer paths, LoRA, training mode, and the frozen front."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import graphrt
from graphrt.cli import main
from graphrt.training import lora
from graphrt.training.front import Front
from graphrt.training.mode import is_dropout
from graphrt.training.tuning import Choice, Tuning
from tests.training.models import squared_error

RNG = np.random.default_rng(0)
SHAPES = {"onnx::Conv_1": (6, 2, 3), "onnx::MatMul_2": (6, 5), "val_3": (5, 5), "block.2.fc.bias": 5, "out": (2, 5)}
WEIGHTS = {name: RNG.normal(0, 0.4, shape).astype("float32") for name, shape in SHAPES.items()}
X, Y = RNG.normal(size=(8, 2, 3)).astype("float32"), RNG.normal(size=(8, 2)).astype("float32")


def onnx_model(nodes, weights, shape):
    value, tensors = (
        onnx.helper.make_tensor_value_info,
        [onnx.numpy_helper.from_array(v, n) for n, v in weights.items()],
    )
    graph = onnx.helper.make_graph(nodes, "net", [value("x", 1, shape)], [value("y", 1, None)], tensors)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 15)], ir_version=8)


def network():
    """Its weights have an exporter's names. The last reshape reads the shape of an early value."""
    node = onnx.helper.make_node
    nodes = [
        node("Conv", ["x", "onnx::Conv_1"], ["a"], "/block/block.0/conv/Conv"),
        node("Flatten", ["a"], ["b"]),
        node("MatMul", ["b", "onnx::MatMul_2"], ["c"], "/block.1/fc/MatMul"),
        node("Tanh", ["c"], ["d"]),
        node("Transpose", ["val_3"], ["t"]),
        node("MatMul", ["d", "t"], ["e"], "node_MatMul_7"),
        node("Add", ["e", "block.2.fc.bias"], ["f"], "node_linear"),
        node("Gemm", ["f", "out"], ["g"], "/out/Gemm", transB=1),
        node("Shape", ["x"], ["shape"], end=2),
        node("Reshape", ["g", "shape"], ["y"]),
    ]
    return onnx_model(nodes, WEIGHTS, ["n", 2, 3])


def forward(weights):
    conv, first, second, bias, out = (weights[name] for name in SHAPES)
    return (np.tanh(X.reshape(8, 6) @ conv.reshape(6, 6).T @ first) @ second.T + bias) @ out.T


def train(model, batches, rate=0.1, loss=squared_error, **options):
    return graphrt.train(model, loss, batches, optax.sgd(rate), progress=False, **options)


@pytest.mark.parametrize(
    ("choice", "trained"),
    [
        (Choice(train_only="*block.0*"), {"onnx::Conv_1"}),
        (Choice(train_only=["/block.1/*", "out"]), {"onnx::MatMul_2", "out"}),
        (Choice(train_only="block.1.fc"), {"onnx::MatMul_2"}),
        (Choice(train_only="block.2.*"), {"val_3", "block.2.fc.bias"}),
        (Choice(train_only="block.*", freeze="*.fc.*"), {"onnx::Conv_1"}),
        (Choice(freeze="*", head=["out"]), {"out"}),
        (Choice(freeze="block.*", by_path=False), set(SHAPES) - {"block.2.fc.bias"}),
    ],
)
def test_weights_are_chosen_by_layer_path(choice, trained):
    assert Tuning(graphrt.load(network()), None, choice, {}, 0).weights.keys() == trained


def test_a_layers_path_comes_from_pytorchs_notes_and_never_from_a_shared_bias(tmp_path):
    node = onnx.helper.make_node
    nodes = [node("MatMul", ["x", "val_1"], ["a"]), node("Add", ["a", "first.bias"], ["b"])]
    nodes += [node("MatMul", ["b", "val_2"], ["c"]), node("Add", ["c", "first.bias"], ["y"])]
    for product, layer in zip(nodes[::2], ("first", "last.q_proj"), strict=True):
        product.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", layer, "linear"]))
    weights = {"val_1": WEIGHTS["val_3"], "val_2": WEIGHTS["val_3"], "first.bias": WEIGHTS["block.2.fc.bias"]}
    graphrt.load(onnx_model(nodes, weights, ["n", 5])).save(tmp_path / "m.grt")
    model = graphrt.load(tmp_path / "m.grt")
    for choice in (Choice(freeze="first*"), Choice(train_only="*q_proj")):
        assert Tuning(model, None, choice, {}, 0).weights.keys() == {"val_2"}


def test_the_program_with_factors_computes_what_the_merged_weights_do():
    tuning = Tuning(graphrt.load(network()), None, Choice(lora=1), {}, 0)
    factors = {name: RNG.normal(0, 0.5, array.shape).astype("float32") for name, array in tuning.weights.items()}
    assert len(factors) == 8
    adapted = graphrt.Model(tuning.training_program(), WEIGHTS | factors).run({"x": X})["y"]
    np.testing.assert_allclose(adapted, forward(WEIGHTS | lora.merged(factors, WEIGHTS)), rtol=1e-4, atol=1e-5)
    assert abs(adapted - forward(WEIGHTS)).max() > 0.1


def test_lora_makes_changes_of_its_rank_and_export_merges_them(tmp_path):
    onnx.save(network(), source := tmp_path / "m.onnx")
    trained = train(graphrt.load(source), [({"x": X}, Y)], steps=30, lora=2, checkpoint=tmp_path / "run")
    assert trained.losses[0] == pytest.approx(np.mean((forward(WEIGHTS) - Y) ** 2), rel=1e-5)
    assert np.mean((forward(trained.params) - Y) ** 2) < trained.losses[-1] < 0.7 * trained.losses[0]
    changes = [(trained.params[name] - old).reshape(len(old), -1) for name, old in WEIGHTS.items()]
    assert [np.linalg.matrix_rank(change, 1e-5) for change in changes] == [2, 2, 2, 0, 2]
    assert not main(["export", f"{tmp_path}/run", f"--source={source}", f"--output={tmp_path}/out.onnx"])
    np.testing.assert_equal(graphrt.load(tmp_path / "out.onnx").params, trained.params)


def test_export_says_that_it_leaves_out_an_extra_head(tmp_path, capsys):
    onnx.save(network(), source := tmp_path / "m.onnx")
    graphrt.save_combine({"out": -WEIGHTS["out"], "mine": Y}, tmp_path / "run", metadata={"extra_params": "mine"})
    assert not main(["export", f"{tmp_path}/run", f"--source={source}", f"--output={tmp_path}/out.onnx"])
    assert "warning: The run also trained 'mine'" in capsys.readouterr().err


def test_a_frozen_front_runs_once_for_each_batch_and_changes_no_result(monkeypatch):
    model, batches, runs = graphrt.load(network()), [({"x": X}, Y), ({"x": X[:3] * 2}, Y[:3])], []
    plain = train(model, lambda step: batches[step % 2], steps=8, train_only="out")
    features = Front.features
    monkeypatch.setattr(Front, "features", lambda f, x, key=None: runs.append(f.has(key)) or features(f, x, key))
    cached = train(model, batches, steps=8, train_only="out")
    assert runs == [False] * 3 + [True] * 6  # The first only shows what the front gives.
    np.testing.assert_allclose(cached.losses, plain.losses, rtol=1e-5)
    np.testing.assert_allclose(cached.params["out"], plain.params["out"], rtol=1e-4)


def test_training_mode_uses_the_batchs_statistics_and_updates_the_running_ones(tmp_path):
    weights = {
        name: np.array(v, "float32") for name, v in {"s": [2, 3], "b": [1, -1], "m": [5, 6], "v": [7, 8]}.items()
    }
    model = graphrt.load(onnx_model([onnx.helper.make_node("BatchNormalization", [*"xsbmv"], ["y"])], weights, None))
    options = {"rate": 0, "training_mode": True, "checkpoint": tmp_path / "run", "validation": [({"x": X}, X)]}
    train(model, [({"x": X}, X)], **options)
    trained = train(model, [({"x": X}, X)], steps=2, **options)

    def loss(mean, variance):
        y = (X.transpose(0, 2, 1) - mean) / np.sqrt(variance + 1e-5) * weights["s"] + weights["b"]
        return np.mean((y - X.transpose(0, 2, 1)) ** 2)

    batch = X.mean((0, 2)), X.var((0, 2))
    running = [0.81 * weights[name] + 0.19 * moment for name, moment in zip("mv", batch, strict=True)]
    np.testing.assert_allclose(trained.losses, [loss(*batch)] * 2, rtol=1e-5)
    np.testing.assert_allclose([trained.params["m"], trained.params["v"]], running, rtol=1e-5)
    assert trained.best["validation_loss"] == pytest.approx(loss(*running), rel=1e-5)
    assert not Tuning(model, None, Choice(freeze="[mv]", training_mode=True), {}, 0).statistics


def test_training_mode_drops_what_the_file_says_and_validation_nothing():
    nodes = [onnx.helper.make_node("Mul", ["x", "w"], ["a"]), onnx.helper.make_node("Dropout", ["a", "p"], ["y"])]
    model = graphrt.load(onnx_model(nodes, {"w": np.full(2, 3, "float32"), "p": np.array(0.25, "float32")}, ["n", 2]))

    def loss(outputs, _):
        return outputs["y"].mean(), {"dropped": jnp.mean(outputs["y"] == 0), "top": outputs["y"].max()}

    batches = [({"x": np.ones((5000, 2), "float32")}, None)]
    first, second = train(model, batches, 0, loss, steps=2, training_mode=True, validation=batches).epochs
    assert first["dropped"] == pytest.approx(0.25, abs=0.02) and first["dropped"] != second["dropped"]
    assert (first["top"], first["validation_top"], first["validation_dropped"]) == pytest.approx((4, 3, 0))


def test_a_paddle_models_dropout_is_marked(corpus):
    ops = graphrt.load(Path(corpus, "paddle/ppocr_v4_rec_legacy")).program.ops
    assert {round(op.attrs["dropout"], 3) for op in ops if is_dropout(op)} == {0.1}
