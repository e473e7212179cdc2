"""Two real processes, joined by `jax.distributed` on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import graphrt
from tests.training import worker
from tests.training.models import linear

ROOT = Path(__file__).parents[2]


@contextmanager
def two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    commands = [[sys.executable, "-m", "tests.training.worker", *map(str, (port, i, *arguments))] for i in range(2)]
    processes = [subprocess.Popen(command, cwd=ROOT, env=env) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_both(*arguments):
    with two_processes(*arguments) as processes:
        assert [process.wait(300) for process in processes] == [0, 0]


def test_two_processes_resume_after_a_kill_and_match_one_process(tmp_path):
    source = ROOT / "tests/data/paddle/mlp_legacy"
    with two_processes(tmp_path, "train", source, 8) as processes:
        assert processes[1].wait(300) == -signal.SIGKILL
    run_both(tmp_path, "train", source, -1)

    alone, start = worker.fine_tune(source).params, graphrt.load(source).params
    assert max(np.abs(alone[name] - start[name]).max() for name in start) > 0.01
    for index in range(2):
        assert (
            json.loads((tmp_path / f"steps{index}.json").read_text()) == 5
        )  # The first again, as a check, and 6 to 9.
        with np.load(tmp_path / f"params{index}.npz") as together:
            for name, value in alone.items():
                np.testing.assert_allclose(together[name], value, rtol=1e-5, atol=1e-6)


def test_checkpoints_and_runs_span_processes(tmp_path):
    graphrt.save_combine(linear().params, tmp_path / "linear")
    run_both(tmp_path, "exercise")
