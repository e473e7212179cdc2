"""`graphrt finetune`, judged by onnxruntime on examples that graphrt never saw."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import graphrt
from graphrt.cli import main


def write_model(path, ending, batch="batch"):
    """Convolution, batch norm and a dense layer whose weight is a Constant node. `ending` is the last op."""
    rng = np.random.default_rng(0)
    shapes = {"conv.w": (8, 1, 3, 3), "bn.scale": 8, "bn.bias": 8, "bn.mean": 8}
    values = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()} | {"bn.var": rng.uniform(1, 2, 8)}
    dense = numpy_helper.from_array(rng.normal(0, 0.3, (8, 2)).astype("float32"))
    nodes = [
        helper.make_node("Conv", ["image", "conv.w"], ["a"]),
        helper.make_node("BatchNormalization", ["a", "bn.scale", "bn.bias", "bn.mean", "bn.var"], ["b"]),
        helper.make_node("Relu", ["b"], ["c"]),
        helper.make_node("ReduceMean", ["c"], ["d"], axes=[2, 3], keepdims=0),
        helper.make_node("Constant", [], ["dense.w"], value=dense),
        helper.make_node("MatMul", ["d", "dense.w"], ["e"]),
        helper.make_node(ending, ["e"], ["out"]),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [batch, 1, 8, 8])],
        [helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, [batch, 2])],
        [numpy_helper.from_array(value.astype("float32"), name) for name, value in values.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def stripes(count, seed):
    """Noisy stripes. The label is 1 if they are upright."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2, count)
    waves = np.sin(1.5 * np.indices((8, 8))[labels][:, None] + rng.uniform(0, 6, (count, 1, 1, 1)))
    return (waves + rng.normal(0, 0.3, waves.shape)).astype("float32"), labels


def run_onnxruntime(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"image": x})[0]


def finetune(*arguments):
    return main(["finetune", "m.onnx", "--data", "train.npz", *arguments])


@pytest.fixture(autouse=True)
def classifier_and_data(in_a_folder):
    write_model("m.onnx", "Softmax")
    np.savez("train.npz", **dict(zip(("image", "labels"), stripes(200, seed=0), strict=True)))


def test_onnxruntime_classifies_better_with_the_copy(capsys, tmp_path):
    source = (tmp_path / "m.onnx").read_bytes()
    assert not finetune("-o", "tuned.onnx", "--learning-rate", "0.03", "--freeze", "bn.b*")
    x, labels = stripes(200, seed=1)
    before, after = run_onnxruntime("m.onnx", x), run_onnxruntime("tuned.onnx", x)
    assert np.mean(before.argmax(1) == labels) < 0.7 and np.mean(after.argmax(1) == labels) > 0.95
    old, new = graphrt.load("m.onnx"), graphrt.load("tuned.onnx")
    np.testing.assert_allclose(new.run({"image": x})["out"], after, atol=1e-5)
    changed = {name for name, value in old.params.items() if (new.params[name] != value).any()}
    assert changed == {"conv.w", "bn.scale", "dense.w"} and (tmp_path / "m.onnx").read_bytes() == source

    printed, told = capsys.readouterr()
    assert "160 examples to train on, 40 held out" in told
    first, last = map(float, re.search(r"accuracy +(\S+) +(\S+)", printed).groups())
    assert first < 0.75 and last > 0.9


def test_regression_with_a_fixed_batch_writes_a_grt(capsys):
    write_model("m.onnx", "Identity", batch=3)
    x, labels = stripes(100, seed=0)
    np.savez("train.npz", x=x, y=np.eye(2)[labels] * 2)
    assert not finetune("--learning-rate", "0.03")
    x, labels = stripes(3, seed=1)
    np.testing.assert_allclose(
        graphrt.load("m-finetuned.grt").run({"image": x})["out"], np.eye(2)[labels] * 2, atol=0.4
    )
    assert "mae" in capsys.readouterr().out


def test_a_grt_keeps_its_softmax_and_a_checkpoint_resumes():
    options = "--epochs", "1", "--checkpoint", "run.safetensors", "--recompute"
    assert not finetune("-o", "first.grt", *options)
    assert not finetune("-o", "again.grt", *options)
    first, again = graphrt.load("first.grt"), graphrt.load("again.grt")
    assert first.program == graphrt.load("m.onnx").program
    np.testing.assert_equal(first.params, again.params)


def test_a_released_commands_checkpoint_resumes_with_its_own_split_only(capsys):
    """The file holds one epoch, with this pattern. Never write it again."""
    shutil.copy(Path(__file__).parents[1] / "data/finetune_version_1.safetensors", "run")
    options = "--checkpoint", "run", "--epochs", "2", "--freeze", "bn.*"
    assert finetune(*options, "--seed", "1") and "its first loss was" in capsys.readouterr().err
    losses = graphrt.load_combine("run")["graphrt.train/losses"]
    assert not finetune(*options)
    resumed = graphrt.load_combine("run")["graphrt.train/losses"]
    assert len(resumed) == 10 and resumed[:5].tolist() == losses.tolist()


@pytest.fixture
def paddle_model():
    """One with two outputs, and data whose targets are named after the first."""
    shutil.copytree(Path(__file__).parents[1] / "data/paddle/mlp_legacy", "mlp")
    model = graphrt.load("mlp")
    (name, type_), output = model.program.inputs[0], model.program.outputs[0].name
    x = np.random.default_rng(0).normal(size=(40, *type_.shape[1:]))
    np.savez("train.npz", **{name: x, output: np.zeros(40, "uint8")})
    return model


def test_a_paddle_folder_is_trained_on_the_output_that_the_targets_name(paddle_model, capsys):
    assert not main(["finetune", "mlp", "--data", "train.npz", "-o", "tuned", "--learning-rate", "0.1"])
    assert f"Classification on {paddle_model.program.outputs[0].name!r}" in capsys.readouterr().err
    tuned, (name, type_) = graphrt.load("tuned"), paddle_model.program.inputs[0]
    inputs = {name: np.random.default_rng(1).normal(size=(50, *type_.shape[1:]))}
    before, after = (np.mean([*model.run(inputs).values()][0].argmax(1) == 0) for model in (paddle_model, tuned))
    assert before < 0.6 and after > 0.95


@pytest.mark.parametrize(
    ("output", "message"),
    [("mlp", "is the model itself"), ("t.json", "End the name in .pdmodel or .grt"), ("train.npz", "it is a file")],
)
def test_a_paddle_models_destination_is_checked_first(paddle_model, output, message, capsys):
    assert main(["finetune", "mlp", "--data", "absent.npz", "-o", output])
    assert message in capsys.readouterr().err


def test_a_result_that_is_worse_replaces_no_file(capsys, tmp_path):
    graphrt.finetune("m.onnx", "train.npz", output="good.onnx", learning_rate=0.03, epochs=5, progress=False)
    Path("old.onnx").write_bytes(old := Path("m.onnx").read_bytes())
    x, labels = stripes(100, seed=2)
    np.savez("wrong.npz", x=x, y=1 - labels)
    command = "finetune good.onnx --data wrong.npz --validation train.npz -o old.onnx --epochs 1 --learning-rate 1"
    assert main(command.split()) and "The result is worse than the source" in capsys.readouterr().err
    assert Path("old.onnx").read_bytes() == old and not list(tmp_path.glob(".*"))


def test_classes_that_exclude_each_other_get_a_softmax():
    write_model("m.onnx", "Sigmoid")
    assert not finetune("-o", "tuned.onnx", "--epochs", "1")
    np.testing.assert_allclose(run_onnxruntime("tuned.onnx", stripes(5, seed=1)[0]).sum(1), 1, atol=1e-6)


@pytest.mark.parametrize("option", ["--epochs=0", "--validation=20", "--learning-rate=nan", "--batch-size=-1"])
def test_numbers_out_of_range_are_usage_errors(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune(option)
    assert f"{option.partition('=')[2]!r} is not a" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "m.onnx"], "is the model itself"),
        (["-o", "m.pdmodel"], "keeps the format of m.onnx"),
        (["-o", "missing/m.grt"], "missing is not a folder"),
        (["-o", "m"], "is the model itself"),
        (["-o", "tuned"], "End the name in .onnx or .grt"),
        (["-o", "a.grt", "--checkpoint", "./a.grt"], "is the checkpoint too"),
        (["--fetch", "d", "--task", "regression"], "Regression needs equal shapes"),
        (["--validation", "0.999"], "leaves none to train on"),
    ],
)
def test_mistakes_are_refused_before_training(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("graphrt.training.loop.Loop.run", lambda *_, **__: pytest.fail("Training began."))
    assert finetune(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("squash", ["sigmoid", "softmax", "written out"])
def test_probabilities_are_not_taken_for_logits(squash):
    b = graphrt.Builder()
    logits = b.op("mul", b.input("x", ["batch", 2], "float32"), b.param("w", [2], "float32"))
    if squash == "written out":
        b.output("p", b.op("div", powers := b.op("exp", logits), b.op("reduce_sum", powers, [1], keepdims=True)))
    else:
        b.output("p", b.op("clip", b.op(squash, logits), np.float32(1e-6), np.float32(1 - 1e-6)))
    model, x = graphrt.Model(b.build(), {"w": np.ones(2)}), np.random.default_rng(0).normal(size=(8, 2))
    if squash == "sigmoid":
        targets, expected = x > 0, np.log1p(np.exp(-abs(x))).mean()
    else:
        targets, expected = x.argmax(1), np.log1p(np.exp(-abs(x[:, 0] - x[:, 1]))).mean()
    np.savez("d.npz", x=x, y=targets)
    assert graphrt.evaluate(model, "d.npz") == pytest.approx({"loss": expected, "accuracy": 1}, rel=1e-5)
