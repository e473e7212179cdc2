"""What the OCR examples share: pictures of text, and a PP-OCR recogniser's input and output."""

import itertools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

HEIGHT = 48
BLANK = 0  # The class that a recogniser gives between characters.


def printed(text):
    """`text` in plain black on white."""
    font = ImageFont.load_default(36)
    picture = Image.new("RGB", (int(font.getlength(text)) + 16, HEIGHT), "white")
    ImageDraw.Draw(picture).text((8, HEIGHT / 2), text, "black", font, anchor="lm")
    return picture


def as_inputs(model, pictures):
    """RGB pictures of one size as PP-OCR takes them: blue first, channels first, and from -1 to 1."""
    pixels = np.stack(pictures)[..., ::-1].transpose(0, 3, 1, 2)
    return {model.program.inputs[0].name: pixels.astype("float32") / 127.5 - 1}


def logits_name(model):
    """The value that goes into the final softmax: [batch, columns, classes]."""
    return next(op.inputs[0] for op in reversed(model.program.ops) if op.kind == "softmax")


def decode(logits):
    """The (column, class) of each character in one line: the best classes, without repeats and blanks."""
    runs = itertools.groupby(enumerate(logits.argmax(-1).tolist()), key=lambda pair: pair[1])
    return [next(columns) for best, columns in runs if best != BLANK]
