"""Read a line of text with a PP-OCR recogniser, without Paddle.

    python examples/read_text.py ch_PP-OCRv4_rec_infer/ --text "Invoice 2041: total due"
    python examples/read_text.py ch_PP-OCRv4_rec_infer/ --image line.png --dictionary ppocr_keys_v1.txt

The model's files do not say which character each class is. Give the dictionary that it was trained with. Without one,
the classes of the ASCII letters, digits and common marks are found by having the model read them.
"""

import argparse
import string
from pathlib import Path

from PIL import Image, ImageOps
from text_lines import HEIGHT, as_inputs, decode, printed

import graphrt

PRIMER = [string.digits, string.ascii_lowercase, string.ascii_uppercase, "a, b. c: d! e? f-g/h (i) 5% $6 #7 @j+k=m"]


def classes_in(model, pictures):
    """The classes in each picture. They go in one batch, since each new input shape is compiled."""
    size = max(picture.width for picture in pictures), HEIGHT
    padded = [ImageOps.pad(picture, size, color="white", centering=(0, 0)) for picture in pictures]
    (probabilities,) = model.run(as_inputs(model, padded)).values()
    return [[found for _, found in decode(line)] for line in probabilities]


def learn_characters(model):
    """The character of each class, from the lines of PRIMER in which the model sees the right number of them."""
    space = model.program.outputs[0].type.shape[-1] - 1
    characters = {space: " "}
    for line, seen in zip(PRIMER, classes_in(model, [printed(line) for line in PRIMER]), strict=True):
        classes = [found for found in seen if found != space]
        if len(classes) == len(shown := line.replace(" ", "")):
            characters = dict(zip(classes, shown, strict=True)) | characters
    return characters


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder of a PP-OCR recognition model")
    parser.add_argument("--text", default="Hello, graphrt 2041", help="a line to draw and then read")
    parser.add_argument("--image", help="a picture of one line, to read instead")
    parser.add_argument("--dictionary", type=Path, help="one character per line")
    args = parser.parse_args()

    model = graphrt.load(args.model)
    if args.dictionary:  # Class 0 is the blank, and the last is the space.
        characters = dict(enumerate([*args.dictionary.read_text("utf-8-sig").splitlines(), " "], start=1))
    else:
        characters = learn_characters(model)
    picture = Image.open(args.image).convert("RGB") if args.image else printed(args.text)
    picture = picture.resize((max(HEIGHT, round(picture.width * HEIGHT / picture.height)), HEIGHT))
    print("".join(characters.get(found, "\N{REPLACEMENT CHARACTER}") for found in classes_in(model, [picture])[0]))


if __name__ == "__main__":
    main()
