"""Export a network of timm's with its published weights, or YOLO11n with random ones. Runs in the peers' Python."""

import shutil
import sys

import torch

name, path = sys.argv[1:]
if name == "yolo11n":
    from ultralytics import YOLO

    shutil.move(YOLO("yolo11n.yaml").export(format="onnx", imgsz=320, simplify=False), path)
else:
    import timm

    axes = {"pixels": {0: "batch"}, "logits": {0: "batch"}}
    names = {"input_names": ["pixels"], "output_names": ["logits"], "dynamic_axes": axes}
    network = timm.create_model(name, pretrained=True).eval()
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, **names)
