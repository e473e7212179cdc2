import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.training.state import model_weights
from tests.training import killable
from tests.training.models import line_batch, linear, squared_error


def train(path, model=None, loss=squared_error, batches=line_batch, optimizer=None, **options):
    options = {"steps": 2, "checkpoint": path, "checkpoint_every": 2, "progress": False} | options
    return graphrt.train(model or linear(), loss, batches, optimizer or optax.sgd(0.1), **options)


def step_in(path):
    return int(graphrt.load_combine(path)["graphrt.train/step"])


@pytest.fixture(scope="module")
def killed(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("killed") / "run.safetensors"
    command = [sys.executable, "-m", "tests.training.killable", path, "8"]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, timeout=300).returncode == -signal.SIGKILL
    assert step_in(path) == 6
    return path


@pytest.fixture(scope="module")
def unbroken():
    return killable.run(killable.batch_of)


@pytest.mark.parametrize("kind", ["list", "iterator", "function"])
def test_a_killed_run_resumes_to_the_same_bits(killed, unbroken, kind, tmp_path):
    batches = {
        "list": [killable.batch_of(step) for step in range(5)],
        "iterator": map(killable.batch_of, itertools.count()),
        "function": killable.batch_of,
    }
    path = shutil.copy(killed, tmp_path)
    resumed = killable.run(batches[kind], checkpoint=path, seed=99)  # A run that began again would follow this seed.
    np.testing.assert_equal((resumed.params, resumed.extra), (unbroken.params, unbroken.extra))
    assert resumed.losses == unbroken.losses
    np.testing.assert_array_equal(graphrt.load_combine(path)["w"], unbroken.params["w"])


def test_tensors_are_matched_by_name(killed, unbroken, tmp_path):
    from graphrt.formats.checkpoint import read_header

    path, backwards = tmp_path / "backwards", dict(reversed(graphrt.load_combine(killed).items()))
    graphrt.save_combine(backwards, path, metadata=read_header(killed).metadata)
    np.testing.assert_equal(killable.run(killable.batch_of, checkpoint=path).params, unbroken.params)


def test_a_finished_run_takes_no_more_steps(tmp_path):
    first = train(tmp_path / "run")
    again = train(tmp_path / "run")
    np.testing.assert_equal((again.params, again.losses), (first.params, first.losses))


def test_a_finished_run_is_not_taken_for_another(tmp_path):
    path, (one, two) = tmp_path / "run", map(line_batch, range(2))
    train(path, batches=[one, two])
    for change, message in [
        ({"batches": [one, (two[0], -two[1])]}, "other batches .that of step 1"),
        ({"batches": iter([one, one]), "steps": 3}, "other batches"),
        ({"batches": lambda step: one, "steps": 3}, "other batches"),
        ({"batches": [one, two, one]}, "other batches"),
        ({"batches": [two, one]}, "finished run with batches that came in another order"),
        ({"loss": lambda outputs, targets: jnp.abs(outputs["y"] - targets).mean(), "steps": 3}, "another loss"),
        ({"optimizer": optax.sgd(0.2)}, "finished run with other settings of the optimiser"),
        ({"seed": 1}, "finished run with another seed"),
        ({"validation": [one]}, "finished run with no `validation`"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            train(path, **{"batches": [one, two]} | change)
    lower = {"optimizer": optax.sgd(0.01), "steps": 3}
    assert train(path, **lower).losses == train(path, **lower).losses


def test_batches_that_are_drawn_at_random_go_on(tmp_path):
    steps = itertools.count()
    train(tmp_path / "run", batches=lambda _: line_batch(next(steps)))
    assert len(train(tmp_path / "run", batches=lambda _: line_batch(next(steps)), steps=4).losses) == 4


def test_weights_are_exported_only_beside_the_frozen_ones_of_their_run(tmp_path):
    trained, model = train(tmp_path / "run", freeze="b"), linear()
    assert list(model_weights(tmp_path / "run", lambda: (model.program, trained.params))) == ["w"]
    with pytest.raises(GraphrtError, match="'b' has other values"):
        model_weights(tmp_path / "run", lambda: (model.program, model.params | {"b": np.ones(2, "float32")}))


def test_a_bad_batch_stops_the_run_and_the_checkpoint_can_go_on(tmp_path):
    def spoiled(step):
        inputs, targets = line_batch(step)
        return inputs, targets * (np.nan if step == 5 else 1)

    with pytest.raises(GraphrtError, match=r"stopped at step 5: The loss is nan.*run still holds the state after 4"):
        train(tmp_path / "run", batches=spoiled, steps=8)
    np.testing.assert_equal(train(tmp_path / "run", steps=8).params, train(None, steps=8).params)


def test_weights_that_are_finite_but_have_diverged_are_not_saved(tmp_path):
    with pytest.raises(GraphrtError, match="step 1: The loss is inf"):
        train(tmp_path / "run", optimizer=optax.sgd(1e25), steps=4, checkpoint_every=1)
    assert step_in(tmp_path / "run") == 0


def test_a_nan_gradient_in_the_last_step_is_caught(tmp_path):
    with pytest.raises(GraphrtError, match="is no longer finite"):
        train(tmp_path / "run", loss=lambda outputs, _: jnp.linalg.norm(outputs["y"]), steps=1)
    assert step_in(tmp_path / "run") == 0


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    path, other = tmp_path / "run", linear()
    other.params["b"] = np.ones(2, "float32")
    train(path, freeze="b")
    before = path.read_bytes()
    for change, message in [
        ({"freeze": ()}, r"'b' is absent there, and float32\[2\] here"),
        ({"optimizer": optax.adam(0.1)}, "'graphrt.train/optimizer/0/count' is absent there"),
        ({"model": other}, "had other values"),
        ({"steps": 1}, "has done 2 steps"),
        ({"steps": 4, "batches": iter([line_batch(0)])}, "pass all the batches again"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            train(path, **{"freeze": "b"} | change)
    assert path.read_bytes() == before


@pytest.mark.parametrize(("metadata", "message"), [({}, "not written by"), ({"training_version": "2"}, "version 2")])
def test_a_file_of_another_kind_is_not_overwritten(tmp_path, metadata, message):
    graphrt.save_combine(linear().params, tmp_path / "weights", metadata=metadata)
    with pytest.raises(GraphrtError, match=message):
        train(tmp_path / "weights")
    assert list(graphrt.load_combine(tmp_path / "weights")) == ["w", "b"]


def test_a_path_that_cannot_be_written_fails_at_the_first_step(tmp_path):
    with pytest.raises(GraphrtError, match=r"step 0: Cannot write .* Create its folder"):
        train(tmp_path / "missing" / "run", steps=1000, checkpoint_every=500)


def test_the_checkpoint_of_a_model_with_other_trained_weights_is_refused(tmp_path):
    train(tmp_path / "run")
    other = linear()
    other.params["w"] = np.ones((3, 2))
    with pytest.raises(GraphrtError, match="had other values"):
        train(tmp_path / "run", other)


def test_only_the_models_own_weights_are_exported(tmp_path):
    def loss(outputs, targets, extra):
        return squared_error({"y": outputs["y"] * extra["gain"]}, targets)

    trained = train(tmp_path / "run", loss=loss, extra={"gain": 1.0})
    np.testing.assert_equal(model_weights(tmp_path / "run", lambda: (linear().program, {})), trained.params)


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    """The file holds two steps of SGD. Never write it again."""
    path = shutil.copy(Path(__file__).parents[1] / "data/training_version_1.safetensors", tmp_path)
    w, b = np.zeros((3, 2)), np.zeros(2)
    for inputs, targets in map(line_batch, range(3)):
        slope = 2 * (inputs["x"] @ w + b - targets) / targets.size
        w, b = w - 0.1 * inputs["x"].T @ slope, b - 0.1 * slope.sum(0)
    resumed = train(path, steps=3).params
    np.testing.assert_allclose(np.vstack([resumed["w"], resumed["b"]]), np.vstack([w, b]), atol=1e-6)


def test_an_optimiser_with_a_line_search():
    trained = train(None, batches=[line_batch(0)], optimizer=optax.lbfgs(), steps=15, freeze=None)
    np.testing.assert_allclose(trained.params["w"], [[1, -2], [0.5, 0], [0, 3]], atol=1e-2)


def test_an_unknown_parameter_is_refused_before_the_first_step():
    model = linear()
    model.params["head"] = np.ones(2)
    with pytest.raises(GraphrtError, match="no parameter 'head'"):
        train(None, model, batches=lambda step: pytest.fail("A batch was asked for."))
