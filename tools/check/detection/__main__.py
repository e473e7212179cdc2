"""Detection beside its peers: mAP beside pycocotools', and an untouched DETR export beside transformers.

usage: python -m tools.check detection [precision | detr]

The pictures for DETR are scikit-learn's and matplotlib's sample photographs.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from sklearn.datasets import load_sample_images

import graphrt
from tools import peers
from tools.bench.workloads import MODELS
from tools.check.detection.precision import by_pycocotools, random_case, tallied

THRESHOLD = 0.3


def precision():
    cases = [random_case(seed, pictures=60) for seed in range(20)]
    error = max(np.abs(np.subtract(tallied(case), by_pycocotools(case))).max() for case in cases)
    print(f"mAP and mAP50 of {len(cases)} sets of 60 pictures differ from pycocotools' by at most {error:.1e}.")
    assert error < 1e-12


def detr():
    python, folder = peers.python("vision"), MODELS / "detr"
    if not (folder / "detr.onnx").exists():
        subprocess.run([python, "examples/export_detr.py", folder], check=True)
    paths = [get_sample_data("grace_hopper.jpg", False), *load_sample_images().filenames]
    command = [python, Path(__file__).with_name("peer.py"), str(THRESHOLD), *paths]
    theirs = map(json.loads, subprocess.check_output(command).splitlines())
    ours = (result["boxes"] for result in graphrt.predict(folder / "detr.onnx", paths, threshold=THRESHOLD))
    pairs = [pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=True)]
    scores, pixels = (max(np.abs(np.subtract(a[key], b[key])).max() for a, b in pairs) for key in ("score", "xyxy"))
    print(f"DETR finds transformers' {len(pairs)} objects, within {scores:.1e} in score and {pixels:.1e} pixels.")
    assert all(a["label"] == b["label"] for a, b in pairs) and scores < 1e-3 and pixels < 0.1


for part in (precision, detr):
    if sys.argv[1:] in ([], [part.__name__]):
        part()
