"""The PyTorch side of `tools.bench detector`. It runs under a Python that has ultralytics.

usage: PYTHON tools/bench/detector_peer.py FOLDER SIDE

It exports YOLOv8n with random weights into FOLDER. Then for each line of its input, a number, it takes so many steps on
FOLDER/batch.npz and prints their mean time: with batch norms folded as in the export, and as Ultralytics trains it.
"""

import copy
import os
import sys
import time

import numpy as np
import torch


def main(folder, side):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    os.chdir(folder)
    torch.manual_seed(0)
    yolo = YOLO("yolov8n.yaml")
    network = DetectionModel("yolov8n.yaml", nc=3, verbose=False)
    for norm in (layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():  # Without true statistics, the activations would shrink to subnormal numbers.
        network.train()(torch.rand(8, 3, int(side), int(side)))
    network.args, network.task, yolo.model = yolo.model.args, "detect", network
    yolo.export(format="onnx", imgsz=int(side), dynamic=True, simplify=False)
    network.args = get_cfg()
    steps = [stepper(each) for each in (copy.deepcopy(network).eval().fuse(verbose=False), network)]
    torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    print("ready", flush=True)
    for line in sys.stdin:
        with np.load("batch.npz") as arrays:
            batch = {name: torch.from_numpy(arrays[name]) for name in arrays}
        print(*(seconds(step, batch, int(line)) for step in steps), flush=True)


def stepper(network):
    weights = [weight.requires_grad_() for name, weight in network.train().named_parameters() if "dfl" not in name]
    optimizer = torch.optim.Adam(weights, 1e-5)

    def step(batch):
        optimizer.zero_grad()
        network(batch)[0].sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    return step


def seconds(step, batch, count):
    step(batch)
    start = time.perf_counter()
    for _ in range(count):
        step(batch)
    return (time.perf_counter() - start) / count


if __name__ == "__main__":
    main(*sys.argv[1:])
