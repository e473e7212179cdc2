"""Export DETR into a folder, with its settings beside it. This needs transformers, and timm for DETR's backbone.

    python examples/export_detr.py FOLDER [SIDE]

With SIDE, the model takes square pictures of that size. Otherwise it takes any, with a mask of their pixels.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

SOURCE = "facebook/detr-resnet-50"


class Exported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained(SOURCE)

    def forward(self, pixel_values, pixel_mask=None):
        outputs = self.model(pixel_values=pixel_values, pixel_mask=pixel_mask)
        return outputs.logits, outputs.pred_boxes


def export(folder, side=None):
    if side:
        sample, dynamic = (torch.zeros(2, 3, int(side), int(side)),), {"pixel_values": {0: "batch"}}
    else:
        sample = torch.zeros(2, 3, 64, 96), torch.ones(2, 64, 96, dtype=torch.long)
        dynamic = {"pixel_values": {0: "batch", 2: "h", 3: "w"}, "pixel_mask": {0: "batch", 1: "h", 2: "w"}}
    names = {"input_names": list(dynamic), "output_names": ["logits", "pred_boxes"]}
    dynamic |= {name: {0: "batch"} for name in names["output_names"]}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(SOURCE, name), Path(folder, name))
    torch.onnx.export(Exported().eval(), sample, Path(folder, "detr.onnx"), dynamic_axes=dynamic, dynamo=False, **names)


if __name__ == "__main__":
    export(*sys.argv[1:])
