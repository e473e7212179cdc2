"""Time forests of 500 trees beside onnxruntime.

The sides take turns in blocks. A second onnxruntime shows the noise: a row counts if that reads 0.95 to 1.05.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.measure import started
from tools.bench.workloads import MODELS

TREES, FEATURES, SAMPLES = 500, 30, 3000
SIDES = ("onnxruntime", "graphrt", "onnxruntime")


def samples(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, FEATURES), np.float32)
    return x, x[:, :5].sum(1) + 2 * x[:, 5] * x[:, 6] + rng.standard_normal(count)


def random_forest() -> Any:
    """Three classes, and trees that are grown in full."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x, y = samples(SAMPLES, 0)
    model = RandomForestClassifier(TREES, random_state=0, n_jobs=-1).fit(x, np.digitize(y, [-1, 1]))
    source = to_onnx(model, x[:1], options={"zipmap": False})
    source.graph.output.reverse()  # The engines' first outputs are compared.
    return source


def boosted() -> Any:
    """A regression, with lopsided trees of 31 leaves."""
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = LGBMRegressor(n_estimators=TREES, verbose=-1).fit(*samples(SAMPLES, 0))
    return convert_lightgbm(model, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def fetch(make: Any) -> Path:
    if not (path := MODELS / f"{make.__name__}_{TREES}.onnx").exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make().SerializeToString())
    return path


def compare(model: Path, batch: int, rounds: int) -> str:
    """A row of the table."""
    with ExitStack() as stack:
        workers, firsts, results = [], [], []
        for engine in SIDES:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            np.savez(folder / "inputs.npz", samples(batch, 1)[0])
            workers.append(stack.enter_context(started(engine, model, folder)))
            firsts.append(workers[-1].read()["seconds"])
            results.append(np.load(folder / f"{engine}.npy"))
        np.testing.assert_allclose(results[1], results[0], rtol=1e-5, atol=1e-5)
        blocks = [[worker.block()["seconds"] for worker in workers] for _ in range(rounds)]
    times = [f"{1000 * statistics.median(block[side] for block in blocks):,.2f} ms" for side in (0, 1)]
    ratios = [f"{statistics.median(block[side] / block[0] for block in blocks):.2f}" for side in (1, 2)]
    return " | ".join([model.stem, f"{batch:,}", *times, *ratios, f"{firsts[1] / firsts[0]:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 1000, 100_000])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| model | rows | onnxruntime | graphrt | ratio | onnxruntime to itself | ratio of load and first call |")
    print("| --- " * 7 + "|")
    for model in map(fetch, (random_forest, boosted)):
        for batch in args.batches:
            print(f"| {compare(model, batch, args.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
