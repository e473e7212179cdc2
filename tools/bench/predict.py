"""`graphrt predict` on JPEG files: its time beside a plain Pillow and onnxruntime loop, and its memory for many files.

usage: python -m tools.bench predict [speed | memory] [--pictures N] [--rounds N]

speed: timm's ResNet-18 on N photographs of 500x375. Both sides are whole processes, in turn, which write a CSV file;
the labels must agree. memory: the peak for 1,000 and for 100,000 files, on a model of one layer.
"""

import argparse
import csv
import importlib.util
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tools.bench.finetune import measured
from tools.check.predictions.__main__ import exported

PLAIN_LOOP = """
import csv, pathlib, sys
import numpy as np, onnxruntime
from PIL import Image

session = onnxruntime.InferenceSession(sys.argv[1])
mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
with open(sys.argv[3], "w", newline="") as file:
    (table := csv.writer(file)).writerow(["item", "label", "score"])
    for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
        picture = Image.open(path).convert("RGB")
        width, height = (int(235 * side / min(picture.size)) for side in picture.size)
        left, top = round((width - 224) / 2), round((height - 224) / 2)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
        pixels = (np.asarray(picture, np.float32) / 255 - mean) / std
        logits = session.run(None, {"x": pixels.transpose(2, 0, 1)[None]})[0][0]
        table.writerow([path, logits.argmax(), 1 / np.exp(logits - logits.max()).sum()])
"""
DISTINCT = 100  # Files. The others are links to these.


def write_pictures(folder, count, size):
    """Importing scikit-learn would raise this process's size, at which a child's peak starts."""
    rng, images = np.random.default_rng(0), Path(importlib.util.find_spec("sklearn").origin).parent / "datasets/images"
    photographs = [np.asarray(Image.open(images / name)) for name in ("china.jpg", "flower.jpg")]
    folder.mkdir()
    for number in range(count):
        if number < DISTINCT:
            top, left = rng.integers(0, (52, 140))
            part = Image.fromarray(photographs[number % 2][top : top + 375, left : left + 500])
            part.resize(size).save(folder / f"{number}.jpg", quality=90)
        else:
            os.link(folder / f"{number % DISTINCT}.jpg", folder / f"{number}.jpg")
    return folder


def labels(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [row["label"] for row in csv.DictReader(file)]


def speed(scratch, args):
    model, folder = exported("resnet18") / "model.onnx", write_pictures(scratch / "pictures", args.pictures, (500, 375))
    ours, theirs = scratch / "ours.csv", scratch / "theirs.csv"
    commands = ["-m", "graphrt", "predict", model, folder, "-o", ours], ["-c", PLAIN_LOOP, model, folder, theirs]
    rounds = [[measured(*command)[0] for command in commands] for _ in range(args.rounds)]
    if (same := np.mean(np.equal(labels(ours), labels(theirs)))) < 0.99:
        raise SystemExit(f"Only {same:.1%} of the labels agree.")
    first, second = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"{args.pictures:,} pictures: graphrt {first:.1f} s, the plain loop {second:.1f} s, ratio {ratio:.2f}")


def memory(scratch, _):
    import graphrt

    b = graphrt.Builder()
    means = b.op("reduce_mean", b.input("image", ["batch", 3, 32, 32], "float32"), [2, 3])
    b.output("logits", b.op("matmul", means, b.param("head", [3, 3], "float32")))
    graphrt.Model(b.build(), {"head": np.eye(3, dtype="float32")}).save(model := scratch / "small.grt")
    for count in (1000, 100_000):
        folder = write_pictures(scratch / f"pictures-{count}", count, (32, 32))
        command = ["-m", "graphrt", "predict", model, folder, "--mean", 0, "-o", scratch / "out.csv"]
        print(f"{count:,} files: a peak of {measured(*command)[1]:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("speed", "memory"))
    parser.add_argument("--pictures", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in (memory, speed):
            if args.part in (None, part.__name__):
                part(Path(scratch), args)


if __name__ == "__main__":
    main()
