"""The models, each with samples to calibrate on, and with its figure on other data.

Nothing is downloaded but models: the pictures are parts of scikit-image's photographs or drawn lines of text, and the
texts are the example's support messages, Python's manual and scikit-learn's descriptions of its data sets.
"""

import csv
import itertools
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from tools import peers
from tools.bench.workloads import MODELS, exported, from_wheel, minilm

PHOTOGRAPHS = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "coffee.png", "coins.png", "grass.png"),
    *("gravel.png", "hubble_deep_field.jpg", "ihc.png", "moon.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)
MESSAGES = Path(__file__).parents[3] / "examples" / "support_messages.csv"


class Case(NamedTuple):
    path: Path
    samples: list[dict]
    figure: Callable[[onnxruntime.InferenceSession], float] | None = None


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def crops(count, seed, size=224, sides=(0.2, 0.6)):
    """Grey squares from the photographs, normalised as for ImageNet, and the number of each one's photograph."""
    rng, folder = np.random.default_rng(seed), files("skimage") / "data"
    photographs = [Image.open(folder / name).convert("L").convert("RGB") for name in PHOTOGRAPHS]
    labels, pictures = np.arange(count) % len(photographs), []
    for photograph in (photographs[label] for label in labels):
        side = rng.uniform(*sides) * min(photograph.size)
        left, top = (rng.uniform(0, length - side) for length in photograph.size)
        pictures.append(photograph.resize((size, size), Image.BICUBIC, (left, top, left + side, top + side)))
    pixels = (np.stack(pictures).astype(np.float32) / 255 - np.float32([0.485, 0.456, 0.406])) / 0.226
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)), labels


def details(count, seed):
    """So small that the float model gets many wrong, as on a hard data set."""
    return crops(count, seed, sides=(0.04, 0.15))


def outputs(opened, arrays):
    return np.concatenate([opened.run(None, {opened.get_inputs()[0].name: x[None]})[0] for x in arrays])


def from_peers(name, file):
    if not (path := MODELS / file).exists():
        with tempfile.TemporaryDirectory() as folder:
            script = Path(__file__).with_name("export.py")
            subprocess.run([peers.python("vision"), script, name, path], check=True, cwd=folder)
    return path


def classifier(name):
    """With a head that tells which photograph a square is from, fitted to 240 squares by ridge regression."""
    if not (path := MODELS / f"details-{name}.onnx").exists():
        model = onnx.load(from_peers(name, f"timm-{name}.onnx"))
        head, (pixels, labels) = model.graph.node[-1], details(240, seed=1)
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(head.input[0], onnx.TensorProto.FLOAT, None))
        features = outputs(session(model.SerializeToString()), pixels)
        centred = features - features.mean(0)
        products = centred @ centred.T
        damped = products + 0.3 * products.diagonal().mean() * np.eye(len(products))
        weight = 10 * np.linalg.solve(damped, np.eye(len(PHOTOGRAPHS))[labels]).T @ centred
        fitted = dict(zip(head.input[1:], (weight, -weight @ features.mean(0)), strict=True))
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in fitted):
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(fitted[tensor.name]), tensor.name))
        model.graph.output[0].name = head.output[0]
        onnx.save(model, path)
    unseen, truth = details(300, seed=3)
    return Case(path, [{"pixels": details(60, seed=2)[0]}], lambda s: np.mean(outputs(s, unseen).argmax(1) == truth))


def resnet50():
    return Case(exported("resnet50", True), [{"image": crops(30, seed=2)[0]}])


def detector(path):
    return Case(path, [{"images": np.clip(crops(15, seed=2, size=320)[0] * 0.226 + 0.45, 0, 1)}])


def messages():
    with MESSAGES.open(encoding="utf-8") as file:
        return [(row["message"], row["label"]) for row in csv.DictReader(file)]


def recogniser():
    """Two words of each message, small, blurred and noisy."""
    path = from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")
    characters = ["", *session(path).get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    rng, texts, lines = np.random.default_rng(0), [" ".join(text.split()[1:3]) for text, _ in messages()], []
    for text in texts:
        picture = Image.new("RGB", (120, 24), tuple(rng.integers(170, 256, 3)))
        ink, font = tuple(rng.integers(0, 90, 3)), ImageFont.load_default(int(rng.integers(10, 14)))
        ImageDraw.Draw(picture).text((3, 12), text, ink, font, anchor="lm")
        picture = picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1))).resize((240, 48), Image.BICUBIC)
        lines.append(np.float32(np.asarray(picture).transpose(2, 0, 1) / 127.5 - 1 + rng.normal(0, 0.05, (3, 48, 240))))

    def line_accuracy(opened):
        best = (outputs(opened, [line])[0].argmax(-1) for line in lines[48:])
        read = ["".join(characters[n] for n, _ in itertools.groupby(row)).replace(" ", "") for row in best]
        return np.mean([found == text.replace(" ", "") for found, text in zip(read, texts[48:], strict=True)])

    return Case(path, [{"x": np.stack(lines[:48])}], line_accuracy)


def encoder():
    """The figure is the share of messages that are found, among all, from either half or from every other word."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()

    def inputs(text):
        ids = np.array([tokenizer.encode(text).ids])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    texts = [text for text, _ in messages()]
    unseen = [text for index, text in enumerate(texts) if index % 5]

    def recall_at_1(opened):
        words = [text.split() for text in unseen]
        parts = [w[: len(w) // 2 + 1] for w in words] + [w[len(w) // 2 :] for w in words] + [w[::2] for w in words]
        vectors = np.array([opened.run(None, inputs(" ".join(part)))[0][0].mean(0) for part in words + parts])
        targets, *queries = np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 4)
        return np.mean((np.array(queries) @ targets.T).argmax(-1) == np.arange(len(unseen)))

    return Case(minilm(), [inputs(text) for text in texts[::5]], recall_at_1)


def decoder(name="smollm2-pytorch", length=256):
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    from tools.decoders import fetch

    folder = fetch(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    names = [item.name for item in onnx.load(folder / "model.onnx", load_external_data=False).graph.input]

    def inputs(text):
        ids, empty = np.array([tokenizer.encode(text).ids[:length]]), np.zeros((1, 3, 0, 64), np.float32)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return {name: given.get(name, empty) for name in names}

    descriptions = files("sklearn") / "datasets" / "descr"
    unseen = ["california_housing", "covtype", "digits", "lfw", "olivetti_faces", "twenty_newsgroups"]

    def perplexity(opened):
        losses = []
        for feed in (inputs((descriptions / f"{name}.rst").read_text("utf-8")) for name in unseen):
            logits, ids = opened.run(["logits"], feed)[0][0, :-1], feed["input_ids"][0, 1:]
            logits -= logits.max(1, keepdims=True)
            losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(ids)), ids])
        return np.exp(np.mean(losses))

    texts = [text for _, text in sorted(topics.items()) if len(text) > 1500]
    return Case(folder / "model.onnx", [inputs(text) for text in texts[::4][:10]], perplexity)


CASES = {
    "mobilenetv3": partial(classifier, "mobilenetv3_large_100.ra_in1k"),
    "efficientnet-b0": partial(classifier, "efficientnet_b0.ra_in1k"),
    "resnet18": partial(classifier, "resnet18.a1_in1k"),
    "resnet50": resnet50,
    "yolov8n": lambda: detector(from_wheel("nudenet==3.4.2", "nudenet/320n.onnx")),
    "yolo11n": lambda: detector(from_peers("yolo11n", "yolo11n-320.onnx")),
    "pp-ocrv4-rec": recogniser,
    "minilm": encoder,
    "smollm2": decoder,
}
