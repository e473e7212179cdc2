"""A forked child gets an answer or an error, whatever its parent's threads were doing, and never hangs."""

import os
import textwrap

import pytest

from tests.processes import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork")

PRELUDE = """
import multiprocessing, os, sys, threading, time
import numpy as np
import graphrt

feed = {"image": np.ones((500, 8, 8), np.float32)}

def attempt(code):
    try:
        return eval(code)
    except graphrt.GraphrtError as error:
        return str(error)

def in_child(code):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(attempt, [code]).get(30)
"""


def forking(code):
    return python(PRELUDE + textwrap.dedent(code))


def test_a_child_runs_direct_models_and_is_refused_its_parents_jax():
    forking("""
        model = graphrt.load("programs/digits.grt", "cpu", threads=3)
        compiled = graphrt.Model(model.program, model.params, "cpu", executor="compiled")
        run = "model.run(feed)['probabilities']"
        first, threads = in_child(run), set(os.listdir("/proc/self/task"))  # The pool's may still be ending.
        assert np.array_equal(first, attempt(run))
        assert len(set(os.listdir("/proc/self/task")) - threads) == 2 * bool(graphrt.native.kernels)
        assert np.array_equal(first, in_child(run))
        assert np.allclose(first, in_child("compiled.run(feed)['probabilities']"), atol=1e-4)

        import jax, optax
        model.params["head.bias"] = jax.numpy.asarray(model.params["head.bias"]).block_until_ready()
        for started_by in ("the application", "graphrt"):
            assert np.array_equal(first, in_child(run))
            for code in [
                "compiled.run(feed)",
                "model.run(feed, keep_on_device=True)",
                "model.apply(model.params, feed)",
                "jax.jit(model.apply)(model.params, feed)",
                "graphrt.run_program_grad(model.program, feed, model.params, {'logits': first})",
                "graphrt.train(model, lambda outputs, _: outputs['logits'].sum(), [(feed, 0)], optax.sgd(1))",
                "graphrt.load_combine('programs/add_and_cast.664f8e73174d1d98.safetensors', device='cpu')",
            ]:
                assert "forked after JAX had started" in in_child(code), (started_by, code)
            model.run(feed, keep_on_device=True)
    """)


def test_a_child_is_forked_while_another_thread_stands_still_in_each_stage_of_a_first_call():
    forking("""
        graphrt.load("programs/digits.grt").run(feed)
        run = "model.run(feed)['probabilities']"
        for stage in ("_scalars", "custom_kernels", "succeeded_by", "_prepare", "_optimized_for"):
            model = graphrt.load("programs/digits.grt")
            model = graphrt.Model(model.program.with_metadata({"new": "program"}), model.params)
            model.params["head.bias"] = model.params["head.bias"] + 1
            graphrt.runtime.plan._plans._items.clear()
            there, go_on = threading.Event(), threading.Event()

            def stop(frame, event, _):
                if event == "call" and frame.f_code.co_name == stage:
                    there.set(), go_on.wait()

            thread = threading.Thread(target=lambda: (sys.setprofile(stop), attempt(run)), daemon=True)
            thread.start()
            assert there.wait(10), stage
            found = in_child(run)
            go_on.set(), thread.join()
            assert np.array_equal(found, attempt(run))
    """)


def test_a_fork_waits_for_an_import_even_one_that_makes_a_logger():
    forking("""
        import logging
        there = threading.Event()

        class Slow:
            def find_spec(self, name, *_):
                if name == "graphrt.model" and not there.is_set():
                    sys.setprofile(stall)

        def stall(frame, event, _):
            if frame.f_globals.get("__name__") == "graphrt.model" and not there.is_set():
                there.set(), time.sleep(0.3), logging.getLogger("new")

        sys.meta_path.insert(0, Slow())
        run = "graphrt.load('programs/digits.grt').run(feed)['probabilities']"
        threading.Thread(target=attempt, args=[run]).start()
        assert there.wait(30)
        start = time.monotonic()
        assert np.array_equal(in_child(run), attempt(run)) and time.monotonic() - start < 25
    """)
