"""Teach a saved digit classifier to tell odd digits from even ones, and use the result on new pictures.

    python examples/digits.py [FOLDER]

The model is programs/digits.grt, and the handwritten digits come with scikit-learn, so nothing is downloaded.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

ROOT = Path(__file__).resolve().parents[1]


def run(command):
    print(f"\n$ {command}", flush=True)
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True)


folder = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build" / "demo"
(folder / "new").mkdir(parents=True, exist_ok=True)
for file in (ROOT / "programs").glob("digits.*"):
    shutil.copy(file, folder)
os.chdir(folder)

digits = load_digits()
for number, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    side = "train" if number % 5 else "test"  # The classifier has never seen every fifth.
    (place := Path(side, "odd" if digit % 2 else "even")).mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(np.rint(image * 255 / 16).astype("uint8"))
    picture.save(place / f"{number}.png")
    if side == "test":
        picture.save(f"new/{digit}.png")

# The model takes pixels from 0 to 16, and its file does not say so. That of the result will.
run("graphrt finetune digits.grt --data train/ --std 0.0625 --learning-rate 1e-3 -o parity.onnx")
run("graphrt predict parity.onnx new/")
run("graphrt evaluate parity.onnx --data test/")
