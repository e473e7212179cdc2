"""Classify handwritten digits that the saved model has never seen, and differentiate it."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import graphrt

model = graphrt.load(Path(__file__).parents[1] / "programs" / "digits.grt")
data = load_digits()
images, labels = data.images[::5], data.target[::5]  # Held out by tools/build_programs.py.
predictions = model.run({"image": images})["probabilities"].argmax(axis=1)

print(model, end="\n\n")
for rows in images[:8].transpose(1, 0, 2):
    print("  ".join("".join(" .:*#"[int(pixel) // 4] for pixel in row) for row in rows))
print("".join(f"{f'-> {digit}':^10}" for digit in predictions[:8]), end="\n\n")
print("predictions:", *predictions[:30])
print("labels:     ", *labels[:30])
print(f"accuracy: {np.mean(predictions == labels):.1%} on {len(labels)} held-out samples")

chosen = {"logits": np.eye(10)[predictions[:1]]}
slope = graphrt.run_program_grad(model.program, {"image": images[:1]}, model.params, chosen, ["image"])["image"][0]
row, column = np.unravel_index(np.abs(slope).argmax(), slope.shape)
print(f"gradient: the first prediction depends most on the pixel in row {row}, column {column}")
