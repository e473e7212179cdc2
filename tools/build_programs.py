"""Rebuild the saved programs in programs/, or in the folder given."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import graphrt


def add_and_cast() -> graphrt.Model:
    """y = float16(x + w), with one w per channel."""
    b = graphrt.Builder()
    x, w = b.input("x", ["batch", 3, "length"], "float32"), b.param("w", [3], "float32")
    b.output("y", b.op("cast", b.op("add", x, w, axis=1), dtype="float16"), ["batch", 3, "length"], "float16")
    return graphrt.Model(b.build(), {"w": [1, 2, 3]})


def square_root() -> graphrt.Model:
    """Newton's method, in a loop that runs until it has converged."""
    body = graphrt.Builder()
    _, _, guess, x = (body.input(name) for name in ("step", "going", "guess", "x"))
    better = body.op("affine", body.op("add", guess, body.op("div", x, guess)), scale=0.5)
    change = body.op("abs", body.op("div", body.op("sub", better, guess), better))
    body.output("going", body.op("reduce_any", body.op("greater", change, 1e-12)))
    body.output("guess", better)

    b = graphrt.Builder()
    x = b.input("x", ["n"], "float64")
    b.output("root", b.op("loop", 100, True, x, x, body=body.build(), carried=1), ["n"], "float64")
    return graphrt.Model(b.build())


def digits_program() -> graphrt.Program:
    """A small convolutional network over 8x8 images, whose pixels go from 0 to 16."""
    b = graphrt.Builder()
    x = b.op("unsqueeze", b.op("affine", b.input("image", ["batch", 8, 8], "float32"), scale=1 / 16), [1])
    for name, shape in [("conv1", [16, 1, 3, 3]), ("conv2", [32, 16, 3, 3])]:
        b.origin = name
        weights = b.param(f"{name}.weight", shape, "float32"), b.param(f"{name}.bias", shape[:1], "float32")
        x = b.op("relu", b.op("conv", x, *weights, pads=[1, 1, 1, 1]))
        x = b.op("max_pool", x, kernel=[2, 2], strides=[2, 2])
    b.origin = "head"
    x = b.op("matmul", b.op("flatten", x, start=1, name="features"), b.param("head.weight", [128, 10], "float32"))
    logits = b.op("add", x, b.param("head.bias", [10], "float32"), name="logits")
    b.output("probabilities", b.op("softmax", logits), ["batch", 10], "float32")
    return b.build()


def digits() -> graphrt.Model:
    """Trained by SGD with momentum on graphrt's gradients. Every fifth sample is held out, for the demo."""
    program, data, rng = digits_program(), load_digits(), np.random.default_rng(0)
    params = {name: rng.normal(0, 0.1, type_.shape).astype(np.float32) for name, type_, _ in program.params}
    velocity = dict.fromkeys(params, 0.0)
    training = np.flatnonzero(np.arange(len(data.target)) % 5)
    for step in range(2000):
        batch = rng.choice(training, 32)
        inputs = {"image": data.images[batch]}
        probabilities = graphrt.run_program(program, inputs, params)["probabilities"]
        cross_entropy_slope = (probabilities - np.eye(10)[data.target[batch]]) / len(batch)
        gradients = graphrt.run_program_grad(program, inputs, params, {"logits": cross_entropy_slope}, list(params))
        for name, gradient in gradients.items():
            velocity[name] = 0.9 * velocity[name] + gradient
            params[name] -= 0.05 * (1 - step / 2000) * velocity[name]
    return graphrt.Model(program, params)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1] / "programs")
    for build in (add_and_cast, square_root, digits):
        build().save(folder / f"{build.__name__}.grt")
        print(folder / f"{build.__name__}.grt")
