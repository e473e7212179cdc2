"""One engine with one model, in a process of its own, so that its memory and start-up are its alone.

    python -m tools.bench.worker ENGINE MODEL INPUTS.npz OUTPUT.npy

It prints its start-up figures. Then each line on stdin is a number of seconds to run for, and gets the median time
of a call and the memory as its answer. Answers are JSON lines.
"""

import importlib
import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from tools.bench.engines import ENGINES


def megabytes(field: str) -> float:
    """VmRSS is the resident memory now, and VmHWM its peak."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6


def main(engine: str, model: str, inputs: str, output: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Engines print.
    arrays = list(np.load(inputs).values())
    module, load = ENGINES[engine]
    importlib.import_module(module)
    baseline = megabytes("VmRSS")

    def answer(seconds: float, calls: int) -> None:
        memory = {"peak": megabytes("VmHWM") - baseline, "resident": megabytes("VmRSS") - baseline}
        print(json.dumps({"seconds": seconds, "calls": calls, **memory}), file=answers)

    if module == "jax":
        importlib.import_module("graphrt.api")  # Counts as memory, but comes before `load`.
    start = time.perf_counter()
    run = load(model)
    result = run(arrays)
    elapsed = time.perf_counter() - start
    np.save(output, np.asarray(result))
    del result
    answer(elapsed, 1)

    for line in sys.stdin:
        run(arrays)  # Wakes the threads and fills the caches.
        times: list[float] = []
        while sum(times) < float(line) or len(times) < 2:
            start = time.perf_counter()
            run(arrays)
            times.append(time.perf_counter() - start)
        answer(statistics.median(times), len(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
