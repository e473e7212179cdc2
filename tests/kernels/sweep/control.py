"""Sequences, control flow, files and random numbers, on `n` elements."""

import jax
import numpy as np

from tests.kernels.gradient_rows import difference, loop_body, product, scan_body
from tests.kernels.sweep.rows import normal, row


def lists(n):
    x, y, z = normal(3, n)
    yield row("sequence", x, y, want=[x, y])
    yield row("sequence_length", (x, y), want=np.array(2))
    yield row("sequence_at", (x, y, z), np.array(-2), want=y)
    yield row("sequence_insert", (x, y), z, 1, want=[x, z, y])
    yield row("sequence_put", (x, y), z, 1, want=[x, z])
    yield row("sequence_erase", (x, y, z), 0, want=[y, z])
    yield row("sequence_slice", (x, y, z), 1, 3, want=[y, z])
    yield row("sequence_concat", (x, y), axis=1, new_axis=True, want=np.column_stack([x, y]))
    yield row("split_to_sequence", x, 16, want=[x[i : i + 16] for i in range(0, n, 16)])
    yield row("sequence_map", (x, y), z, body=difference, mapped=1, want=[x - z, y - z])
    yield row("none", want=None)
    yield row("has_value", x, want=np.array(True))
    yield row("unwrap", x, want=x)


def calls(n):
    def repeated(x, factors):
        states = [x]
        for factor in factors:
            states.append(np.sin(states[-1]) * factor)
        return states[-1], np.stack(states[:-1])

    x, y = normal(2, n)
    yield row("if", np.array(False), x, y, then=product, otherwise=difference, want=x - y)
    yield row("loop", 3, None, x, y, body=loop_body, carried=1, want=lambda _, __, x, y: repeated(x, [y] * 3))
    yield row("scan", x, normal(4, n), body=scan_body, carried=1, scanned=1, want=repeated)
    yield row("scan", x, normal(0, n), body=scan_body, carried=1, scanned=1, want=(x, np.zeros((0, n))))
    yield row("run_program", x, y, program=product, want=lambda x, y: np.sin(x) * y)
    yield row(
        "run_program_grad", x, y, normal(n), program=product, want=lambda x, y, g: (g * np.cos(x) * y, g * np.sin(x))
    )
    yield row("save_combine", x, y, path="saved", names=("x", "y"), want=())
    yield row("load_combine", path="saved", names=("y", "x"), want=(y, x))


def random(n):
    """A seed draws what it draws in JAX."""
    key, logits = jax.random.key(7), normal(2, 5)
    yield row("random_uniform", [n], low=-1, high=3, seed=7, want=np.asarray(jax.random.uniform(key, [n], "f", -1, 3)))
    yield row("random_normal", [n], mean=1, scale=2, seed=7, want=2 * np.asarray(jax.random.normal(key, [n], "f")) + 1)
    want = np.int64(jax.random.categorical(key, logits[:, None], shape=(2, n)))
    yield row("random_categorical", logits, count=n, seed=7, want=want)
