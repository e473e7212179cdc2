"""Commands whose checkpoints, after one epoch, lie in tests/data/releases. Each function writes the model and the data.

`other` changes one example. The files must keep their very bytes, so pictures are BMP, which no library compresses.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import graphrt


def _save(b, path="m.grt", **metadata):
    program, rng = b.build(), np.random.default_rng(0)
    params = {name: rng.normal(0, 0.3, type_.shape).astype("float32") for name, type_, _ in program.params}
    graphrt.Model(program.with_metadata(metadata) if metadata else program, params).save(path)


def _layer(b, x, width, classes):
    product = b.op("matmul", x, b.param("w", [width, classes], "float32"))
    return b.op("add", product, b.param("bias", [classes], "float32"))


def _picture_model(classes, **metadata):
    b = graphrt.Builder()
    maps = b.op("conv", b.input("x", ["n", 3, 6, 6], "float32"), b.param("conv", [4, 3, 3, 3], "float32"))
    b.output("y", _layer(b, b.op("reduce_mean", b.op("relu", maps), [2, 3]), 4, classes))
    _save(b, **metadata)


def _picture(path, seed, channel):
    pixels = np.random.default_rng(seed).integers(0, 128, (9, 11, 3), "uint8")
    pixels[..., channel] += 127
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def _encoder():
    b = graphrt.Builder()
    rows = b.op("gather", b.param("table", [10, 6], "float32"), b.input("input_ids", ["n", "t"], "int64"))
    b.input("attention_mask", ["n", "t"], "int64")
    b.output("states", b.op("tanh", b.op("matmul", rows, b.param("mix", [6, 6], "float32"))))
    _save(b)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate("?abcdefghi")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")


def _texts(other):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefgh"), 3)) for _ in range(14)]
    return [*texts, *texts[:5], "i" if other else "a"]


def prices(other=False):
    """Arrays with copies, and targets far from 1."""
    b = graphrt.Builder()
    b.output("y", _layer(b, b.input("x", ["n", 3], "float32"), 3, 1))
    _save(b, "m.onnx")
    x = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")[np.r_[:20, :10]]
    np.savez("data.npz", x=x, price=x @ np.float32([300, -200, 100]) + (1010 if other else 1000))
    return "m.onnx --data data.npz --learning-rate 0.1"


def crops(other=False):
    """Cropped pictures with copies. The model has one of their classes, and another in capitals."""
    _picture_model(4, labels=json.dumps(["x", "RED", "blue", "y"]))
    Path("preprocessor_config.json").write_text(
        json.dumps({"size": {"shortest_edge": 6}, "crop_pct": 0.7, "image_mean": [0.4] * 3, "image_std": [0.3] * 3})
    )
    for channel, name in enumerate(("red", "green", "blue")):
        for number in range(10):
            _picture(f"data/{name}/{number}.bmp", number % 7 + (other and number == 9), channel)
    return "m.grt --data data --flip --learning-rate 0.03"


def score(other=False):
    """A single score that got two classes, labels with ";", timm's settings unread, and a held-out copy."""
    _picture_model(1)
    settings = {"input_size": [3, 6, 6], "mean": [0.5] * 3, "std": [0.2] * 3, "crop_pct": 0.8}
    Path("config.json").write_text(json.dumps({"architecture": "net", "pretrained_cfg": settings}))
    for number in range(16):
        _picture(f"{number}.bmp", number + (other and number == 15), number % 2)
    for table, numbers in (("train.csv", range(12)), ("test.csv", range(11, 16))):
        Path(table).write_text("path,label\n" + "".join(f"{n}.bmp,{('a;b', 'c')[n % 2]}\n" for n in numbers))
    return "m.grt --data train.csv --validation test.csv --learning-rate 0.03"


def lines(other=False, letters="ab"):
    b, (one, two) = graphrt.Builder(), letters
    columns = b.op("transpose", b.op("reduce_mean", b.input("x", ["n", 3, 4, "w"], "float32"), [2]), perm=(0, 2, 1))
    b.output("p", b.op("softmax", _layer(b, columns, 3, 4)))
    _save(b, character="\n".join(letters))
    texts = [one, two, letters] * 3 + [two if other else one]
    for number in range(10):
        _picture(f"{number}.bmp", number, number % 3)
    Path("lines.txt").write_text("".join(f"{number}.bmp\t{text}\n" for number, text in enumerate(texts)), "utf-8")
    return "m.grt --data lines.txt --size 4,6 --learning-rate 0.03"


def lengths(other=False):
    """Texts with copies, and targets far from 1."""
    _encoder()
    Path("data.csv").write_text("text,label\n" + "".join(f"{t},{500 + 90 * t.count('a')}\n" for t in _texts(other)))
    return "m.grt --data data.csv --task regression --learning-rate 0.03"


def pairs(other=False):
    """With LoRA, and with sentence-transformers' pooling unread."""
    _encoder()
    Path("1_Pooling").mkdir(exist_ok=True)
    Path("1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    Path("data.csv").write_text("query,answer\n" + "".join(f"{text},{text[::-1]} b\n" for text in _texts(other)))
    return "m.grt --data data.csv --task contrastive --lora 1 --learning-rate 0.03"
