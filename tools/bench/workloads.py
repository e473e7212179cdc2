"""What the benchmark runs, and where each model comes from. Models are kept in the user's cache folder."""

import os
import subprocess
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

MODELS = Path(os.environ.get("GRAPHRT_MODELS", Path.home() / ".cache" / "graphrt-models"))
RAPIDOCR = "rapidocr==3.10.0"


@dataclass(frozen=True)
class Workload:
    name: str
    fetch: Callable[[], Path | None]  # The model file, or None if this machine cannot have it.
    shape: tuple[int, ...]  # (batch, tokens) or (batch, channels, height, width).
    network: str = ""  # The same network in PyTorch: see `torch_network`.

    @property
    def title(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shape))}"

    def inputs(self) -> list[np.ndarray]:
        """An image, or the tokens, mask and segments of a BERT model."""
        rng = np.random.default_rng(0)
        if len(self.shape) == 2:
            tokens = rng.integers(1000, 20000, self.shape)
            return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
        return [rng.uniform(-1, 1, self.shape).astype(np.float32)]


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def rapidocr(name: str) -> Path:
    path = MODELS / "rapidocr" / name
    if not path.exists():
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", MODELS, RAPIDOCR], check=True)
        path.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(next(MODELS.glob("rapidocr-3.10.0-*.whl"))) as wheel:
            path.write_bytes(wheel.read(f"rapidocr/models/{name}"))
    return path


def corpus(name: str) -> Path | None:
    folder = os.environ.get("GRAPHRT_CORPUS")
    return Path(folder, "paddle", name, "inference.pdmodel") if folder else None


def picodet() -> Path | None:
    """Only Paddle 2 writes the legacy format, which OpenVINO reads."""
    folder, python = MODELS / "picodet", Path(".venv-paddle2/bin/python")
    if not folder.exists() and python.exists():
        draft = folder.with_suffix(".part")
        subprocess.run([python, Path(__file__).with_name("picodet.py"), draft / "inference"], check=True)
        draft.rename(folder)
    return folder / "inference.pdmodel" if folder.exists() else None


def torch_network(name: str) -> Any:
    """A PyTorch module in inference mode. ResNet-18 and MobileNetV2 have seeded random weights."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == "minilm":
        return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    if name == "resnet50":
        return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    configs = {
        "resnet18": transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
        "mobilenetv2": transformers.MobileNetV2Config(tf_padding=False),
    }
    configs[name].num_labels = 1000
    torch.manual_seed(0)
    network = transformers.AutoModelForImageClassification.from_config(configs[name])
    # Real statistics keep the activations away from denormal numbers, which would slow PyTorch down.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)  # The exporter would merge equal parameters.
            torch.nn.init.normal_(module.bias, std=0.1)
    with torch.no_grad():
        network.train()(torch.rand(4, 3, 224, 224) * 2 - 1)
    return network.eval()


def exported(name: str, fold: bool) -> Path:
    """An image network as ONNX. Without `fold` it keeps its batch norms, and so all of PyTorch's parameters."""
    path = MODELS / f"bench-{name}.onnx"
    if not path.exists():
        import torch

        MODELS.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(
            torch_network(name),
            (torch.zeros(1, 3, 224, 224),),
            path.with_suffix(".part"),
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
            do_constant_folding=fold,
            dynamo=False,
        )
        path.with_suffix(".part").rename(path)
    return path


INFERENCE = (
    Workload("MiniLM", minilm, (1, 16)),
    Workload("MiniLM", minilm, (8, 128)),
    Workload("ResNet-50", partial(exported, "resnet50", fold=True), (1, 3, 224, 224)),
    Workload("ResNet-50", partial(exported, "resnet50", fold=True), (8, 3, 224, 224)),
    Workload("PP-OCRv6 rec", partial(rapidocr, "PP-OCRv6_rec_small.onnx"), (1, 3, 48, 320)),
    Workload("PP-OCRv6 det", partial(rapidocr, "PP-OCRv6_det_small.onnx"), (1, 3, 640, 640)),
    Workload("PP-OCRv2 cls", partial(rapidocr, "ch_ppocr_mobile_v2.0_cls_mobile.onnx"), (1, 3, 48, 192)),
    Workload("PP-OCRv4 rec (Paddle)", partial(corpus, "ppocr_v4_rec_legacy"), (1, 3, 48, 320)),
    Workload("PP-OCRv3 det (Paddle)", partial(corpus, "ppocr_v3_det_legacy"), (1, 3, 640, 640)),
    Workload("PicoDet-like (Paddle)", picodet, (1, 3, 320, 320)),
)
TRAINING = (
    Workload("MiniLM", minilm, (8, 128), "minilm"),
    Workload("ResNet-18", partial(exported, "resnet18", fold=False), (8, 3, 224, 224), "resnet18"),
    Workload("MobileNetV2", partial(exported, "mobilenetv2", fold=False), (8, 3, 224, 224), "mobilenetv2"),
)
