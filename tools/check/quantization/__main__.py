"""Quantise real models, with and without samples; onnxruntime judges each file, and OpenVINO compiles it.

usage: make check CHECK="quantization [MODEL...]"

The search sees no labels, and none of the data that the figure is from. The times are those of one thread.
"""

import sys
import tempfile
import time
from pathlib import Path

import openvino

import graphrt
from tools.check.quantization.cases import CASES, session

LARGEST_SIZE, LARGEST_DROP, LARGEST_TIME = 0.35, 0.02, 1.1
RUNS = {"smollm2": [("int8", False), ("int4", True)]}  # The kind, and whether there are samples.
PERPLEXITY = {"int8": 1.03, "int4": 1.2}
TIMES = {("resnet50", True): 1 / 1.5}


def time_ratio(sessions, feed):
    """Of the second to the first, by the least processor time of each."""
    best, start = [float("inf")] * 2, time.process_time()
    for rounds in range(30):
        for index, opened in enumerate(sessions):
            began = time.thread_time()
            opened.run(None, feed)
            best[index] = min(best[index], time.thread_time() - began)
        if rounds > 1 and time.process_time() - start > 1.5:
            break
    return best[1] / best[0]


def compiles(path):
    try:
        openvino.Core().compile_model(path, "CPU")
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return False
    return True


def check(name, folder):
    case = CASES[name]()
    model, original = graphrt.load(case.path), session(case.path)
    before, failed = case.figure and case.figure(original), False
    for kind, has_samples in RUNS.get(name, [("int8", False), ("int8", True)]):
        reports, path = [], folder / "model.onnx"
        graphrt.edit.quantize(model, kind, case.samples if has_samples else None, report=reports.append).save(path)
        (report,), small = reports, session(path)
        size, after = path.stat().st_size / case.path.stat().st_size, case.figure and case.figure(small)
        ratio = time_ratio([original, small], {key: x[:1] for key, x in case.samples[0].items()})
        misses = {
            "size": size > LARGEST_SIZE,
            "figure": before and (after > before * PERPLEXITY[kind] if name in RUNS else after < before - LARGEST_DROP),
            "time": ratio > TIMES.get((name, has_samples), LARGEST_TIME),
            "OpenVINO": not compiles(path),
        }
        failed |= any(misses.values())
        cells = [
            name,
            kind + " with samples" * has_samples,
            f"{size:.3f}",
            f"{before:.3f} to {after:.3f}" if before else "",
        ]
        cells += [
            f"{report.error:.3f}" if has_samples else "",
            f"{report.integer_layers} of {report.layers}",
            f"{ratio:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", *(f"MISSED: {what}" for what in misses if misses[what]), flush=True)
    return failed


def main(names):
    if unknown := set(names) - CASES.keys():
        sys.exit(f"{__doc__}\nThere is no {min(unknown)!r}. The models are: {', '.join(CASES)}.")
    print("| model | kind | size | figure | error | integer layers | time |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        return int(sum(check(name, Path(folder)) for name in names or CASES) > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
