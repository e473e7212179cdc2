"""Resize the head of a Paddle model of each format, write it back, and have real Paddle's predictor run the copy.

usage: python -m tools.check paddle-heads [REGEX]
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import graphrt
from tools import peers
from tools.check.paddle_edits.tuned import TOLERANCE, run_paddle
from tools.check.paddle_ops import recorded

CLASSES, KEEP = 11, [0, None, 0]
CASES = [  # The format, the model, its input's shape, and the Paddle version that runs it.
    (".pdmodel", "ppocr_v4_rec_legacy", (3, 48, 160), 2),
    (".pdmodel", "ppocr_v4_rec_legacy", (3, 48, 160), 3),
    (".pdmodel", "ppocr_v3_det_legacy", (3, 64, 64), 2),
    (".pdmodel", "ListedClasses_legacy", (6, 6), 2),
    (".pdmodel", "ComputedClasses_legacy", (3, 4, 5), 2),
    ("PIR .json", "ppocr_v4_det_pir", (3, 64, 64), 3),
    ("PIR .json", "resnet_pir", (3, 32, 32), 3),
    ("PIR .json", "ListedClasses_pir", (6, 6), 3),
    ("PIR .json", "ComputedClasses_pir", (3, 4, 5), 3),
    ("1.x, combined", "mtcnn_pnet_fluid_combined", (3, 12, 12), 2),
    ("1.x, a file per variable", "mtcnn_rnet_fluid", (3, 24, 24), 2),
]


def check(source, shape, python, scratch):
    """The shape of Paddle's first output, its largest difference from graphrt, and whether all is well."""
    model = graphrt.edit.resize_head(graphrt.load(source), CLASSES, KEEP)
    graphrt.export_weights(model.params, source, scratch / "resized")
    x = np.random.default_rng(0).uniform(-1, 1, (2, *shape)).astype(np.float32)
    theirs = run_paddle(python, scratch / "resized", x, scratch)
    pairs = list(zip(model.run({model.program.inputs[0].name: x}).values(), theirs, strict=True))
    ok = CLASSES in theirs[0].shape and all(a.shape == b.shape and np.allclose(a, b, **TOLERANCE) for a, b in pairs)
    return list(theirs[0].shape), max(np.abs(a - b).max() for a, b in pairs), ok


def main(pattern=""):
    print("| format | model | Paddle | output | largest difference | result |\n" + "| --- " * 6 + "|")
    cases = [case for case in CASES if re.search(pattern, case[1])]
    failed = not cases
    for format_, name, shape, version in cases:
        with tempfile.TemporaryDirectory() as scratch:
            source = recorded.unpack(name, scratch) if name in recorded.names() else peers.corpus() / "paddle" / name
            output, difference, ok = check(source, shape, peers.python(f"paddle{version}"), Path(scratch))
        print(f"| {format_} | {name} | {version} | {output} | {difference:.1e} | {'ok' if ok else 'FAILED'} |")
        failed |= not ok
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
