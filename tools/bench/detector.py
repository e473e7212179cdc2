"""A training step of YOLOv8n, with its loss, clipping and Adam, beside eager PyTorch with Ultralytics' loss.

usage: python -m tools.bench detector [--side 320] [--rounds 5]

The step is that of `graphrt finetune`, on 8 pictures with 4 objects each.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import graphrt
from graphrt.tasks.detection import TASK
from graphrt.tasks.detection.boxes import centred
from graphrt.tasks.examples import gathered
from graphrt.tasks.options import Options
from graphrt.tasks.running import optimizer_for
from graphrt.tasks.source import open_source
from tools import peers

BATCH, OBJECTS, STEPS, PAUSE = 8, 4, 3, 0.3


def job_in(folder, side):
    rng = np.random.default_rng(0)
    for number in range(BATCH):
        Image.fromarray(rng.integers(0, 256, (side, side, 3), "uint8")).save(folder / f"{number}.png")
        rows = np.hstack(
            [
                np.arange(OBJECTS)[:, None] % 3,
                rng.uniform(0.25, 0.75, (OBJECTS, 2)),
                rng.uniform(0.1, 0.4, (OBJECTS, 2)),
            ]
        )
        np.savetxt(folder / f"{number}.txt", rows)
    source, options = open_source(folder / "yolov8n.onnx", {}), Options()
    examples = gathered(TASK.read(source, folder, options), folder)
    return TASK.job(source, examples, examples, options)


def compare(peer, folder, side, rounds):
    job, times = job_in(folder, side), []
    batch = inputs, (labels, boxes) = job.batches.read(np.arange(BATCH), None)
    pictures = np.repeat(np.arange(BATCH, dtype="float32"), OBJECTS)
    targets = {"cls": labels.reshape(-1, 1).astype("float32"), "bboxes": centred(boxes).reshape(-1, 4) / side}
    np.savez(folder / "batch.npz", img=inputs["images"], batch_idx=pictures, **targets)

    def batches():
        """A step waits for its loss, so it is done when the next batch is asked for."""
        for _ in range(rounds):
            time.sleep(PAUSE)
            yield batch
            start = time.perf_counter()
            yield from [batch] * STEPS
            ours = (time.perf_counter() - start) / STEPS
            time.sleep(PAUSE)
            print(STEPS, file=peer.stdin, flush=True)
            times.append([ours, *map(float, peer.stdout.readline().split())])

    optimizer = optimizer_for(1e-5, 1000)
    graphrt.train(job.trained, job.loss, batches(), optimizer, fetch=job.fetch, freeze=job.frozen, progress=False)
    ours, *others = np.transpose(times) * 1e3
    print(f"YOLOv8n, {BATCH} x {side} x {side}: graphrt {np.median(ours):.0f} ms")
    for name, theirs in zip(("folded as in the export", "as Ultralytics trains them"), others, strict=True):
        print(f"PyTorch, with batch norms {name}: {np.median(theirs):.0f} ms, ratio {np.median(ours / theirs):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [peers.python("vision"), Path(__file__).with_name("detector_peer.py"), folder, str(args.side)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            if "ready\n" not in peer.stdout:
                raise SystemExit("The PyTorch side did not start.")
            compare(peer, Path(folder), args.side, args.rounds)


if __name__ == "__main__":
    main()
