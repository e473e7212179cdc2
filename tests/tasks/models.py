"""Small models whose answers are known, and data for them."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import graphrt
from graphrt.tasks.recipe import Picture, Recipe, with_recipe

WORDS = ["?", "good", "bad", "film", "<end>"]
VECTORS = np.float32([[0, 0], [0, 3], [3, 0], [1, 1], [9, -9]])


def linear_on_colours(weights, bias=None, ending=None, batch="n", **metadata):
    """A layer on the mean red, green and blue of a picture."""
    weights, b = np.float32(weights), graphrt.Builder()
    means = b.op("reduce_mean", b.input("x", [batch, 3, 4, 4], "float32"), [2, 3])
    scores = b.op(
        "add", b.op("matmul", means, b.param("w", weights.shape, "float32")), b.param("b", weights.shape[1:], "float32")
    )
    b.output("y", b.op(ending, scores) if ending else scores)
    return graphrt.Model(
        b.build().with_metadata(metadata), {"w": weights, "b": np.float32(bias or [0] * weights.shape[1])}
    )


def colour_classifier(classes=("red", "green", "blue"), **options):
    model = linear_on_colours(4 * np.eye(3), **options)
    model.metadata = with_recipe(
        {}, Recipe("classification", "y", classes=classes, picture=Picture(mean=(0,), std=(1,)))
    )
    return model


def save_colour(path, colour):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), colour if isinstance(colour, str) else tuple(map(int, colour))).save(path)
    return str(path)


def save_encoder(path="model.onnx", **files):
    """Its state for each token is that word's vector. `files` go beside it, as NAME.json."""
    b = graphrt.Builder()
    b.output(
        "states", b.op("gather", b.param("table", VECTORS.shape, "float32"), b.input("input_ids", ["n", "t"], "int64"))
    )
    b.input("attention_mask", ["n", "t"], "int64")
    graphrt.Model(b.build(), {"table": VECTORS}).save(path)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    for name, content in files.items():
        (file := Path(f"{name}.json")).parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(content))
