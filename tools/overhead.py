"""The runtime's own costs: a warm call of a one-op program, and memory over new shapes: `make overhead`."""

import os
import statistics
import timeit
import warnings
from pathlib import Path

os.environ["GRAPHRT_CACHE"] = "off"

import jax
import numpy as np

import graphrt


def warm_call() -> None:
    """Beside a bare jitted call that also takes and returns NumPy, in alternating blocks."""
    b = graphrt.Builder()
    b.output("y", b.op("relu", b.input("x", ["batch", 4], "float32")))
    program, x = b.build(), np.ones((2, 4), np.float32)
    model, bare = graphrt.Model(program, {}, "cpu"), jax.jit(jax.nn.relu)
    sides = {
        "bare jax.jit": lambda: np.asarray(bare(x)),
        "Model.run": lambda: model.run({"x": x}),
        "run_program": lambda: graphrt.run_program(program, {"x": x}, {}, "cpu"),
    }
    rounds = [{name: timeit.timeit(call, number=2000) / 2000 for name, call in sides.items()} for _ in range(16)][1:]
    for name in sides:
        ratio = statistics.median(times[name] / times["bare jax.jit"] for times in rounds)
        print(f"{name:>14}: {statistics.median(times[name] for times in rounds) * 1e6:5.1f} us, {ratio:.2f}x")


def new_shapes(count: int = 500) -> None:
    model = graphrt.load(Path(__file__).parents[1] / "programs" / "digits.grt", "cpu")
    warnings.simplefilter("ignore", graphrt.RecompileWarning)
    for shapes, batch in enumerate(np.random.default_rng(0).permutation(count) + 1, 1):
        model.run({"image": np.zeros((batch, 8, 8), np.float32)})
        if shapes % (count // 10) == 0:
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            print(f"{shapes:>5} shapes: {resident / 1e6:.0f} MB resident", flush=True)


if __name__ == "__main__":
    warm_call()
    new_shapes()
