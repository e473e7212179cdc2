"""Buffers that are kept between calls never show in a result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import graphrt
from graphrt.runtime.compiled import scratch


def test_large_intermediates_across_calls_shapes_and_threads():
    rng = np.random.default_rng(0)
    up, down = (rng.integers(-2, 3, shape).astype(np.float32) for shape in [(4, 1024), (1024, 3)])
    b = graphrt.Builder()
    b.output("y", b.op("matmul", b.op("relu", b.op("matmul", b.input("x"), up)), down))
    model = graphrt.Model(b.build())
    xs = [rng.integers(-3, 4, (rows, 4)).astype(np.float32) for rows in (3000, 3000, 4000, 3000, 4000, 4000)]
    scratch._spare.clear()
    with ThreadPoolExecutor(3) as pool:
        ys = list(pool.map(lambda x: model.run({"x": x}, keep_on_device=True)["y"], xs))
    assert scratch._spare[0][1], "these sizes should be large enough to keep buffers"
    for x, y in zip(xs, ys, strict=True):
        np.testing.assert_array_equal(y, np.maximum(x @ up, 0) @ down)
