"""The real models that `make check CHECK=models` checks, and the inputs that each one gets."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from tools.bench.workloads import MODELS, minilm, rapidocr

Inputs = list[np.ndarray]  # In the model's order.


@dataclass(frozen=True)
class Case:
    name: str
    fetch: Callable[[], Path]
    inputs: list[Callable[[np.random.Generator], Inputs]]
    single_weights: int = 0  # How many of its weights are one number, such as the bias of one channel.


def image(*shape: int) -> Callable[[np.random.Generator], Inputs]:
    return lambda rng: [rng.uniform(-1, 1, shape).astype(np.float32)]


def page(batch: int, height: int, width: int) -> Callable[[np.random.Generator], Inputs]:
    """Lines of printed letters. On noise, a text detector's output would be 0 everywhere."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        picture = Image.new("RGB", (width, height), "white")
        for top in range(0, height, 48):
            line = "".join(rng.choice(list(string.ascii_letters), 12))
            ImageDraw.Draw(picture).text((4, top + 6), line, "black", font_size=30)
        return np.moveaxis(np.asarray(picture), 2, 0) / 127.5 - 1 + rng.normal(0, 0.02, (3, height, width))

    return lambda rng: [np.array([draw(rng) for _ in range(batch)], np.float32)]


def sentences(batch: int, length: int) -> Callable[[np.random.Generator], Inputs]:
    """Tokens, mask and segments. Every sentence but the first is padded."""

    def make(rng: np.random.Generator) -> Inputs:
        lengths = np.array([length, *rng.integers(1, length + 1, batch - 1)])
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        return [rng.integers(1000, 20000, mask.shape) * mask, mask, np.zeros_like(mask)]

    return make


def continuation(batch: int, old: int, new: int) -> Callable[[np.random.Generator], Inputs]:
    return lambda rng: [
        rng.integers(0, 50000, (batch, new)),
        np.ones((batch, old + new), np.int64),
        rng.normal(0, 0.5, (6, 2, batch, 12, old, 64)).astype(np.float32),
    ]


def phonemes(length: int) -> Callable[[np.random.Generator], Inputs]:
    """Phonemes, their count, and the scales of the noise, the length and the durations' noise."""
    return lambda rng: [rng.integers(3, 60, (1, length)), np.array([length]), np.array([0, 1, 0], np.float32)]


def hub(repository: str, file: str) -> Callable[[], Path]:
    return lambda: Path(hf_hub_download(repository, file))


def exported(name: str, dynamo: bool) -> Path:
    folder = MODELS / f"{name}-{'dynamo' if dynamo else 'torchscript'}"
    if not folder.exists():
        from tools.check.models.exports import export  # PyTorch takes seconds to import.

        export(name, dynamo, folder)
    return folder / "model.onnx"


def fused_minilm() -> Path:
    """MiniLM after onnxruntime's transformer optimiser, which writes com.microsoft ops."""
    path = MODELS / "minilm-optimised.onnx"
    if not path.exists():
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(str(minilm()), "bert", opt_level=0).model
        assert {"Attention", "BiasGelu", "SkipLayerNormalization"} <= {node.op_type for node in model.graph.node}
        MODELS.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


_EXPORTS = {
    "resnet50": [image(1, 3, 224, 224), image(2, 3, 161, 200)],
    "vit": [image(1, 3, 224, 224), image(3, 3, 224, 224)],
    "whisper": [image(1, 80, 3000), image(2, 80, 3000)],
    "distilgpt2": [continuation(2, 11, 1), continuation(1, 0, 7)],
}
_SENTENCES = [sentences(1, 16), sentences(3, 37)]

QUANTIZED = Case("minilm-quantized", hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), _SENTENCES)
# The length of its audio depends on computed data.
PIPER = Case(
    "piper",
    hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    [phonemes(12), phonemes(31)],
)
PLAIN = [
    Case("minilm", minilm, [*_SENTENCES, sentences(1, 1), sentences(8, 128), sentences(2, 512)]),
    Case("minilm-fused", fused_minilm, _SENTENCES),
    Case("ocr-det", partial(rapidocr, "PP-OCRv6_det_small.onnx"), [page(2, 96, 224), page(1, 320, 320)], 1),
    Case("ocr-rec", partial(rapidocr, "PP-OCRv6_rec_small.onnx"), [page(1, 48, 320), page(3, 48, 173)]),
    Case("ocr-cls", partial(rapidocr, "ch_ppocr_mobile_v2.0_cls_mobile.onnx"), [page(1, 48, 192), page(4, 48, 100)]),
    *(
        Case(f"{name}-{exporter}", partial(exported, name, exporter == "dynamo"), inputs)
        for name, inputs in _EXPORTS.items()
        for exporter in ("torchscript", "dynamo")
    ),
]
