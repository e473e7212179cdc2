"""Whole processes beside onnxruntime's: start Python, import, load a model, call it once, and exit.

The bytecode is cached, as it is after `pip install`. The sides take turns, and each ratio is the rounds' median.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import graphrt
from tools.bench.report import markdown, put_tables
from tools.bench.workloads import INFERENCE, Workload

MODELS = ("PP-OCRv2 cls", "PP-OCRv6 rec", "MiniLM", "MiniLM int8", "Piper")
PROGRAM = """
import sys
import numpy as np
import {runtime}
path, folder, *names = sys.argv[1:]
inputs = {{name: np.load(f"{{folder}}/{{number}}.npy") for number, name in enumerate(names)}}
{call}
np.save(f"{{folder}}/result.npy", result)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
CALLS = {
    "graphrt": "result, *_ = graphrt.load(path).run(inputs).values()",
    "onnxruntime": "result, *_ = onnxruntime.InferenceSession(path).run(None, inputs)",
}
HEADER = ["model", "onnxruntime", "from .onnx", "from .grt", "control", "its memory", "from .onnx", "from .grt"]


class Process(NamedTuple):
    seconds: float
    megabytes: float  # The peak of its resident memory.
    result: np.ndarray


def process(runtime: str, model: Path, folder: Path, names: list[str]) -> Process:
    command = [sys.executable, "-c", PROGRAM.format(runtime=runtime, call=CALLS[runtime]), model, folder, *names]
    start = time.perf_counter()
    peak = subprocess.check_output(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    return Process(time.perf_counter() - start, int(peak) * 1024 / 1e6, np.load(folder / "result.npy"))


def compare(workload: Workload, rounds: int) -> tuple[list[str], list[float]]:
    """The workload's row, and the ratios of time from ONNX, from a .grt, and of onnxruntime to itself."""
    source = workload.fetch()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), graphrt.load(source, "cpu")
        model.save(folder / "model.grt")
        names = [item.name for item in model.program.inputs]
        for number, array in enumerate(workload.calls()[0]):
            np.save(folder / f"{number}.npy", array)
        sides = [("onnxruntime", source), ("graphrt", source), ("graphrt", folder / "model.grt")]
        sides.append(sides[0])
        first = [process(*side, folder, names) for side in sides[:3]]  # These only fill the system's file cache.
        want = first[0].result
        if not all(np.abs(item.result - want).max() <= workload.tolerance * np.abs(want).max() for item in first):
            sys.exit(f"{workload.title}: the results differ from onnxruntime's.")
        runs = [[process(*side, folder, names) for side in sides] for _ in range(rounds)]
    peer, *times = _medians([[item.seconds for item in run] for run in runs])
    peak, *memory = _medians([[item.megabytes for item in run[:3]] for run in runs])
    cells = [workload.title, f"{peer:.3f} s", *map("{:.2f}".format, times), f"{peak:.0f} MB"]
    return [*cells, *map("{:.2f}".format, memory)], times


def _medians(rounds: list[list[float]]) -> list[float]:
    """Of the first side's figure, and of each other's as a multiple of it."""
    relative = [[first, *(figure / first for figure in others)] for first, *others in rounds]
    return [statistics.median(column) for column in zip(*relative, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--write", action="store_true", help="put the table in docs/performance.md")
    arguments = parser.parse_args()
    smallest = {item.name: item for item in sorted(INFERENCE, key=lambda item: -np.prod(item.shape))}
    if unknown := set(arguments.names) - set(smallest):
        parser.error(f"there is no model {min(unknown)!r}")
    rows, ratios = zip(*(compare(smallest[name], arguments.rounds) for name in arguments.names), strict=True)
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True))
    print(table := markdown(HEADER, [*rows, ["**geometric mean**", "", *means, "", "", ""]]))
    if arguments.write:
        put_tables({"processes": table}, Path("docs/performance.md"))


if __name__ == "__main__":
    main()
