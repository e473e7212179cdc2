"""One engine with one model, in a process of its own, so that its memory and start-up are its alone.

    python -m tools.bench.worker ENGINE MODEL CALLS.npz OUTPUT.npy

It imports the engine, loads the model, makes each of the calls, and prints how long that took. Then each line on stdin
is a number of seconds to repeat the last call for, and gets the median time of a call and the memory as a line of JSON.
"""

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


def _sample(result: np.ndarray) -> np.ndarray:
    """Enough to compare, and too little to count as memory."""
    return result.ravel()[:: result.size // 4096 | 1].copy()


def main(engine: str, model: str, inputs: str, output: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Engines print.
    calls: dict[str, list[np.ndarray]] = {}
    for name, array in np.load(inputs).items():
        calls.setdefault(name.partition(".")[0], []).append(array)
    baseline = megabytes("VmRSS")

    def answer(seconds: float, count: int, **more: float) -> None:
        memory = {"peak": megabytes("VmHWM") - baseline, "resident": megabytes("VmRSS") - baseline}
        print(json.dumps({"seconds": seconds, "calls": count, **memory, **more}), file=answers)

    start = time.perf_counter()
    run = ENGINES[engine](model)
    results, early = [], 0.0
    for index, arrays in enumerate(calls.values()):
        results.append(run(arrays) if len(calls) == 1 else _sample(run(arrays)))
        if index == len(calls) // 10:
            early = megabytes("VmRSS") - baseline
    elapsed = time.perf_counter() - start
    np.save(output, np.asarray(results[0]) if len(calls) == 1 else np.concatenate(results))
    del results
    answer(elapsed, len(calls), early=early)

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
