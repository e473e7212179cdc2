"""What the direct executor promises beyond the values of ops: memory, threads, processes and errors."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError, native
from graphrt.runtime.profile import profile
from tests.processes import python
from tests.programs import assert_same, dense, dense_reference, one_op

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def network():
    b = graphrt.Builder()
    params = {"w": normal(32, 8, 3, 3) / 8, "v": normal(32, 32, 3, 3) / 17, "u": normal(4, 32, 1, 1)}
    y = b.input("x", [None, 8, None, None], "float32")
    for name, w in params.items():
        y = b.op("relu", b.op("conv", y, b.param(name, w.shape, "float32")))
    b.output("y", y)
    return b.build(), params


def test_auto_is_direct_on_a_cpu_and_compiled_elsewhere(registries):
    graphrt.register_device("npu", jax.devices("cpu")[0])
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("data",))
    chosen = [graphrt.Model(*dense(), device).executor for device in ("cpu", jax.devices("cpu")[1], "npu", mesh)]
    assert chosen == ["direct", "direct", "compiled", "compiled"]
    with pytest.raises(GraphrtError, match="only on the CPU, not on npu"):
        graphrt.Model(*dense(), "npu", executor="direct")


def test_no_shape_is_compiled(compiles):
    program, params = dense()
    model = graphrt.Model(program, params, "cpu")
    for rows in range(12):
        x = normal(rows, 3)
        np.testing.assert_allclose(model.run({"x": x})["y"], dense_reference(x, params), atol=1e-6)
    assert not compiles


def test_results_belong_to_the_caller():
    b = graphrt.Builder()
    x, w = b.input("x", [None, 2000], "float32"), b.param("w", [2000], "float32")
    y = b.op("add", x, w)
    views = [b.op("reshape", value, [-1]) for value in (x, w, y)]
    for index, value in enumerate([x, w, y, y, *views, b.op("shape", x), b.op("neg", w), b.op("transpose", y)]):
        b.output(str(index), value)
    model, given = graphrt.Model(b.build(), {"w": normal(2000)}, "cpu"), normal(3, 2000)
    first = list(model.run({"x": given}).values())
    before = [array.copy() for array in first]
    second = list(model.run({"x": given}).values())
    arrays = [given, model.params["w"], *first, *second]
    assert not any(np.shares_memory(a, other) for i, a in enumerate(arrays) for other in arrays[:i])
    for array in second:
        assert array.flags.c_contiguous
        array[...] = 0
    for again, kept, want in zip(model.run({"x": given}).values(), first, before, strict=True):
        assert_same(again, want)
        assert_same(kept, want)
    assert given.flags.writeable


def test_an_input_that_is_changed_in_place_is_read_again():
    model = graphrt.Model(one_op("slice", normal(9), np.array([0]), np.array([3]))[0], device="cpu")
    feed = {"in0": np.arange(9, dtype=np.float32), "in1": np.array([0]), "in2": np.array([3])}
    assert model.run(feed)["out0"].tolist() == [0, 1, 2]
    feed["in1"][0] = 2
    assert model.run(feed)["out0"].tolist() == [2]


def test_shape_arithmetic_follows_the_shape():
    b = graphrt.Builder()
    x = b.input("x", [None, None], "float32")
    rows = b.op("gather", b.op("shape", x), 0)
    b.output("y", b.op("add", x, b.op("unsqueeze", b.op("cast", b.op("range", 0, rows, 1), dtype="float32"), [1])))
    model = graphrt.Model(b.build(), device="cpu")
    for shape in [(2, 3), (2, 3), (4, 3), (2, 5), (2, 3)]:
        assert_same(model.run({"x": np.zeros(shape)})["y"], np.indices(shape, np.float32)[0])


def test_a_kernel_that_declines_gets_its_weights_again():
    b = graphrt.Builder()
    w = b.op("concat", b.param("a", [3, 2], "float32"), b.param("b", [3, 4], "float32"), axis=1)
    b.output("y", b.op("relu", b.op("add", b.op("matmul", b.input("x", None, "float32"), w), b.input("r"))))
    params = {"a": normal(3, 2), "b": normal(3, 4)}
    model = graphrt.Model(b.build(), params, "cpu")
    for x, r in [(normal(2, 3), normal(6)), (normal(0, 3), normal(6)), (normal(3), normal(4, 2, 6))]:
        want = np.maximum(x @ np.hstack(list(params.values())) + r, 0)
        np.testing.assert_allclose(model.run({"x": x, "r": r})["y"], want, atol=1e-6)


@pytest.mark.parametrize(
    "x", [normal(1, 7, 9, 9), normal(1, 8, 2, 9), normal(1, 8, 4, 4), normal(8, 9, 9)], ids=lambda x: str(x.shape)
)
def test_a_fused_step_fails_in_the_words_of_its_op(x):
    program, params = network()
    program = graphrt.Program(
        (program.inputs[0]._replace(type=type(program.inputs[0].type)()),), program.params, program.ops, program.outputs
    )
    messages = []
    for options in ({"executor": "direct"}, {"optimize": False}):
        with pytest.raises(GraphrtError) as caught:
            graphrt.run_program(program, {"x": x}, params, "cpu", **options)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_the_callers_numpy_settings_are_left_alone():
    with np.errstate(all="raise"):
        assert np.isnan(graphrt.run_program(*one_op("log", np.array([-1.0])), executor="direct")["out0"]).all()
        assert np.geterr()["invalid"] == "raise"
    assert np._core.multiarray.get_handler_name() == "default_allocator"


@pytest.mark.parametrize("threads", [1, 3, None])
def test_python_threads_share_a_model(threads):
    program, params = network()
    inputs = [{"x": normal(1, 8, 20 + 9 * i, 70 - i)} for i in range(6)]
    wants = [graphrt.Model(program, params, "cpu", threads=1).run(feed)["y"] for feed in inputs]
    model = graphrt.Model(program, params, "cpu", threads=threads)
    with ThreadPoolExecutor(4) as pool:
        for index, got in enumerate(pool.map(model.run, inputs * 20)):
            np.testing.assert_allclose(got["y"], wants[index % 6], atol=1e-4)


def test_a_model_pickles_with_its_options_and_current_weights():
    model = graphrt.Model(*dense(), "cpu", threads=1, buckets={"batch": [4]})
    model.params["b"], model.metadata["labels"], x = jax.numpy.ones(4), "[]", normal(3, 3)
    want = model.run({"x": x})["y"]
    again = pickle.loads(pickle.dumps(model))
    assert (again.program, again.metadata, again._settings) == (model.program, model.metadata, model._settings)
    assert_same(again.run({"x": x})["y"], want)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("kind", ["matmul", "slice"])
def test_a_process_exits_cleanly_while_a_daemon_thread_runs_a_model(kind):
    """The product lets go of Python's lock, and the slice's kernel calls its body."""
    python(f"""
        import threading, time, numpy as np, graphrt
        b = graphrt.Builder()
        y, n = b.input("x", [200, 200], "float32"), b.input("n", [1], "int64")
        for _ in range(20):
            y = b.op("matmul", y, y) if {kind == "matmul"} else b.op("slice", y, [0], n)
        b.output("y", y)
        model = graphrt.Model(b.build(), {{}}, "cpu")
        feed = {{"x": np.eye(200, dtype=np.float32), "n": [200]}}
        model.run(feed)

        def serve():
            while True:
                model.run(feed)

        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        time.sleep(0.05)
    """)


def test_helper_threads_keep_subnormal_numbers_though_xla_started_them():
    python("""
        import numpy as np, graphrt
        from tests.programs import one_op
        x, tiny = np.ones((300, 300), np.float32), np.full(2_000_000, 1e-40, np.float32)
        graphrt.run_program(*one_op("matmul", x, x), device="cpu")
        for _ in range(20):
            assert graphrt.run_program(*one_op("add", tiny, tiny), device="cpu", executor="direct")["out0"].all()
    """)


@pytest.mark.posix
def test_ctrl_c_stops_a_long_loop():
    code = """if True:
        import signal, numpy as np, graphrt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        body, b = graphrt.Builder(), graphrt.Builder()
        _, going, x = map(body.input, "igx")
        body.output("g", going), body.output("y", body.op("sin", x))
        b.output("y", b.op("loop", b.input("n"), None, b.input("x"), body=body.build(), carried=1))
        model = graphrt.Model(b.build(), device="cpu")
        print(model.run({"n": 2, "x": np.ones(2)}), flush=True)
        model.run({"n": 2**40, "x": np.ones(2)})
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def test_without_the_extension_it_runs_and_says_so_once():
    done = python(
        """
        import sys, numpy as np, warnings
        sys.modules["graphrt.native._probe"] = None
        import graphrt
        warnings.simplefilter("always")
        for _ in range(2):
            model = graphrt.load("programs/digits.grt", "cpu")
            print(*model.run({"image": np.eye(8)[None] * 9})["probabilities"][0])
    """,
        GRAPHRT_ISA="",
    )
    assert done.stderr.count("without its native kernels") == 1
    want = graphrt.load("programs/digits.grt").run({"image": np.eye(8)[None] * 9})["probabilities"][0]
    np.testing.assert_allclose(np.array(done.stdout.split(), float), np.tile(want, 2), atol=1e-4)


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHRT_ISA", "avx512")
    with pytest.raises(GraphrtError, match="'avx512', but here it can only be: avx2, baseline, none"):
        native._chosen(["avx2", "baseline"])


def test_an_empty_sequence_belongs_to_the_caller():
    b = graphrt.Builder()
    b.output("y", b.op("sequence"))
    model = graphrt.Model(b.build(), device="cpu")
    model.run({})["y"].append(normal(1))
    assert model.run({})["y"] == []


@pytest.mark.parametrize("kind", ["if", "loop"])
def test_work_on_weights_in_a_sub_program_is_done_once(kind):
    inner, b = graphrt.Builder(), graphrt.Builder()
    if kind == "loop":
        inner.input("step")
        inner.output("again", inner.input("again"))
    x, w = inner.input("x"), inner.input("w")
    inner.output("y", inner.op("relu", inner.op("add", inner.op("exp", w), x)))
    count, args = b.input("n", [], "int64"), (b.input("x", [3], "float32"), b.param("w", [3], "float32"))
    if kind == "loop":
        b.output("y", b.op("loop", count, None, *args, body=inner.build(), carried=1))
    else:
        b.output("y", b.op("if", b.op("greater", count, 0), *args, then=inner.build(), otherwise=inner.build()))
    model, feed = graphrt.Model(b.build(), {"w": normal(3)}, "cpu"), {"n": 1, "x": normal(3)}
    np.testing.assert_allclose(model.run(feed)["y"], np.maximum(np.exp(model.params["w"]) + feed["x"], 0), atol=1e-6)
    assert not any("exp" in row.kind for row in profile(model.program, model.params, model._options, feed, 1).rows)


def test_getting_weights_again_repeats_no_effect(tmp_path):
    b = graphrt.Builder()
    x = b.input("x", None, "float32")
    b.ops("save_combine", x, outputs=0, path="x.safetensors", names=("x",))
    b.output("y", b.op("add", b.op("matmul", x, b.param("w", [30, 30], "float32")), b.input("r")))
    model, feed = graphrt.Model(b.build(), {"w": normal(30, 30)}, "cpu"), {"x": normal(0, 30), "r": normal(30)}
    y = model.run(feed, folder=tmp_path)["y"]
    np.testing.assert_allclose(y, feed["x"] @ model.params["w"] + feed["r"], atol=1e-5)
    assert_same(graphrt.load_combine(tmp_path / "x.safetensors")["x"], feed["x"])
