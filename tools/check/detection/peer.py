"""What transformers' DETR finds in some pictures, as JSON. This runs under a Python that has timm.

usage: PYTHON tools/check/detection/peer.py THRESHOLD PICTURE...
"""

import json
import sys

import torch
import transformers
from PIL import Image

SOURCE = "facebook/detr-resnet-50"


def main(threshold, *paths):
    network = transformers.DetrForObjectDetection.from_pretrained(SOURCE).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(SOURCE, backend="pil")  # torchvision rounds otherwise.
    for picture in map(Image.open, paths):
        with torch.no_grad():
            outputs = network(**processor(images=picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, float(threshold), [picture.size[::-1]])
        rows = sorted(zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True), reverse=True)
        print(json.dumps([{"label": network.config.id2label[n], "score": p, "xyxy": box} for p, n, box in rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
