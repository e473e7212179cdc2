"""Teach ResNet-18 four new classes from a folder of pictures.

    python examples/finetune_pictures.py build/examples/pictures

The model comes from huggingface.co, and PyTorch exports it. The pictures are drawn here.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from finetuning import conclude, enter_folder, run
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageOps

# The distance of each corner from the centre, in turn.
SHAPES = {"circle": [0.8] * 40, "square": [1] * 4, "star": [1, 0.4] * 5, "triangle": [1] * 3}
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def export_resnet():
    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    shutil.copyfile(hf_hub_download("microsoft/resnet-18", "preprocessor_config.json"), "preprocessor_config.json")
    names = {"input_names": ["image"], "output_names": ["logits"]}
    dynamic = {"image": {0: "batch"}, "logits": {0: "batch"}}
    torch.onnx.export(
        network, (torch.zeros(1, 3, 224, 224),), "resnet.onnx", dynamic_axes=dynamic, dynamo=False, **names
    )


def drawn(shape, rng):
    """A light shape of any size, place and angle, on a dark and blotchy ground."""
    size = rng.integers(240, 320, 2)
    picture = Image.fromarray(rng.integers(0, 130, (6, 6, 3), "uint8")).resize(tuple(size), Image.Resampling.BICUBIC)
    radii = np.array(SHAPES[shape]) * rng.uniform(60, 100)
    corners = radii * np.exp(2j * np.pi * (np.arange(len(radii)) / len(radii) + rng.random()))
    x, y = size / 2 + rng.uniform(-25, 25, 2)
    ImageDraw.Draw(picture).polygon([(x + z.real, y + z.imag) for z in corners], tuple(rng.integers(120, 256, 3)))
    return picture


def main():
    enter_folder(__doc__)
    export_resnet()
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        Path("pictures", shape).mkdir(parents=True, exist_ok=True)
        for number in range(30):
            drawn(shape, rng).save(f"pictures/{shape}/{number}.jpg")

    run("graphrt finetune resnet.onnx --data pictures/ -o mine.onnx --epochs 3 --batch-size 16 --plot curves.png")
    drawn("star", rng).save("new.jpg")
    run("graphrt predict mine.onnx new.jpg")

    session, right = onnxruntime.InferenceSession("mine.onnx"), 0
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    for shape in [*SHAPES] * 25:
        middle = ImageOps.fit(drawn(shape, rng), (256, 256)).crop((16, 16, 240, 240))  # As the recipe says.
        pixels = (np.asarray(middle) / 255 - MEAN) / STD
        (logits,) = session.run(None, {"image": pixels.transpose(2, 0, 1)[None].astype("float32")})
        right += labels[logits.argmax()] == shape
    conclude(f"onnxruntime names {right} of 100 new pictures rightly.", right >= 90)


if __name__ == "__main__":
    main()
