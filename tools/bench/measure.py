"""Time engines against each other.

The sides take turns in blocks, with a pause before each. Taking turns call by call would let one side's spinning
threads slow the other, and not taking turns would let the machine drift between them.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.workloads import Workload

PAUSE = 0.3
BLOCK = 0.2
TOLERANCE = {"bfloat16": 1.0, "gradient": 2e-3}  # Of the largest expected value. Others get the workload's.
RIVALS = {
    "bfloat16": {"to float32": "graphrt", "to its peer": "OpenVINO bfloat16"},
    "bfloat16 gradient": {"to float32": "graphrt gradient", "to its peer": "PyTorch bfloat16"},
}


class EngineFailed(Exception):
    pass


@dataclass
class Worker:
    process: subprocess.Popen[str]
    log: Path

    def read(self) -> dict[str, float]:
        line = self.process.stdout.readline()
        if not line:
            raise EngineFailed(self.log.read_text()[-2000:])
        return json.loads(line)

    def block(self, seconds: float = BLOCK) -> dict[str, float]:
        time.sleep(PAUSE)
        print(seconds, file=self.process.stdin, flush=True)
        return self.read()


@contextmanager
def started(engine: str, model: str | Path, folder: Path, python: str = sys.executable) -> Iterator[Worker]:
    """A worker that reads its inputs from `folder`, and keeps its output there. It has no disk cache."""
    command = [python, "-m", "tools.bench.worker", engine, model, folder / "inputs.npz", folder / f"{engine}.npy"]
    environment = os.environ | {"GRAPHRT_CACHE": "off"}
    log, pipe = folder / f"{engine}.log", subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=environment) as process,
    ):
        yield Worker(process, log)


@contextmanager
def scratch(workload: Workload) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        calls = enumerate(workload.calls())
        np.savez(Path(name, "inputs.npz"), **{f"{i}.{j}": x for i, arrays in calls for j, x in enumerate(arrays)})
        yield Path(name)


def compare(workload: Workload, engines: Sequence[str], rounds: int, paddle_python: str) -> dict[str, dict[str, Any]]:
    """Figures by engine. The first engine is the reference for outputs and for ratios."""
    figures: dict[str, dict[str, Any]] = {}
    model = workload.fetch()
    with scratch(workload) as folder, ExitStack() as stack:
        workers = {}
        for engine in engines:
            source = workload.network if engine.startswith("PyTorch") else model
            python = paddle_python if engine == "Paddle" else sys.executable
            worker = stack.enter_context(started(engine, source, folder, python))
            try:
                first = worker.read()
            except EngineFailed as error:
                if not engine.startswith("OpenVINO"):
                    raise
                print(f"OpenVINO cannot run {workload.title}: {error}", file=sys.stderr)
                continue
            workers[engine] = worker
            figures[engine] = {"first": first["seconds"], **_errors(workload, folder, engine, engines[0])}
        blocks = [{engine: worker.block() for engine, worker in workers.items()} for _ in range(rounds)]
        for engine, row in figures.items():
            row["seconds"] = statistics.median(block[engine]["seconds"] for block in blocks)
            for name, other in {"ratio": engines[0], "to OpenVINO": "OpenVINO", **RIVALS.get(engine, {})}.items():
                if other in figures:
                    row[name] = statistics.median(b[engine]["seconds"] / b[other]["seconds"] for b in blocks)
            row["peak"] = blocks[-1][engine]["peak"]
    if "graphrt" in figures:
        figures["graphrt"] |= {"weights": _weights(model), "share": _share_of_peak(workload, figures["graphrt"])}
    return figures


def stream(workload: Workload, engines: Sequence[str], rounds: int) -> dict[str, dict[str, Any]]:
    """Loading and all the calls, each round in fresh processes."""
    model, runs = workload.fetch(), []
    with scratch(workload) as folder:
        for _ in range(rounds):
            runs.append({})
            for engine in engines:
                time.sleep(PAUSE)
                with started(engine, model, folder) as worker:
                    runs[-1][engine] = worker.read()
        return {
            engine: {
                **{name: statistics.median(run[engine][name] for run in runs) for name in ("seconds", "peak")},
                "ratio": statistics.median(run[engine]["seconds"] / run[engines[0]]["seconds"] for run in runs),
                **_errors(workload, folder, engine, engines[0]),
            }
            for engine in engines
        }


def endurance(workload: Workload) -> dict[str, float]:
    """Resident memory after a tenth of the shapes, and after all."""
    with scratch(workload) as folder, started("graphrt", workload.fetch(), folder) as worker:
        figures = worker.read()
    return {"before": figures["early"], "after": figures["resident"]}


def _share_of_peak(workload: Workload, figures: dict[str, float]) -> float:
    """The arithmetic of the products' plain forms in a second, over what the cores reach on multiply-adds alone."""
    import graphrt
    from graphrt.native import kernels
    from graphrt.runtime.profile import profile

    model = graphrt.load(workload.fetch(), "cpu")
    inputs = dict(zip((item.name for item in model.program.inputs), workload.calls()[0], strict=True))
    flops = sum(row.flops for row in profile(model.program, model.params, model._options, inputs, 1).rows)
    return flops / figures["seconds"] / 1e9 / max(kernels.measure_peak() for _ in range(10))


def _errors(workload: Workload, folder: Path, engine: str, reference: str) -> dict[str, float]:
    """The largest difference, and the root of the mean square."""
    found, expected = np.load(folder / f"{engine}.npy"), np.load(folder / f"{reference}.npy")
    if found.shape != expected.shape:
        raise EngineFailed(f"{engine} gives the shape {found.shape}, and {reference} gives {expected.shape}.")
    scale = np.abs(expected) if reference == "PyTorch" else np.abs(expected).max()
    errors = np.abs(found - expected) / scale
    error = float(errors.max())
    allowed = next((TOLERANCE[word] for word in engine.split() if word in TOLERANCE), workload.tolerance)
    if not error <= allowed and engine != "OpenVINO bfloat16":  # How far the peer's rounding strays is a result.
        raise EngineFailed(f"{engine} differs from {reference} by {error:.1e} of the output's range.")
    return {"error": error, "rms": float(np.sqrt(np.mean(errors**2)))}


def _weights(model: Path) -> float:
    """Megabytes on disk, which for these files is the size of the weights."""
    return (model.with_suffix(".pdiparams") if model.suffix == ".pdmodel" else model).stat().st_size / 1e6
