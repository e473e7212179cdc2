"""An example plugin: the device "tiled", whose `silu` is a Pallas kernel with its own gradient, and the op `snake`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas

import graphrt

TILE = 256


def tiled(body: Callable[..., None], *arrays: jax.Array) -> jax.Array:
    """Run an elementwise Pallas kernel, one tile at a time. Pallas has no CPU compiler, so it is interpreted."""
    shape, size = arrays[0].shape, arrays[0].size
    flat = [jnp.pad(array.ravel(), (0, TILE - size % TILE)) for array in arrays]
    block = pallas.BlockSpec((TILE,), lambda i: (i,))
    call = pallas.pallas_call(
        body,
        jax.ShapeDtypeStruct(flat[0].shape, flat[0].dtype),
        grid=(flat[0].size // TILE,),
        in_specs=[block] * len(flat),
        out_specs=block,
        interpret=True,
    )
    return call(*flat)[:size].reshape(shape)


def silu_forward(x: Any, y: Any) -> None:
    y[...] = x[...] * jax.nn.sigmoid(x[...])


def silu_backward(x: Any, dy: Any, dx: Any) -> None:
    gate = jax.nn.sigmoid(x[...])
    dx[...] = dy[...] * gate * (1 + x[...] * (1 - gate))


@jax.custom_vjp
def silu(x: jax.Array) -> jax.Array:
    return tiled(silu_forward, x)


silu.defvjp(lambda x: (silu(x), x), lambda x, dy: (tiled(silu_backward, x, dy),))


def snake(x: jax.Array, *, alpha: float = 1.0) -> jax.Array:
    return x + jnp.sin(alpha * x) ** 2 / alpha


def snake_as_onnx(g: Any, x: Any, *, alpha: float) -> Any:
    wave = g.node("Sin", x * alpha)
    return x + wave * wave / alpha


def register() -> None:
    """graphrt calls this once. If it raises, nothing that it registered stays."""
    graphrt.register_device("tiled", jax.devices("cpu")[0], fallback="cpu")
    graphrt.kernel("silu", target="tiled", dtype="float32")(silu)
    graphrt.op(snake, elementwise=True, types=lambda x: x)
    graphrt.onnx_form("snake")(snake_as_onnx)
    graphrt.lowering("onnx", "com.example.Snake")(lambda b, x, alpha=1.0: b.op("snake", x, alpha=alpha))
