"""Teach DETR three new classes, from data in COCO's format.

    python examples/finetune_detr.py build/examples/detr

The model comes from huggingface.co, and PyTorch exports it for pictures of 320 by 320. The pictures are drawn here.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from detecting import as_coco, map50_on_new_pictures, saved, stretched
from finetuning import conclude, enter_folder, run
from huggingface_hub import hf_hub_download

SOURCE, SIDE = "facebook/detr-resnet-50", 320


class Exported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained(SOURCE)

    def forward(self, pixel_values):
        outputs = self.model(pixel_values=pixel_values)
        return outputs.logits, outputs.pred_boxes


def export_detr():
    names = {"input_names": ["pixel_values"], "output_names": ["logits", "pred_boxes"]}
    dynamic = {name: {0: "batch"} for listed in names.values() for name in listed}
    sample = (torch.zeros(2, 3, SIDE, SIDE),)
    torch.onnx.export(Exported().eval(), sample, "detr.onnx", dynamic_axes=dynamic, dynamo=False, **names)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(SOURCE, name), name)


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
