"""The saved programs, and the script that rebuilds them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import graphrt

ROOT = Path(__file__).parents[1]
BUILD = runpy.run_path(str(ROOT / "tools" / "build_programs.py"))


def saved(name):
    return graphrt.load(ROOT / "programs" / f"{name}.grt")


def test_the_saved_programs_are_those_that_the_script_builds():
    assert saved("add_and_cast").program == BUILD["add_and_cast"]().program
    assert saved("square_root").program == BUILD["square_root"]().program
    assert saved("digits").program == BUILD["digits_program"]()


def test_add_and_cast():
    assert saved("add_and_cast").run({"x": np.ones((1, 3, 2))})["y"].tolist() == [[[2, 2], [3, 3], [4, 4]]]


def test_square_root_and_its_gradient():
    model, x = saved("square_root"), np.array([2.0, 1e6])
    assert model.run({"x": x})["root"] == pytest.approx(np.sqrt(x), rel=1e-14)
    assert graphrt.run_program_grad(model.program, {"x": x}, {}, {"root": [1, 1]})["x"] == pytest.approx(0.5 / x**0.5)


@pytest.mark.parametrize("make", [lambda: saved("digits"), BUILD["digits"]], ids=["saved", "trained again"])
def test_the_classifier_reads_held_out_digits(make):
    data = load_digits()
    predictions = make().run({"image": data.images[::5]})["probabilities"].argmax(axis=1)
    assert np.mean(predictions == data.target[::5]) > 0.97
