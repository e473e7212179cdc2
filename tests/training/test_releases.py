"""Files that releases wrote, in a folder for each commit. They must open for ever, so never write them again."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.cli import main
from graphrt.training.state import model_weights
from tests.tasks.test_finetune import run_onnxruntime, stripes, write_model
from tests.training.models import classifier, cross_entropy, line_batch, linear, squared_error, token_batch
from tests.training.test_loop import descend, train

FILES = Path(__file__).parents[1] / "data" / "releases"
BATCHES = [line_batch(step) for step in range(4)]
both = pytest.mark.parametrize("commit", ["cb1c252", "ed95c04"])


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@both
def test_an_imported_model_runs(commit):
    write_model("m.onnx", "Softmax")
    model, x = graphrt.load(FILES / commit / "stripes.grt"), stripes(4, seed=0)[0]
    np.testing.assert_allclose(model.run({"image": x})["out"], run_onnxruntime("m.onnx", x), rtol=1e-5)
    assert commit == "cb1c252" or model.metadata["labels"] == "flat,upright"


@both
def test_six_steps_of_adam_go_on_with_their_own_data_only(commit):
    path = shutil.copy(FILES / commit / "adam.safetensors", "run")
    with pytest.raises(GraphrtError, match="its first loss was"):
        train(linear(), squared_error, BATCHES[1:], optax.adam(0.1), steps=9, checkpoint=path)
    resumed, unbroken = (
        train(linear(), squared_error, BATCHES, optax.adam(0.1), steps=9, checkpoint=each) for each in (path, None)
    )
    np.testing.assert_allclose(resumed.params["w"], unbroken.params["w"], atol=1e-6)
    assert len(resumed.losses) == 9


def test_a_run_keeps_holding_out_the_end_and_drops_its_worst_epoch():
    def loss(outputs, targets):
        return squared_error(outputs, targets), {"mse": squared_error(outputs, targets)}

    path = shutil.copy(FILES / "ed95c04/held_out.safetensors", "run")
    for steps in (6, 9):
        trained = train(
            linear(), loss, BATCHES, optax.sgd(0.1), steps=steps, validation=0.25, monitor="mse", checkpoint=path
        )
        np.testing.assert_allclose(trained.params["w"], descend((BATCHES[:3] * 3)[:steps], 0.1)[0], rtol=1e-5)


def test_lora_merges_into_its_own_source_only_and_goes_on():
    path, model = shutil.copy(FILES / "ed95c04/lora.safetensors", "run"), classifier()
    merged = model_weights(path, lambda: (model.program, model.params))
    with pytest.raises(GraphrtError, match="did not begin with this source"):
        model_weights(path, lambda: (model.program, model.params | merged))
    options = {"steps": 3, "lora": 1, "fetch": ["logits"], "checkpoint": path}
    resumed = train(model, cross_entropy, [token_batch()], optax.adam(0.1), **options)
    logits = graphrt.Model(model.program, model.params | merged).run(token_batch()[0], ["logits"])
    assert resumed.losses[2] == pytest.approx(float(cross_entropy(logits, token_batch()[1])), rel=1e-5)


def test_the_commands_checkpoint_goes_on_with_its_own_seed_only(capsys):
    write_model("m.onnx", "Softmax")
    np.savez("train.npz", **dict(zip(("image", "labels"), stripes(200, seed=0), strict=True)))
    losses = graphrt.load_combine(shutil.copy(FILES / "ed95c04/finetune.safetensors", "run"))["graphrt.train/losses"]
    command = [
        "finetune",
        "m.onnx",
        "--data",
        "train.npz",
        "-o",
        "tuned.onnx",
        "--checkpoint",
        "run",
        "--epochs",
        "2",
        "--freeze",
        "bn.*",
    ]
    assert main([*command, "--seed", "1"]) and "belongs to a run with" in capsys.readouterr().err
    assert not main(command)
    resumed = graphrt.load_combine("run")["graphrt.train/losses"]
    assert len(resumed) == 10 and resumed[:5].tolist() == losses.tolist()
