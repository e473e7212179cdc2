"""Run the cases that record.py wrote through both executors, and list the op types that no passing case holds."""

import re
from pathlib import Path

import numpy as np

import graphrt
from graphrt.convert.paddle.importer import open_source
from graphrt.convert.paddle.registry import PADDLE_LOWERINGS

TOLERANCE = 1e-4  # Of each element, plus the same share of the largest.
GRADIENT_FLOOR = 1e-6  # Of the largest gradient of all. One that is zero in theory is rounding noise in practice.


def difference(got, want, floor=1e-12):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
    if want.dtype.kind in "biu":
        wrong = got != want
    else:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        wrong = ~np.isclose(got, want, rtol=TOLERANCE, atol=TOLERANCE * scale + floor, equal_nan=True)
    return f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:3]} instead of {want[wrong][:3]}" if wrong.any() else ""


def problems(folder, executor="compiled"):
    """Gradients are always compiled, so only that executor's check has them."""
    model = graphrt.load(folder, executor=executor)
    for path in sorted(folder.glob("io_*.npz")):
        arrays = dict(np.load(path))
        inputs = {name[3:]: value for name, value in arrays.items() if name.startswith("in.")}
        outputs = model.run(inputs)
        if len(inputs) + len(outputs) != len(arrays):
            return [f"{len(outputs)} outputs instead of {len(arrays) - len(inputs)}"]
        found = [(i, difference(got, arrays[f"out.{i}"])) for i, got in enumerate(outputs.values())]
        if any(text for _, text in found):
            return [f"{path.stem} output {i}: {text}" for i, text in found if text]
    has_gradients = executor == "compiled" and (folder / "grad.npz").exists()
    return gradient_problems(model, folder, list(outputs)) if has_gradients else []


def gradient_problems(model, folder, output_names):
    def read(file, *kinds):
        with np.load(folder / file) as arrays:
            return {key.partition(".")[2]: arrays[key] for key in arrays if key.partition(".")[0] in kinds}

    cotangents = {output_names[int(i or 0)]: value for i, value in read("grad.npz", "cot").items()}
    got = graphrt.run_program_grad(model.program, read("io_0.npz", "in"), model.params, cotangents)
    wanted = read("grad.npz", "din", "dparam")
    floor = GRADIENT_FLOOR * max(np.abs(want).max() for want in wanted.values())
    found = {name: difference(got[name], want, floor) if name in got else "missing" for name, want in wanted.items()}
    return [f"gradient of {name}: {text}" for name, text in found.items() if text]


def main(root, pattern="."):
    folders = [io.parent for io in sorted(Path(root).glob("*/io_0.npz")) if re.search(pattern, io.parent.name)]
    covered, failures = {"legacy": set(), "pir": set()}, 0
    for folder in folders:
        try:
            found = problems(folder, "direct") + problems(folder)
        except graphrt.GraphrtError as error:
            found = [str(error)]
        for problem in found:
            print(f"FAIL {folder.name}: {problem}", flush=True)
        failures += bool(found)
        if not found:
            graph = open_source(folder).graph
            covered[graph.format].update(node.type for node in graph.block.walk())
    print(f"{len(folders) - failures} passed, {failures} failed")
    for format_, table in PADDLE_LOWERINGS.items() if pattern == "." else ():
        missing = sorted(table.keys() - covered[format_])
        print(f"{format_}: {len(table) - len(missing)} of {len(table)} op types checked. Not checked: {missing}")
    return failures > 0 or not folders
