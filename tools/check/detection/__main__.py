"""Detection beside its peers: mAP beside pycocotools', and an untouched DETR export beside transformers.

usage: python -m tools.check detection [precision | detr]

The pictures for DETR are scikit-learn's and matplotlib's sample photographs.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import graphrt
from tools.check.detection.precision import by_pycocotools, random_case, tallied

DETR, FOLDER = "facebook/detr-resnet-50", Path.home() / ".cache/graphrt-models/detr"
THRESHOLD = 0.3


def precision():
    cases = [random_case(seed, pictures=60) for seed in range(20)]
    error = max(np.abs(np.subtract(tallied(case), by_pycocotools(case))).max() for case in cases)
    print(f"mAP and mAP50 of {len(cases)} sets of 60 pictures differ from pycocotools' by at most {error:.1e}.")
    assert error < 1e-12


def exported(network):
    import torch
    from huggingface_hub import hf_hub_download

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network

        def forward(self, pixel_values, pixel_mask):
            outputs = self.model(pixel_values=pixel_values, pixel_mask=pixel_mask)
            return outputs.logits, outputs.pred_boxes

    if not (path := FOLDER / "model.onnx").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        for name in ("config.json", "preprocessor_config.json"):
            shutil.copyfile(hf_hub_download(DETR, name), FOLDER / name)
        dynamic = {
            "pixel_values": {0: "batch", 2: "height", 3: "width"},
            "pixel_mask": {0: "batch", 1: "height", 2: "width"},
        }
        names = {"input_names": list(dynamic), "output_names": ["logits", "pred_boxes"]}
        sample = torch.zeros(2, 3, 64, 96), torch.ones(2, 64, 96, dtype=torch.long)
        torch.onnx.export(Wrapped().eval(), sample, path, dynamic_axes=dynamic, dynamo=False, **names)
    return path


def detr():
    import matplotlib.cbook
    import sklearn.datasets
    import torch
    import transformers

    network = transformers.DetrForObjectDetection.from_pretrained(DETR).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    paths = [
        matplotlib.cbook.get_sample_data("grace_hopper.jpg", False),
        *sklearn.datasets.load_sample_images().filenames,
    ]
    count, errors = 0, np.zeros(2)
    for path, result in zip(paths, graphrt.predict(exported(network), paths, threshold=THRESHOLD), strict=True):
        picture = Image.open(path)
        with torch.no_grad():
            outputs = network(**processor(images=picture, return_tensors="pt"))
        (theirs,) = processor.post_process_object_detection(outputs, THRESHOLD, [picture.size[::-1]])
        order = theirs["scores"].argsort(descending=True)
        labels = [network.config.id2label[number] for number in theirs["labels"][order].tolist()]
        assert [box["label"] for box in result["boxes"]] == labels, (path, result, labels)
        for box, place in zip(result["boxes"], order, strict=True):
            gaps = (
                abs(box["score"] - theirs["scores"][place].item()),
                np.abs(theirs["boxes"][place].numpy() - box["xyxy"]).max(),
            )
            count, errors = count + 1, np.maximum(errors, gaps)
    print(f"DETR finds transformers' {count} objects, within {errors[0]:.1e} in score and {errors[1]:.1e} pixels.")
    assert count and errors[0] < 1e-3 and errors[1] < 0.1


for part in (precision, detr):
    if sys.argv[1:] in ([], [part.__name__]):
        part()
