"""Teach a PP-OCR recogniser to read a meter's seven-segment display, and write it back in its own format.

    python examples/finetune_ocr.py ch_PP-OCRv4_rec_infer/ meter_rec/

The model is a Paddle folder or an ONNX file. The pictures are drawn here, so there is no data to download.
"""

import argparse

import numpy as np
import optax
from PIL import Image, ImageDraw, ImageFilter
from text_lines import BLANK, HEIGHT, as_inputs, decode, logits_name, printed

import graphrt

LENGTH, WIDTH = 4, 112
# Each segment's two ends, in a cell that is 1 wide and 2 high; and the segments that each digit lights.
SEGMENTS = dict(zip("abcdefg", ["0010", "1011", "1112", "0212", "0102", "0001", "0111"], strict=True))
LIT = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]


def display(digits, rng):
    """A slanted, blurred display. As on a real one, the segments that are off still show."""
    background, ink = rng.integers(150, 220, 3), rng.integers(0, 50, 3)
    ghost = background + (ink - background) * rng.uniform(0.25, 0.5)
    picture = Image.new("RGB", (WIDTH, HEIGHT), tuple(background))
    draw, slant, left = ImageDraw.Draw(picture), rng.uniform(0, 3), rng.uniform(8, 14)
    for place, digit in enumerate(digits):
        for name, corners in SEGMENTS.items():
            ends = np.array(list(corners), float).reshape(2, 2)
            ends += (ends[::-1] - ends) * 0.14  # A gap at each corner.
            points = [(left + 25 * place + 15 * x - slant * y, 7 + 17 * y) for x, y in ends]
            draw.line(points, tuple((ink if name in LIT[digit] else ghost).astype(int)), width=3)
    return picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1)))


def read(model, pictures):
    """The classes of the characters in each picture."""
    logits = logits_name(model)
    lines = model.run(as_inputs(model, pictures), fetch=[logits])[logits]
    return [[found for _, found in decode(line)] for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a PP-OCR recognition model")
    parser.add_argument("destination", help="where the fine-tuned copy goes")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    model = graphrt.load(args.model)
    # Reading the digits in print shows which classes they are, whatever the model's dictionary.
    classes = np.array(read(model, [printed("0123456789")])[0])
    if len(set(classes)) != 10:
        raise SystemExit(f"{args.model} does not read ten printed digits. Give a PP-OCR recognition model.")

    def examples(seed, count):
        rng = np.random.default_rng(seed)
        readings = rng.integers(0, 10, (count, LENGTH))
        return [display(digits, rng) for digits in readings], classes[readings]

    def batch(step):
        pictures, labels = examples(1 + step, 8)
        return as_inputs(model, pictures), labels

    def ctc(outputs, labels):
        logits = outputs[logits_name(model)]
        no_padding = np.zeros(logits.shape[:2]), np.zeros(labels.shape)
        return optax.ctc_loss(logits, no_padding[0], labels, no_padding[1], blank_id=BLANK).mean()

    def report(when, model):
        pictures, labels = examples(0, 100)
        right = sum(found == wanted for found, wanted in zip(read(model, pictures), labels.tolist(), strict=True))
        print(f"{when}: {right} of {len(labels)} held-out displays read right")

    report("Before", model)
    rate = optax.warmup_cosine_decay_schedule(0, 1e-4, args.steps // 10, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    trained = graphrt.train(model, ctc, batch, optimizer, steps=args.steps, fetch=[logits_name(model)])
    graphrt.export_weights(trained.params, args.model, args.destination)
    report("After", graphrt.load(args.destination))


if __name__ == "__main__":
    main()
