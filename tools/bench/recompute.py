"""The working memory and the time of a training step, without and with recomputation.

usage: python -m tools.bench recompute MODEL DIMS      where DIMS, such as 8,3,224,224, is the shape of each input
"""

import statistics
import sys
import time

import jax.numpy as jnp
import numpy as np
import optax

import graphrt
from graphrt.runtime.plan import seed_data
from graphrt.training.state import initial
from graphrt.training.step import Step


def loss(outputs, targets):
    return sum(jnp.mean(output**2) for output in outputs.values())


def measure(model, inputs, recompute):
    """Megabytes by XLA's account, without the weights and the optimiser's state; and the median seconds."""
    step = Step(model.program, model._options, loss, optax.adam(1e-6), frozenset(), recompute)
    device, trained = step.options.device, {name: model.params[name] for name in model.trainable}
    state = initial(trained, {}, step.optimizer, seed_data(0), device)
    fixed = device.place({name: value for name, value in model.params.items() if name not in trained})
    plan, inputs, targets = step.arguments((inputs, None))
    executable, seconds = step.compile(state, fixed, plan, inputs, targets), []
    for _ in range(5):
        start = time.perf_counter()
        state, figures, _ = executable(state, fixed, inputs, targets)
        figures["loss"].block_until_ready()
        seconds.append(time.perf_counter() - start)
    return executable.memory_analysis().temp_size_in_bytes / 1e6, statistics.median(seconds)


def main(path, dims):
    model, shape = graphrt.load(path), [int(size) for size in dims.split(",")]
    inputs = {name: np.ones(shape, type_.dtype) for name, type_ in model.program.inputs}
    for recompute in (False, True):
        megabytes, seconds = measure(model, inputs, recompute)
        print(f"recompute={recompute}: {megabytes:.0f} MB, {seconds:.2f} s a step")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
