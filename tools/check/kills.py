"""Kill exports at random moments, and check that no mixed model is ever left.

Two processes export different weights to one destination, again and again, and both are killed. What is left must be
one of the two models, byte for byte, or else a file that no reader accepts beside a folder with one of them.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import graphrt
from graphrt.convert.load import read_model
from graphrt.formats.reading import old_model_folder

DATA = Path(__file__).parents[2] / "tests" / "data"
MODELS = [
    DATA / "onnx/external_data/model.onnx",
    DATA / "paddle/mlp_pir/model.json",
    DATA / "paddle/mlp_legacy/model.pdmodel",
]
ONNXRUNTIME = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
PADDLE = "import sys; from paddle.inference import Config, create_predictor; create_predictor(Config(*sys.argv[1:]))"


def contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.name[0] != "."}


def keep_exporting(params: dict[str, np.ndarray], source: Path, target: Path) -> int:
    """Start a process that never stops. It pauses after each rename, so that kills often fall between two."""
    if pid := os.fork():
        return pid
    try:
        rename = os.replace
        os.replace = lambda *paths: (rename(*paths), time.sleep(0.001))
        while True:
            graphrt.export_weights(params, source, target)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def outcome(target: Path, whole: list[dict[str, bytes]]) -> str:
    if contents(target.parent) in whole:
        read_model(target)
        return "whole"
    try:
        read_model(target)
    except graphrt.GraphrtError:
        old = old_model_folder(target)
        return "recoverable" if old.is_dir() and contents(old) in whole else "LOST"
    return "MIXED"


def opens_elsewhere(program: Path, paddle: str | None) -> bool | None:
    """Whether the format's own runtime opens the model. None if it is not at hand."""
    if program.suffix == ".onnx":
        command = [sys.executable, "-c", ONNXRUNTIME, program]
    elif paddle:
        files = [program, program.with_suffix(".pdiparams")] if program.suffix else [program.parent]
        command = [paddle, "-c", PADDLE, *files]
    else:
        return None
    return subprocess.run(command, capture_output=True).returncode == 0


def kill_exports(source: Path, kills: int, folder: Path, paddle: str | None) -> Counter[str]:
    program, params = read_model(source)
    names = [param.name for param in program.params if param.trainable]
    versions = [{name: np.full_like(params[name], number) for name in names} for number in (1, 2)]
    target, whole, counts = folder / source.name, [], Counter[str]()
    for version in versions:
        start = time.perf_counter()
        graphrt.export_weights(version, source, target)
        duration = time.perf_counter() - start
        whole.append(contents(folder))
    for _ in range(kills):
        writers = [keep_exporting(version, source, target) for version in versions]
        time.sleep(random.uniform(0, 0.05 + 6 * duration))
        for pid in writers:
            os.kill(pid, signal.SIGKILL)
        counts["FAILED"] += sum(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL for pid in writers)
        counts[found := outcome(target, whole)] += 1
        if found == "recoverable" and counts[found] == 1:  # Every notice is alike.
            seen = opens_elsewhere(target, paddle), opens_elsewhere(old_model_folder(target) / target.name, paddle)
            print(f"{source}: its own runtime opens the interrupted export: {seen[0]}; the old model: {seen[1]}")
            counts["FAILED"] += seen not in ((False, True), (None, None))
        graphrt.export_weights(versions[0], source, target)
        counts["LITTERED"] += sorted(os.listdir(folder)) != sorted(whole[0])
    return +counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=MODELS, help="program files of ONNX or Paddle models")
    parser.add_argument("--kills", type=int, default=200, help="for each model")
    parser.add_argument("--paddle", metavar="PYTHON", help="a Python with Paddle 3, to check that it refuses too")
    args, failed = parser.parse_args(), False
    for source in args.models:
        with tempfile.TemporaryDirectory() as folder:
            counts = kill_exports(source, args.kills, Path(folder), args.paddle)
        print(f"{source}: {dict(counts)}", flush=True)
        failed |= any(map(str.isupper, counts))
    sys.exit(failed)


if __name__ == "__main__":
    main()
