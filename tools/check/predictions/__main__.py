"""`predict` on untouched exports, beside timm, transformers and sentence-transformers on the same raw items.

usage: python -m tools.check predictions [CASE...]

The case `pixels` compares the preprocessing alone, for many processors of transformers, settings of timm, and the
transforms of Ultralytics. The libraries run in a Python of their own, and what they give is kept with the models.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import graphrt
from graphrt.ir import Input, TensorType
from graphrt.tasks.data.preprocessing import preprocessing_for
from graphrt.tasks.ecosystems import recipe_around
from tools import peers
from tools.bench.workloads import MODELS

CASES = ("pixels", "resnet18", "vit", "sst2", "minilm")
SCORES, EMBEDDINGS = 2e-3, 1e-5  # The largest differences that pass. torchvision may round a pixel the other way.
LEVELS = 1  # Of 255, for pixels.


def exported(case):
    """The folder that holds the case's model with its library's files, and expected.json."""
    folder = MODELS / f"predictions-{case}"
    if not (folder / "expected.json").exists():
        subprocess.run([peers.python("vision"), Path(__file__).with_name("peer.py"), case, folder], check=True)
    return folder


def compare_results(folder, expected):
    found = list(graphrt.predict(folder / "model.onnx", [row["item"] for row in expected]))
    pairs = list(zip(found, expected, strict=True))
    if "embedding" in expected[0]:
        worst = max(np.abs(np.subtract(ours["embedding"], theirs["embedding"])).max() for ours, theirs in pairs)
        return f"{len(pairs)} embeddings differ by at most {worst:.1e}", worst < EMBEDDINGS
    same = sum(ours["label"] == theirs["label"] for ours, theirs in pairs)
    worst = max(abs(ours["score"] - theirs["score"]) for ours, theirs in pairs)
    finding = f"{same} of {len(pairs)} labels are the same, and scores differ by at most {worst:.1e}"
    return finding, same == len(pairs) and worst < SCORES


def compare_pixels(folder, expected):
    wrong = []
    for case in expected:
        found = recipe_around(folder / case["name"] / "model.onnx", case["metadata"])
        if found.refusal:
            wrong.append(str(found.refusal))
            continue
        how = preprocessing_for([Input("x", TensorType(("n", 3, "h", "w"), "float32"))], found.recipe.picture)
        with np.load(folder / case["name"] / "pixels.npz") as arrays:
            pairs = [
                (how.prepare(item)[0][0]["x"], theirs)
                for item, theirs in zip(case["items"], arrays.values(), strict=True)
            ]
        if any(ours.shape != theirs.shape for ours, theirs in pairs):
            wrong.append(f"{case['name']} has other shapes")
        elif (levels := max(np.abs(a - b).max() for a, b in pairs) * 255 * min(how.picture.std)) > LEVELS + 0.01:
            wrong.append(f"{case['name']} is off by {levels:.1f} levels")
    return "; ".join(
        [f"{len(expected) - len(wrong)} of {len(expected)} agree within {LEVELS} level", *wrong]
    ), not wrong


def main():
    if unknown := set(sys.argv[1:]) - set(CASES):
        raise SystemExit(f"{__doc__}\nThe cases are {', '.join(CASES)}, and not {min(unknown)}.")
    failed = False
    for case in sys.argv[1:] or CASES:
        expected = json.loads((exported(case) / "expected.json").read_text("utf-8"))
        finding, passed = (compare_pixels if case == "pixels" else compare_results)(exported(case), expected)
        print(f"{case}: {finding}{'' if passed else ': FAILED'}", flush=True)
        failed |= not passed
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
