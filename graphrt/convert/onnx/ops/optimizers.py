"""Optimiser steps. The inputs are the rate, the step, all weights, all gradients, then each kind of state."""

from collections.abc import Callable, Sequence
from typing import Literal

from graphrt.convert.onnx.ops import Node, lowers
from graphrt.errors import GraphrtError
from graphrt.ir import Builder

_DOMAIN = "ai.onnx.preview.training"


@lowers(f"{_DOMAIN}.Momentum")
def read_momentum(
    node: Node,
    rate: str,
    step: str,
    *tensors: str,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[str]:
    b = node.b

    def update(x: str, gradient: str, velocity: str) -> tuple[str, ...]:
        gradient = _blend(b, norm_coefficient, x, 1, gradient)
        push = b.op("where", b.op("greater", step, 0), b.op("affine", gradient, scale=beta), gradient)
        velocity = _blend(b, alpha, velocity, 1, push)
        direction = velocity if mode == "standard" else _blend(b, alpha, velocity, 1, gradient)
        return _descend(b, x, rate, direction), velocity

    return _each(node, tensors, 3, update)


def _each(node: Node, tensors: Sequence[str], kinds: int, update: Callable[..., tuple[str, ...]]) -> list[str]:
    count, extra = divmod(len(tensors), kinds)
    if extra or not count:
        raise GraphrtError(f"It has {len(tensors)} tensors, but needs {kinds} for each weight.")
    results = [update(*tensors[index::count]) for index in range(count)]
    return [value for kind in zip(*results, strict=True) for value in kind]


def _blend(b: Builder, x_share: float, x: str, y_share: float, y: str) -> str:
    return b.op("add", b.op("affine", x, scale=x_share), b.op("affine", y, scale=y_share))


def _descend(b: Builder, x: str, rate: str, direction: str) -> str:
    return b.op("sub", x, b.op("mul", b.op("cast_like", rate, x), direction))


@lowers(f"{_DOMAIN}.Adagrad")
def read_adagrad(
    node: Node,
    rate: str,
    step: str,
    *tensors: str,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[str]:
    b = node.b
    rate = b.op("div", rate, b.op("affine", b.op("cast_like", step, rate), scale=decay_factor, shift=1))

    def update(x: str, gradient: str, squares: str) -> tuple[str, ...]:
        gradient = _blend(b, norm_coefficient, x, 1, gradient)
        squares = b.op("add", squares, b.op("mul", gradient, gradient))
        return _descend(b, x, rate, _over_root(b, gradient, squares, epsilon)), squares

    return _each(node, tensors, 3, update)


def _over_root(b: Builder, x: str, squares: str, epsilon: float) -> str:
    return b.op("div", x, b.op("affine", b.op("sqrt", squares), shift=epsilon))


@lowers(f"{_DOMAIN}.Adam")
def read_adam(
    node: Node,
    rate: str,
    step: str,
    *tensors: str,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[str]:
    b = node.b
    first, second = (b.op("affine", b.op("pow", b.scalar(x, rate), step), scale=-1, shift=1) for x in (alpha, beta))
    rate = b.op("where", b.op("greater", step, 0), b.op("div", b.op("mul", rate, b.op("sqrt", second)), first), rate)

    def update(x: str, gradient: str, mean: str, squares: str) -> tuple[str, ...]:
        gradient = _blend(b, norm_coefficient, x, 1, gradient)
        mean = _blend(b, alpha, mean, 1 - alpha, gradient)
        squares = _blend(b, beta, squares, 1 - beta, b.op("mul", gradient, gradient))
        x = _descend(b, x, rate, _over_root(b, mean, squares, epsilon))
        return b.op("affine", x, scale=1 - norm_coefficient_post), mean, squares

    return _each(node, tensors, 4, update)
