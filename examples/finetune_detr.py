"""Teach DETR three new classes, from data in COCO's format.

    python examples/finetune_detr.py build/examples/detr

The model comes from huggingface.co, and PyTorch exports it for pictures of 320 by 320. The pictures are drawn here.
"""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
from detecting import as_coco, map50_on_new_pictures, saved, stretched
from finetuning import conclude, enter_folder, run

SIDE, HERE = 320, Path(__file__).resolve().parent


def export_detr():
    """timm needs torchvision, which gets an environment of its own."""
    python = runpy.run_path(str(HERE.parent / "tools/peers.py"))["python"]("vision")
    subprocess.run([python, HERE / "export_detr.py", ".", str(SIDE)], check=True)


def main():
    enter_folder(__doc__)
    export_detr()
    Path("shapes.json").write_text(json.dumps(as_coco(saved("images"))))

    run("graphrt finetune detr.onnx --data shapes.json -o mine.onnx --plot curves.png")

    session = onnxruntime.InferenceSession("mine.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["labels"])

    def detect(picture):
        (logits,), (boxes,) = session.run(None, {"pixel_values": stretched(picture, SIDE, SIDE)})
        scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]) * (picture.size * 2)
        return zip([names[best] for best in scores.argmax(1)], scores.max(1), corners, strict=True)

    figure = map50_on_new_pictures(detect)
    conclude(f"onnxruntime reaches an mAP50 of {figure:.3f} on new pictures.", figure >= 0.5)


if __name__ == "__main__":
    main()
