"""A training run that sends itself SIGKILL before a given step: `python -m tests.training.killable FILE STEP`."""

import os
import signal
import sys

import jax
import optax

import graphrt
from tests.training.models import line_batch, linear, squared_error

STEPS = 12


def run(batches, **options):
    """Every part of the state matters here: Adam's moments, the schedule's count, and two random keys."""

    def loss(outputs, targets, extra, key):
        return squared_error(outputs, targets * extra["gain"] + jax.random.normal(key, targets.shape))

    noise = optax.add_noise(0.1, 0.5, jax.random.key(1))
    optimizer = optax.chain(noise, optax.adamw(optax.cosine_decay_schedule(0.1, STEPS)))
    options = {"steps": STEPS, "extra": {"gain": 1.0}, "checkpoint_every": 3, "progress": False} | options
    return graphrt.train(linear(), loss, batches, optimizer, **options)


def batch_of(step):
    return line_batch(step % 5)


def fatal(batches, last):
    def batch(step):
        if step == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return batches(step)

    return batch


if __name__ == "__main__":
    run(fatal(batch_of, int(sys.argv[2])), checkpoint=sys.argv[1])
