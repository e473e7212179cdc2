"""Run five libraries unchanged on onnxruntime and on graphrt: compare the results, and the time from a cold start.

Each run is a fresh process. The clock covers all of it: the imports, loading the models, and one piece of work.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.libraries import programs
from tools.bench.libraries.prepare import DATA, PYTHON, prepare
from tools.bench.report import markdown, put_tables

LAUNCHERS = {"onnxruntime": [], "graphrt": ["-m", "graphrt.onnxruntime"]}
TOLERANCE = 1e-3  # Of the largest value. Anything but an array of floats must be equal.


def run(name: str, runtime: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [PYTHON, *LAUNCHERS[runtime], programs.__file__, name, DATA, Path(folder, "record")]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed on {runtime}:\n{done.stderr}")
        record = pickle.loads(Path(folder, "record").read_bytes()) | {"seconds": time.perf_counter() - start}
    if record["runtime"] != runtime:
        sys.exit(f"{name} was meant to run on {runtime}, but ran on {record['runtime']}.")
    return record


def difference(got: Any, want: Any) -> float:
    if isinstance(want, np.ndarray) and want.dtype.kind == "f" and (got.dtype, got.shape) == (want.dtype, want.shape):
        return float(np.nan_to_num(np.abs(got - want).max() / np.abs(want).max(), nan=np.inf))
    same = got.dtype == want.dtype and np.array_equal(got, want) if isinstance(want, np.ndarray) else got == want
    return 0 if same else np.inf


def compare(name: str, rounds: int) -> tuple[list[str], bool]:
    """A row of the table, and whether the results agree. The first round only fills the system's file cache."""
    pairs = []
    for index in range(rounds + 1):
        records = {runtime: run(name, runtime) for runtime in sorted(LAUNCHERS, reverse=index % 2 == 0)}
        pairs.append((records["graphrt"], records["onnxruntime"]))
    worst, where = max(
        (difference(ours["results"][key], want), key) for ours, peer in pairs for key, want in peer["results"].items()
    )
    pairs = pairs[1:] or pairs
    seconds = [statistics.median(pair[side]["seconds"] for pair in pairs) for side in (0, 1)]
    ratios = [ours["seconds"] / peer["seconds"] for ours, peer in pairs]
    cells = [
        name,
        str(programs.PROGRAMS[name].__doc__),
        *(f"{value:.2f} s" for value in seconds),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{worst:.0e}" if worst <= TOLERANCE else f"DIFFERENT {where}: {worst:.0e}",
    ]
    return cells, worst <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(programs.PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="put the table in docs/onnxruntime.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(programs.PROGRAMS):
        parser.error(f"there is no program {min(unknown)!r}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    prepare()
    rows, passed = zip(*(compare(name, arguments.rounds) for name in arguments.names or programs.PROGRAMS), strict=True)
    print(table := markdown(["library", "work", "graphrt", "onnxruntime", "ratio (range)", "difference"], rows))
    if arguments.write:
        put_tables({"libraries": table}, Path("docs/onnxruntime.md"))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
