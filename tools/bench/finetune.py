"""`graphrt finetune` on a folder of pictures: its time beside a plain PyTorch loop, and its memory for many pictures.

usage: python -m tools.bench finetune [speed | memory] [--pictures N]

speed: a new head on a frozen ResNet-18, for 10 epochs. Both sides are whole processes, which decode the JPEG files,
train on four fifths of them, and score the rest after each epoch. memory: the peak for N and for 100 N pictures.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tools.bench.workloads import exported, torch_network

EPOCHS, BATCH, CLASSES = 10, 32, 5
DISTINCT = 200  # Files in a class. The others are links to these, which are quick to make and to remove.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def write_pictures(folder, count, size):
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
        for number in range(min(count // CLASSES, DISTINCT)):
            blotches = rng.integers(0, 120, (8, 8, 3), "uint8") + 30 * label
            Image.fromarray(blotches).resize(size).save(folder / f"{label}/{number}.jpg")
        for number in range(DISTINCT, count // CLASSES):
            os.link(folder / f"{label}/{number % DISTINCT}.jpg", folder / f"{label}/{number}.jpg")
    return folder


def measured(*arguments):
    """The seconds and the peak megabytes of a Python process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def finetune(model, folder, *options):
    scaling = ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]
    fixed = ["--data", folder, "--train-only", "head", "--patience", 0, "-o", folder.with_suffix(".onnx")]
    return measured("-m", "graphrt", "finetune", model, *fixed, *scaling, *options)


def torch_loop(folder):
    import torch

    network = torch_network("resnet18").requires_grad_(False)
    head = network.classifier[-1] = torch.nn.Linear(512, CLASSES)
    optimizer = torch.optim.Adam(head.parameters(), 3e-3)
    paths = sorted(Path(folder).glob("*/*.jpg"))

    def batches(paths):
        for start in range(0, len(paths), BATCH):
            some = paths[start : start + BATCH]
            pixels = np.stack([Image.open(path).resize((224, 224), Image.Resampling.BILINEAR) for path in some])
            images = (torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
            yield images.permute(0, 3, 1, 2).contiguous(), torch.tensor([int(path.parent.name) for path in some])

    held_out, training, rng = paths[::5], sorted(set(paths) - set(paths[::5])), np.random.default_rng(0)
    for _ in range(EPOCHS):
        for images, labels in batches(rng.permutation(training)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images).logits, labels).backward()
            optimizer.step()
        with torch.no_grad():
            print(sum((network(images).logits.argmax(1) == labels).sum() for images, labels in batches(held_out)))


def speed(scratch, count):
    folder = write_pictures(scratch / "pictures", count, (320, 240))
    ours, _ = finetune(exported("resnet18", fold=False), folder, "--epochs", EPOCHS)
    theirs, _ = measured("-c", "import sys, tools.bench.finetune as bench; bench.torch_loop(sys.argv[1])", folder)
    print(
        f"{count:,} pictures, {EPOCHS} epochs: graphrt {ours:.1f} s, PyTorch {theirs:.1f} s, ratio {ours / theirs:.2f}"
    )


def memory(scratch, count):
    """On a model of two layers, whose 100 N inputs would take 1.2 GB, and their features 0.8 GB, for N = 1,000."""
    import graphrt

    b, rng = graphrt.Builder(), np.random.default_rng(0)
    image = b.input("image", ["batch", 3, 32, 32], "float32")
    maps = b.op("relu", b.op("conv", image, b.param("conv", [32, 3, 4, 4], "float32"), strides=(4, 4)))
    b.output("logits", b.op("matmul", b.op("reshape", maps, [0, -1]), b.param("head", [2048, 10], "float32")))
    params = {name: rng.normal(0, 0.1, type_.shape).astype("float32") for name, type_, _ in b.build().params}
    graphrt.Model(b.build(), params).save(scratch / "small.onnx")
    for pictures in (count, 100 * count):
        folder = write_pictures(scratch / f"pictures-{pictures}", pictures, (32, 32))
        print(f"{pictures:,} pictures: a peak of {finetune(scratch / 'small.onnx', folder, '--epochs', 2)[1]:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("speed", "memory"))
    parser.add_argument("--pictures", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in (memory, speed):  # A child's peak starts at its parent's, which exporting a model raises.
            if args.part in (None, part.__name__):
                part(Path(scratch), args.pictures)


if __name__ == "__main__":
    main()
