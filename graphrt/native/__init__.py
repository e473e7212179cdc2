"""The C++ CPU kernels, their thread pool and their memory pool. They know arrays, not programs."""

import numpy as np


def use_pool() -> None:
    pass


def trim_pool() -> None:
    pass


def use_threads(count: int) -> None:
    pass


def copy(x: np.ndarray) -> np.ndarray:
    return x.copy()
