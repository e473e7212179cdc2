"""How converting, saving, loading and planning grow with a model's size.

Prints the tables of docs/formats.md. It fails if ten times the ops take over twenty times the CPU time, or if
converting a 3 GB model peaks above 1.5 times its size.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphrt
from graphrt.convert.load import read_model
from graphrt.formats.bundle import save_model
from graphrt.runtime.devices import resolve
from graphrt.runtime.plan import Options, Plan
from tests.convert.paddle import files as paddle

SIZES = (5_000, 50_000)
MOST_GROWTH, MOST_MEMORY = 20, 1.5


def onnx_model(folder: Path, count: int) -> Path:
    """Residual blocks, so that folding, the layout pass and shape arithmetic all have work. Names are in one chain."""
    nodes, weights = [], {}
    for i in range(count // 10):
        x, t = f"v{i}", [f"t{i}.{n}" for n in range(9)]
        weights |= {f"w{i}": np.ones((2, 2, 3, 3)), f"m{i}": np.ones((4, 4)), f"s{i}": np.ones(2)}
        nodes += [
            helper.make_node("Conv", [x, f"w{i}"], [t[0]], pads=[1, 1, 1, 1]),
            helper.make_node("BatchNormalization", [t[0], *[f"s{i}"] * 4], [t[1]]),
            helper.make_node("Relu", [t[1]], [t[2]]),
            helper.make_node("Shape", [x], [t[3]]),
            helper.make_node("Constant", [], [t[4]], value_ints=[-1, 4]),
            helper.make_node("Reshape", [t[2], t[4]], [t[5]]),
            helper.make_node("MatMul", [t[5], f"m{i}"], [t[6]]),
            helper.make_node("Softmax", [t[6]], [t[7]]),
            helper.make_node("Reshape", [t[7], t[3]], [t[8]]),
            helper.make_node("Add", [t[8], x], [f"v{i + 1}"]),
        ]
    stored = [numpy_helper.from_array(array.astype("float32"), name) for name, array in weights.items()]
    return _write_onnx(folder, nodes, stored, ["batch", 2, 4, 4])


def _write_onnx(folder: Path, nodes: list[Any], stored: list[Any], shape: list[Any]) -> Path:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in ("v0", nodes[-1].output[0]))
    model = helper.make_model(
        helper.make_graph(nodes, "g", [x], [y], stored), opset_imports=[helper.make_opsetid("", 17)]
    )
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def legacy_model(folder: Path, count: int) -> Path:
    """With a variable that is assigned again and again, as Paddle's memory planning leaves it."""
    ops, weights = [paddle.legacy_op("relu", {"X": "x"}, {"Out": "y"})], {}
    for i in range(count // 4):
        weights[f"w{i}"] = np.ones(2)
        ops += [
            paddle.legacy_op("elementwise_mul", {"X": "y", "Y": f"w{i}"}, {"Out": f"a{i}"}),
            paddle.legacy_op("scale", {"X": f"a{i}"}, {"Out": f"b{i}"}, scale=2.0),
            paddle.legacy_op("tanh", {"X": f"b{i}"}, {"Out": f"c{i}"}),
            paddle.legacy_op("elementwise_add", {"X": f"c{i}", "Y": "y"}, {"Out": "y"}),
        ]
    (folder / "model.pdiparams").write_bytes(paddle.records(weights))
    return paddle.write_legacy(folder / "model.pdmodel", ops, weights=weights)


def pir_model(folder: Path, count: int) -> Path:
    ops, weights = [], {}
    for x in range(1, count, 5):
        weights[f"w{x}"] = np.ones(2)
        ops += [
            {"#": "p", "A": [0, 1, 1, f"w{x}"], "O": paddle.pir_op("p", [], [x + 1])["O"][0]},
            paddle.pir_op("multiply", [x, x + 1], [x + 2]),
            paddle.pir_op("tanh", [x + 2], [x + 3]),
            paddle.pir_op("relu", [x + 3], [x + 4]),
            paddle.pir_op("add", [x + 4, x], [x + 5]),
        ]
    (folder / "model.pdiparams").write_bytes(paddle.records(weights))
    return paddle.write_pir(folder / "model.json", ops, x + 5)


MODELS = {"ONNX": onnx_model, "Paddle legacy": legacy_model, "Paddle PIR": pir_model}


def stages(source: Path) -> dict[str, float]:
    """CPU seconds. Planning is all that comes before tracing: pruning, the passes and the split into segments."""
    seconds, saved = {}, source.with_name("saved.grt")

    def timed(stage: str, action: Callable[[], Any]) -> Any:
        gc.collect()
        start, result = time.process_time(), action()
        seconds[stage] = time.process_time() - start
        return result

    converted = timed("convert", lambda: read_model(source))
    timed("save", lambda: save_model(*converted, saved))
    converted = None  # Otherwise the verifier would remember the program.
    model = timed("load", lambda: graphrt.load(saved, "cpu"))
    timed("plan", lambda: Plan(model.program, None, (), False, Options(resolve("cpu"))).drivers)
    return seconds


def growth(folder: Path) -> bool:
    print("| source | step | {:,} ops | {:,} ops | growth |\n| --- | --- | --- | --- | --- |".format(*SIZES))
    worst = 0.0
    for name, write in MODELS.items():
        _, small, large = (stages(write(folder, count)) for count in (100, *SIZES))  # The first pays for the imports.
        for stage in small:
            worst = max(worst, ratio := large[stage] / small[stage])
            print(f"| {name} | {stage} | {small[stage]:.2f} s | {large[stage]:.2f} s | {ratio:.1f}x |", flush=True)
    return worst <= MOST_GROWTH


def peak_memory(folder: Path, layers: int = 45, width: int = 4096) -> bool:
    """Of `graphrt convert`, on an ONNX model with external data."""
    size = 4 * width * width
    nodes = [helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"]) for i in range(layers)]
    stored = [onnx.TensorProto(name=f"w{i}", dims=[width, width], data_type=1, data_location=1) for i in range(layers)]
    with (folder / "weights.bin").open("wb") as file:
        for i, tensor in enumerate(stored):
            for key, value in {"location": "weights.bin", "offset": file.tell(), "length": size}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.full(width * width, i, "float32").data)
    command = ["graphrt", "convert", _write_onnx(folder, nodes, stored, [1, width]), "-o", folder / "large.grt"]
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.DEVNULL).pid, 0)
    peak, total = usage.ru_maxrss * 1024, layers * size
    print(f"Converting a model of {total / 1e9:.2f} GB peaks at {peak / 1e9:.2f} GB, {peak / total:.2f}x its size.\n")
    return not status and peak <= MOST_MEMORY * total


def main() -> None:
    checks = {"memory": peak_memory, "ops": growth}
    parser = argparse.ArgumentParser(prog="python -m tools.bench scale", description=__doc__)
    parser.add_argument("--only", choices=checks, help="memory needs 6 GB of disk")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not all([check(Path(folder)) for name, check in checks.items() if only in (None, name)]))  # noqa: C419


if __name__ == "__main__":
    main()
