"""Checkpoints of released commands. `losses.json` holds the losses of each release's own second epoch."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import log_softmax

import graphrt
from graphrt.cli import main
from tests.tasks import released_runs
from tests.tasks.test_jobs import printed

FILES = Path(__file__).parents[1] / "data" / "releases"
RUNS = [
    ("cb1c252", "prices"),
    *(("ed95c04", name) for name in ["prices", "crops", "score", "lines", "lengths", "pairs"]),
]


def resumed(line, epochs=2):
    return main(f"finetune {line} --batch-size 4 --checkpoint run -o out.onnx --keep-worse --epochs {epochs}".split())


@pytest.mark.parametrize(("commit", "name"), RUNS)
def test_a_run_goes_on_as_its_release_would_and_only_with_its_own_data(commit, name, capsys):
    saved = Path(shutil.copy(FILES / commit / f"{name}.safetensors", "run")).read_bytes()
    assert resumed(getattr(released_runs, name)(other=True)) and "belongs to a run with" in capsys.readouterr().err
    assert Path("run").read_bytes() == saved
    assert not resumed(getattr(released_runs, name)())
    slack = 0.2 if name in ("crops", "lines") else 1e-4  # Those pictures are resized a little otherwise now.
    wanted = json.loads((FILES / commit / "losses.json").read_text())[name]
    np.testing.assert_allclose(graphrt.load_combine("run")["graphrt.train/losses"], wanted, rtol=slack)


def test_copies_that_were_trained_on_count_in_no_figure(capsys):
    shutil.copy(FILES / "ed95c04/score.safetensors", "run")
    line = released_runs.score()
    unseen = np.float32([Image.open(f"{n}.bmp").resize((6, 6), Image.BILINEAR) for n in range(12, 16)]) / 255
    for epochs in (1, 2):  # A finished run, and then one that goes on.
        assert not resumed(line, epochs)
        (logits,) = onnxruntime.InferenceSession("out.onnx").run(None, {"x": unseen.transpose(0, 3, 1, 2)})
        loss = -log_softmax(logits, 1)[range(4), [0, 1, 0, 1]].mean()
        assert printed(capsys) == {"loss": loss, "accuracy": np.mean(logits.argmax(1) == [0, 1, 0, 1])}
    assert not resumed(line) and "1 of the held-out examples" in capsys.readouterr().err  # It has been saved again.
    assert resumed(released_runs.score(other=True), 3) and "other data" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--mean 0.5", "--crop", "--seed 1"])
def test_pictures_must_be_prepared_and_split_as_they_were(flags, capsys):
    shutil.copy(FILES / "ed95c04/crops.safetensors", "run")
    assert resumed(f"{released_runs.crops()} {flags}") and "belongs to a run with" in capsys.readouterr().err


@pytest.mark.parametrize("commit", ["cb1c252", "ed95c04"])
def test_export_gives_the_runs_weights(commit):
    released_runs.prices()
    assert not main(
        ["export", str(path := FILES / commit / "prices.safetensors"), "--source", "m.onnx", "-o", "c.onnx"]
    )
    stored, x = graphrt.load_combine(path), np.eye(3, dtype="float32")
    (found,) = onnxruntime.InferenceSession("c.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, stored["w"] + stored["bias"], rtol=1e-6)


def test_lines_that_run_from_the_right_are_the_same_data():
    """They were numbered in the order of typing, so their checkpoint is that of Latin letters."""
    shutil.copy(FILES / "ed95c04/lines.safetensors", "run")
    assert not resumed(released_runs.lines(letters="אב"), 1)


def test_export_merges_lora_and_sends_a_new_head_back_to_finetune(capsys):
    released_runs.pairs()
    (source := graphrt.load("m.grt")).save("m.onnx")
    command = ["export", "--source", "m.onnx", "-o", "c.onnx"]
    assert not main([*command, str(FILES / "ed95c04/pairs.safetensors")])
    assert np.linalg.matrix_rank(graphrt.load("c.onnx").params["mix"] - source.params["mix"], 1e-5) == 1
    assert main([*command, str(FILES / "ed95c04/lengths.safetensors")]) and "it resumes" in capsys.readouterr().err
