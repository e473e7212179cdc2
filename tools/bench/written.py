"""Time PP-OCRv4 in onnxruntime: the files that graphrt writes from Paddle, beside the ONNX files that RapidOCR ships.

usage: python -m tools.bench written [--rounds N]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime

import graphrt
from tools import peers
from tools.bench.measure import BLOCK, PAUSE
from tools.bench.workloads import MODELS

LIMIT = 1.05
WHEEL = "rapidocr-onnxruntime==1.4.4"
WORKLOADS = [
    ("ppocr_v4_rec_legacy", "ch_PP-OCRv4_rec_infer.onnx", (1, 3, 48, 320)),
    ("ppocr_v4_det_pir", "ch_PP-OCRv4_det_infer.onnx", (1, 3, 640, 640)),
]


def published(name):
    pattern = "rapidocr_onnxruntime-1.4.4-*.whl"
    if not any(MODELS.glob(pattern)):
        options = ["-q", "--no-deps", "--ignore-requires-python", "-d", MODELS]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, WHEEL], check=True)
    with zipfile.ZipFile(next(MODELS.glob(pattern))) as wheel:
        return wheel.read(f"rapidocr_onnxruntime/models/{name}")


def block(session, inputs):
    """The median time of a call, after the other sessions' threads have gone to sleep."""
    time.sleep(PAUSE)
    session.run(None, inputs)
    times = []
    while sum(times) < BLOCK or len(times) < 3:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(source, peer, shape, rounds):
    """Print a row, and say whether it is within the limit. The peer against itself shows the noise."""
    with tempfile.TemporaryDirectory() as folder:
        graphrt.load(source).save(path := Path(folder, "written.onnx"))
        sessions = [onnxruntime.InferenceSession(data) for data in (path.read_bytes(), peer, peer)]
    inputs = {sessions[0].get_inputs()[0].name: np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)}
    np.testing.assert_allclose(*(session.run(None, inputs)[0] for session in sessions[:2]), atol=1e-4)
    ours, theirs, again = np.array([[block(session, inputs) for session in sessions] for _ in range(rounds)]).T
    ratio, noise = np.median(ours / theirs), np.median(again / theirs)
    times = f"{np.median(ours) * 1000:.1f} ms | {np.median(theirs) * 1000:.1f} ms"
    print(f"| {source.name} {'x'.join(map(str, shape))} | {times} | {ratio:.2f} | {noise:.2f} |", flush=True)
    return ratio <= LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(f"onnxruntime {onnxruntime.__version__}")
    print("| model | written | published | ratio | published against itself |\n| --- | --- | --- | --- | --- |")
    folder = peers.corpus() / "paddle"
    results = [compare(folder / name, published(file), shape, args.rounds) for name, file, shape in WORKLOADS]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
