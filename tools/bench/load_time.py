"""Time the first load of ONNX files beside onnxruntime: python -m tools.bench load [FILE...].

Each load has a fresh process, in which the runtime is already imported. Without files, it takes the benchmark's.
"""

import statistics
import subprocess
import sys
from pathlib import Path

from tools.bench.workloads import minilm, rapidocr

ROUNDS = 3
LOADERS = {
    "graphrt": "from graphrt.api import load",
    "onnxruntime": "from onnxruntime import InferenceSession as load",
}
TIMED = """
import sys, time
cpu, wall = time.process_time(), time.perf_counter()
model = load(sys.argv[1])
print(time.process_time() - cpu, time.perf_counter() - wall)
"""


def seconds(loader: str, path: Path) -> tuple[float, ...]:
    """The median CPU time and wall time."""
    runs = [subprocess.check_output([sys.executable, "-c", loader + TIMED, path]).split() for _ in range(ROUNDS)]
    return tuple(statistics.median(map(float, column)) for column in zip(*runs, strict=True))


if __name__ == "__main__":
    given = list(map(Path, sys.argv[1:]))
    for path in given or [minilm(), rapidocr("PP-OCRv6_rec_small.onnx"), rapidocr("PP-OCRv6_det_small.onnx")]:
        times = (
            "{}: {:.3f} s of CPU, {:.3f} s in all".format(name, *seconds(code, path)) for name, code in LOADERS.items()
        )
        print(path.name, *times, sep="\n  ")
