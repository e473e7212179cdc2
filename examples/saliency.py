"""Draw which pixels a PP-OCR recogniser relies on for each character that it reads.

    python examples/saliency.py ch_PP-OCRv4_rec_infer/ saliency.png --text graphrt

Each row of the picture is one character. Red is the squared gradient of its score with respect to the pixels.
"""

import argparse

import numpy as np
from PIL import Image
from text_lines import BLANK, as_inputs, decode, logits_name, printed

import graphrt

COPIES = 8  # One gradient is speckled, so it is averaged over noisy copies of the picture.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a PP-OCR recognition model")
    parser.add_argument("destination", help="the picture to write")
    parser.add_argument("--text", default="graphrt")
    args = parser.parse_args()

    model, picture = graphrt.load(args.model), printed(args.text)
    ((name, pixels),) = as_inputs(model, [picture]).items()
    logits = logits_name(model)
    scores = model.run({name: pixels}, fetch=[logits])[logits][0]
    noisy = pixels + np.random.default_rng(0).normal(0, 0.1, (COPIES, *pixels.shape[1:]))

    rows = [picture]
    for column, found in decode(scores):
        cotangent = np.zeros((COPIES, *scores.shape), "float32")
        cotangent[:, column, found], cotangent[:, column, BLANK] = 1, -1  # This character, against none.
        gradients = graphrt.run_program_grad(model.program, {name: noisy}, model.params, {logits: cotangent}, [name])
        heat = np.square(gradients[name]).mean(axis=(0, 1))
        strength = np.clip(heat / np.percentile(heat, 99.5), 0, 1)[..., None]
        faded = 255 - (255 - np.asarray(picture)) * 0.3
        rows.append((faded + (np.array([220, 0, 0]) - faded) * strength).astype("uint8"))

    Image.fromarray(np.vstack(rows).repeat(2, axis=0).repeat(2, axis=1)).save(args.destination)
    print(f"Wrote {args.destination}: the text, then a row for each of the {len(rows) - 1} characters read.")


if __name__ == "__main__":
    main()
