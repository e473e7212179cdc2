"""Fine-tune a Paddle model of each format with `graphrt finetune`, and have real Paddle judge the copy.

usage: python -m tools.check paddle-tuned [REGEX]

On pictures that graphrt never saw, Paddle must give graphrt's outputs, and classify better than with the source.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import graphrt
from graphrt import cli
from tools import peers

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
CASES = [  # The format, the corpus's model, its input's shape, and the Paddle version that runs it.
    (".pdmodel", "ppocr_v2_cls_legacy", (3, 48, 48), 2),
    ("PIR .json", "lenet_pir", (1, 28, 28), 3),
    ("1.x, combined", "mtcnn_pnet_fluid_combined", (3, 12, 12), 2),
    ("1.x, a file per variable", "mtcnn_rnet_fluid", (3, 24, 24), 2),
]


def stripes(count, shape, seed):
    """Noisy stripes of any width and phase. The label is 1 if they are upright."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2, count)
    across = np.indices(shape[1:])[labels][:, None]
    frequency, phase = rng.uniform(0.7, 1.6, (count, 1, 1, 1)), rng.uniform(0, 2 * np.pi, (count, 1, 1, 1))
    return (0.5 * np.sin(frequency * across + phase) + rng.normal(0, 0.2, (count, *shape))).astype("float32"), labels


def run_paddle(python, model, x, scratch):
    np.save(scratch / "x.npy", x)
    command = [python, Path(__file__).with_name("predict.py"), model, scratch / "x.npy", scratch / "outputs.npz"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"Paddle cannot run {model}:\n{done.stderr[-2000:]}")
    with np.load(scratch / "outputs.npz") as outputs:
        return list(outputs.values())


def check(source, shape, python, scratch):
    """Paddle's accuracy before and after, its largest difference from graphrt, and whether all is well."""
    x, y = stripes(320, shape, seed=0)
    np.savez(scratch / "train.npz", x=x, y=y)
    tuned, scores = scratch / "tuned", graphrt.load(source).program.outputs[0].name
    with contextlib.redirect_stdout(sys.stderr):  # Leaves stdout to the table.
        if cli.main(["finetune", str(source), f"--data={scratch}/train.npz", f"--fetch={scores}", f"--output={tuned}"]):
            sys.exit(1)

    x, y = stripes(200, shape, seed=1)
    before, after = run_paddle(python, source, x, scratch), run_paddle(python, tuned, x, scratch)
    model = graphrt.load(tuned)
    pairs = list(zip(model.run({model.program.inputs[0].name: x}).values(), after, strict=True))
    accuracies = [np.mean(outputs[0].argmax(1) == y) for outputs in (before, after)]
    agree = all(ours.shape == theirs.shape and np.allclose(ours, theirs, **TOLERANCE) for ours, theirs in pairs)
    difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
    return *accuracies, difference, agree and accuracies[1] > accuracies[0] + 0.2


def main(pattern=""):
    print("| format | model | accuracy before | after | largest difference | result |\n" + "| --- " * 6 + "|")
    cases = [case for case in CASES if re.search(pattern, case[1])]
    failed = not cases
    for format_, name, shape, version in cases:
        with tempfile.TemporaryDirectory() as scratch:
            python = peers.python(f"paddle{version}")
            before, after, difference, ok = check(peers.corpus() / "paddle" / name, shape, python, Path(scratch))
        print(f"| {format_} | {name} | {before:.1%} | {after:.1%} | {difference:.1e} | {'ok' if ok else 'FAILED'} |")
        failed |= not ok
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
