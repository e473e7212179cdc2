"""`run` always uses what `model.params` shows, and never undoes an assignment."""

import sys
import threading

import numpy as np
import pytest

import graphrt
from graphrt import native
from graphrt.convert.load import read_model
from graphrt.runtime import lru, plan, weights
from tests.convert.paddle.files import DATA

FEED = {"x": np.ones(1024, np.float32)}


@pytest.fixture(params=["direct", "compiled"])
def model(request):
    """-w depends only on a parameter, so it is computed once."""
    b = graphrt.Builder()
    b.output("y", b.op("mul", b.input("x", [1024], "float32"), b.op("neg", b.param("w", [1024], "float32"))))
    return graphrt.Model(b.build(), {"w": filled(0)}, executor=request.param)


def filled(number):
    return np.full(1024, number, np.float32)


def used_by(model):
    return -model.run(FEED)["y"][0]


def mapped(path):
    np.save(path, filled(1))
    return np.load(path, mmap_mode="r"), lambda: np.save(path, filled(5))


def mapped_checkpoint(path, device=None):
    def rewrite():
        with path.open("r+b") as file:
            file.seek(-4096, 2)
            file.write(filled(5).data)

    graphrt.save_combine({"w": filled(1)}, path)
    return graphrt.load_combine(path, device=device, mmap=True)["w"], rewrite


def mapped_on_a_device(path):
    return mapped_checkpoint(path, "cpu")


def with_an_earlier_view(path):
    view = (array := filled(1))[:]
    array.flags.writeable = False
    return array, lambda: view.fill(5)


def unlocked_again(path):
    (array := filled(1)).flags.writeable = False
    return array, lambda: (array.setflags(write=True), array.fill(5))


MAPPINGS = [pytest.param(make, marks=pytest.mark.posix) for make in (mapped, mapped_checkpoint, mapped_on_a_device)]


@pytest.mark.parametrize("make", [*MAPPINGS, with_an_earlier_view, unlocked_again])
def test_a_read_only_array_that_changes_does_not_go_stale(model, make, tmp_path):
    array, change = make(tmp_path / "w.npy")
    model.params["w"] = array
    assert used_by(model) == 1
    change()
    assert used_by(model) == model.params["w"][0] == 1
    model.params["w"] = array
    assert used_by(model) == model.params["w"][0] == 5


@pytest.mark.parametrize("source", [DATA / "mlp_pir", DATA.parent / "onnx/external_data", "programs/digits.grt"])
def test_imported_weights_are_not_copied(source):
    program, params = read_model(source)
    shared = graphrt.Model(program, graphrt.Model(program, params).params).params
    assert params and all(shared[name] is params[name] for name in params)


@pytest.mark.parametrize("same_array", [False, True])
def test_an_assignment_made_while_a_run_copies_is_kept(model, monkeypatch, same_array):
    copy, array = weights.frozen_copy, filled(1)

    def copy_and_be_overtaken(given):
        monkeypatch.undo()
        result, new = copy(given), array if same_array else array.copy()
        new.fill(2)
        model.params["w"] = new
        return result

    model.params["w"] = array
    monkeypatch.setattr(weights, "frozen_copy", copy_and_be_overtaken)
    assert used_by(model) == 1
    assert model.params["w"][0] == used_by(model) == 2


def test_runs_in_other_threads_undo_no_assignment(model):
    done, interval = threading.Event(), sys.getswitchinterval()

    def serve():
        while not done.is_set():
            used_by(model)

    used_by(model)
    threads = [threading.Thread(target=serve) for _ in range(3)]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for number in range(150):
            model.params["w"] = filled(number)
            assert used_by(model) == model.params["w"][0] == number
    finally:
        done.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(interval)


def layers(count, executor="direct"):
    b, rng = graphrt.Builder(), np.random.default_rng(0)
    y, params = b.input("x", [1, 16], "float32"), {f"w{n}": rng.standard_normal((16, 16)) / 4 for n in range(count)}
    for n, name in enumerate(params):
        y = b.op("tanh", b.op("matmul", y, b.op("neg", b.param(name, [16, 16], "float32"))), name=f"h{n}")
    b.output("y", y)
    return graphrt.Model(b.build(), params, executor=executor)


def test_a_live_model_prepares_nothing_twice(monkeypatch):
    monkeypatch.setattr(plan, "_plans", lru.LRU(2))
    calls = [(model, [f"h{n}"]) for model in (layers(8), layers(9), layers(10)) for n in range(8)]
    first = [model.run({"x": np.ones((1, 16))}, fetch) for model, fetch in calls]
    monkeypatch.setattr(weights.Weights, "_prepare", lambda *_: pytest.fail("It was prepared again"))
    np.testing.assert_equal([model.run({"x": np.ones((1, 16))}, fetch) for model, fetch in calls], first)


@pytest.mark.parametrize("executor", ["direct", "compiled"])
def test_fetch_lists_share_what_is_packed_and_only_that(executor):
    model, want = layers(4, executor), np.ones((1, 16))
    for n in range(4):
        want = np.tanh(want @ -model.params[f"w{n}"])
        np.testing.assert_allclose(model.run({"x": np.ones((1, 16))}, [f"h{n}"])[f"h{n}"], want, atol=1e-5)
    _, *later = model._weights._prepared._items.values()
    kept = [[step.call for step in item._tape._steps] if executor == "direct" else item.values() for item in later]
    assert not native.kernels or len({id(item) for items in kept for item in items}) == len(kept[-1])
