"""Write models as ONNX, check the files, and compare what onnxruntime computes from them with the recorded results.

usage: python -m tools.check writer corpus|paddle [-k REGEX] [--opset N] [--paddle2onnx]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import graphrt
from tools import peers
from tools.check.paddle_ops import recorded

PADDLE_SHARE = 0.9
TRUNCATED = {"casts_legacy": (0, 1, 2)}  # The outputs that Paddle 2.6 truncates to 16 bits, where all else rounds.


def session_of(model):
    """With the optimisations that users get."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@np.errstate(over="ignore")
def difference(got, want, tolerance):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
    if want.dtype.kind in "biu":
        wrong = got != want
    else:
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        wrong = ~np.isclose(got, want, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True)
    return f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:3]} instead of {want[wrong][:3]}" if wrong.any() else ""


def tolerance_for(case, index, dtype):
    if index in TRUNCATED.get(case.name, ()):
        return 2**-7
    return 4e-3 if dtype == np.float16 else 1e-3 if case.name.startswith("ppocr") else 1e-4


def check_file(path, case):
    """Raise unless the file is valid, and gives each of the case's recorded results."""
    onnx.checker.check_model(str(path), full_check=True)
    session = session_of(str(path))
    taken = {item.name for item in session.get_inputs() + session.get_overridable_initializers()}
    for run in sorted(case.glob("io_*.npz")):
        arrays = dict(np.load(run))
        outputs = session.run(None, {name: arrays[f"in.{name}"] for name in taken if f"in.{name}" in arrays})
        wanted = [arrays[f"out.{index}"] for index in range(sum(name.startswith("out.") for name in arrays))]
        for index, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
            if text := difference(got, want, tolerance_for(case, index, want.dtype)):
                raise AssertionError(f"{run.stem} output {index}: {text}")


def problem_with(path, case):
    """What is wrong with the file, or ""."""
    try:
        check_file(path, case)
    except Exception as error:  # onnxruntime has no base class for its errors.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return ""


def graphrt_problem(case, scratch, opset=None):
    path = Path(scratch, "written.onnx")
    try:
        graphrt.load(case).save(path, opset=opset)
    except graphrt.GraphrtError as error:
        return f"refused: {error}"
    return problem_with(path, case)


def with_paddle2onnx(python, cases, scratch):
    """For each case, the files that paddle2onnx writes, one for each opset."""
    script = Path(__file__).with_name("paddle2onnx_export.py")
    subprocess.run([python, script, scratch, *cases], capture_output=True, check=True)
    return {case: sorted(Path(scratch).glob(f"{case.name}.*.onnx")) for case in cases}


def paddle2onnx_problem(case, files):
    """A case passes if any of its files does."""
    return min((problem_with(path, case) for path in files), default="refused")


def has_complex_results(case):
    """onnxruntime has no complex numbers."""
    with np.load(case / "io_0.npz") as arrays:
        return any(arrays[name].dtype.kind == "c" for name in arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["corpus", "paddle"])
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the cases whose name matches")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--paddle2onnx", action="store_true", help="also count what paddle2onnx passes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.suite == "corpus":
            cases = sorted(run.parent for run in peers.corpus().rglob("io_0.npz"))
            print("Left out for their complex numbers:", *(case.name for case in cases if has_complex_results(case)))
            cases = [case for case in cases if re.search(args.k, case.name) and not has_complex_results(case)]
        else:
            cases = [recorded.unpack(name, scratch) for name in recorded.names() if re.search(args.k, name)]
        passed = report("graphrt", {case: graphrt_problem(case, scratch, args.opset) for case in cases})
        if args.paddle2onnx:
            written = with_paddle2onnx(peers.python("paddle2onnx"), cases, scratch)
            report("paddle2onnx", {case: paddle2onnx_problem(case, files) for case, files in written.items()})
    return not cases or passed < len(cases) * (PADDLE_SHARE if args.suite == "paddle" else 1)


def report(writer, problems):
    for case, problem in problems.items():
        if problem:
            print(f"{writer}, {case.name}: {problem}")
    passed, refused = (
        sum(not text for text in problems.values()),
        sum(x.startswith("refused") for x in problems.values()),
    )
    print(f"{writer}: {passed} of {len(problems)} cases pass, and {refused} are refused.", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(main())
