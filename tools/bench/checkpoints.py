"""Load a 1 GiB checkpoint into JAX, beside the safetensors library.

Each load is the first in a fresh process, from the page cache. The sides take turns, and the medians are printed as
the table of docs/formats.md. With --large, a checkpoint of over 4 GiB goes there and back instead.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.flax

import graphrt

TENSORS, SHAPE = 256, (1024, 1024)
PEER = "`safetensors.flax.load_file(path)`"
SIDES = {
    PEER: safetensors.flax.load_file,
    '`load_combine(path, device="cpu")`': lambda path: graphrt.load_combine(path, device="cpu"),
    "the same, with `mmap=True`": lambda path: graphrt.load_combine(path, device="cpu", mmap=True),
}


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(side: str, path: Path) -> tuple[float, int]:
    """Seconds, and the peak of memory above what the process had. Loading a tiny file first starts JAX's back end."""
    with jax.default_device(jax.devices("cpu")[0]):
        jax.block_until_ready(SIDES[side](path.with_name("tiny")))
        before, start = memory("VmRSS"), time.perf_counter()
        tensors = jax.block_until_ready(SIDES[side](path))
        result = time.perf_counter() - start, memory("VmHWM") - before
    assert [np.asarray(tensors[f"w{n}"])[-1, -1] for n in range(TENSORS)] == list(range(TENSORS))
    return result


def compare(path: Path, rounds: int) -> None:
    graphrt.save_combine({"w": np.ones(64, "float32")}, path.with_name("tiny"))
    graphrt.save_combine({f"w{n}": np.broadcast_to(np.float32(n), SHAPE) for n in range(TENSORS)}, path)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = [{side: pool.apply(measure, (side, path)) for side in SIDES} for _ in range(rounds)]
    print("| call | time | against the library | peak extra memory |\n| --- | --- | --- | --- |")
    for side in SIDES:
        seconds = statistics.median(result[side][0] for result in results)
        ratio = statistics.median(result[side][0] / result[PEER][0] for result in results)
        peak = max(result[side][1] for result in results) / path.stat().st_size
        print(f"| {side} | {seconds * 1e3:.0f} ms | {ratio:.2f}x | {peak:.2f}x the file |")


def round_trip(path: Path) -> None:
    """One tensor is itself over 4 GiB, and another starts beyond that."""
    large, marks = np.zeros(2**32 + 2**20, "uint8"), [0, 2**31 + 1, 2**32 + 2, -1]
    large[marks] = 1, 2, 3, 4
    graphrt.save_combine({"large": large, "after": np.arange(64)}, path)
    del large
    for mmap in (False, True):
        loaded = graphrt.load_combine(path, mmap=mmap)
        assert loaded["large"][marks].tolist() == [1, 2, 3, 4] and np.count_nonzero(loaded["large"]) == 4
        assert loaded["after"].tolist() == list(range(64))
        del loaded
    with safetensors.safe_open(path, "numpy") as file:
        assert file.get_tensor("after").tolist() == list(range(64))
    print(f"A checkpoint of {path.stat().st_size:,} bytes came back whole, and the safetensors library opens it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="loads per side (default: 15)")
    parser.add_argument("--large", action="store_true", help="needs 4.3 GB of disk, and as much memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.safetensors")
        round_trip(path) if args.large else compare(path, args.rounds)


if __name__ == "__main__":
    main()
