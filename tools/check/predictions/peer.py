"""Export a model with its library's own files, and record what that library makes of raw items: peer.py CASE FOLDER."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from PIL import Image
from sklearn.datasets import load_sample_images

PROCESSORS = "ViT DeiT Beit CLIP Siglip Bit ConvNext Levit PoolFormer MobileViT MobileNetV2 EfficientNet Segformer Detr"
SIZES = {"MobileViT": {"size": {"shortest_edge": 288}}}  # As in its checkpoints. The default is smaller than its crop.
TIMM = {
    "timm": {"input_size": (3, 224, 224), "crop_pct": 0.95, "interpolation": "bicubic"},
    "timm-squash": {"input_size": (3, 256, 256), "crop_pct": 0.9, "crop_mode": "squash", "interpolation": "bilinear"},
    "timm-wide": {"input_size": (3, 128, 192), "crop_pct": 0.875, "interpolation": "bicubic"},
}


def pictures(folder, count):
    """Parts of scikit-learn's two photographs, of many sizes and proportions, as JPEG and PNG, some of them grey."""
    rng, photographs = np.random.default_rng(0), load_sample_images().images
    for number in range(count):
        (top, left), (height, width) = rng.integers(0, 100, 2), rng.integers(150, (327, 540))
        picture = Image.fromarray(photographs[number % 2][top : top + height, left : left + width])
        picture = picture.resize((width * 3, height * 3)) if number % 3 == 0 else picture
        picture = picture.rotate(90, expand=True) if number % 4 == 1 else picture
        (picture.convert("L") if number % 7 == 6 else picture).save(
            path := folder / f"{number}.{'png' if number % 5 == 4 else 'jpg'}"
        )
        yield str(path)


def texts():
    with (Path(__file__).parents[3] / "examples/support_messages.csv").open(encoding="utf-8") as file:
        messages = [row["message"] for row in csv.DictReader(file)]
    return [*messages[:40], " ".join(messages), "Ça coûte 5 €, 很好 🙂", "UPPER  case\nand [SEP] inside", "?"]


def export(network, folder, inputs, output):
    axes = {name: {0: "batch", 1: "tokens"} if value.ndim == 2 else {0: "batch"} for name, value in inputs.items()}

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *values):
            result = self.network(**dict(zip(inputs, values, strict=True)))
            return result if torch.is_tensor(result) else result[output]

    names = {"input_names": list(inputs), "output_names": [output]}
    axes[output] = {0: "batch", 1: "tokens"} if output == "last_hidden_state" else {0: "batch"}
    torch.onnx.export(
        ByPosition().eval(), tuple(inputs.values()), folder / "model.onnx", dynamic_axes=axes, dynamo=False, **names
    )


def copy_settings(repository, folder):
    source = Path(snapshot_download(repository, allow_patterns=["*.json"]))
    for file in source.rglob("*.json"):
        (target := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)


def resnet18(folder):
    import timm

    network = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    shutil.copyfile(hf_hub_download("timm/resnet18.a1_in1k", "config.json"), folder / "config.json")
    export(network, folder, {"x": torch.zeros(2, 3, 224, 224)}, "logits")
    for path in pictures(folder, 24):
        chances = network(transform(Image.open(path).convert("RGB"))[None])[0].softmax(0)
        yield {"item": path, "label": str(int(chances.argmax())), "score": float(chances.max())}


def vit(folder):
    import transformers

    pipeline = transformers.pipeline("image-classification", repository := "google/vit-base-patch16-224")
    copy_settings(repository, folder)
    export(pipeline.model, folder, {"pixel_values": torch.zeros(2, 3, 224, 224)}, "logits")
    return ({"item": path} | pipeline(path)[0] for path in pictures(folder, 8))


def sst2(folder):
    import transformers

    pipeline = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    pipeline.tokenizer.save_pretrained(folder)
    pipeline.model.config.save_pretrained(folder)
    sample = pipeline.tokenizer(["a", "b c"], padding=True, return_tensors="pt")
    export(pipeline.model, folder, {name: sample[name] for name in ("input_ids", "attention_mask")}, "logits")
    return ({"item": text} | pipeline(text, truncation=True)[0] for text in texts())


def minilm(folder):
    from sentence_transformers import SentenceTransformer

    network = SentenceTransformer(repository := "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    copy_settings(repository, folder)
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "model.onnx")
    return (
        {"item": text, "embedding": vector.tolist()}
        for text, vector in zip(texts(), network.encode(texts()), strict=True)
    )


def pixels(folder):
    import timm
    import transformers
    from ultralytics.data.augment import LetterBox, classify_transforms

    items = list(pictures(folder, 7))

    def recorded(name, transform, metadata=None):
        (folder / name).mkdir(exist_ok=True)
        np.savez(
            folder / name / "pixels.npz", *(np.asarray(transform(Image.open(item).convert("RGB"))) for item in items)
        )
        return {"name": name, "items": items, "metadata": metadata or {}}

    for name in PROCESSORS.split():
        (processor := getattr(transformers, f"{name}ImageProcessorPil")(**SIZES.get(name, {}))).save_pretrained(
            folder / name
        )
        yield recorded(name, lambda picture, processor=processor: processor(picture)["pixel_values"][0])
    for name, settings in TIMM.items():
        yield recorded(name, timm.data.create_transform(**settings))
        (folder / name / "config.json").write_text(json.dumps({"pretrained_cfg": settings}), "utf-8")
    yield recorded("classify", classify_transforms(224), {"task": "classify", "imgsz": "[224, 224]"})
    letterbox, metadata = LetterBox((320, 320)), {"task": "detect", "imgsz": "[320, 320]"}
    yield recorded("detect", lambda picture: letterbox(image=np.asarray(picture)).transpose(2, 0, 1) / 255, metadata)


if __name__ == "__main__":
    case, folder = sys.argv[1], Path(sys.argv[2]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        (folder / "expected.json").write_text(json.dumps(list(globals()[case](folder))), "utf-8")
