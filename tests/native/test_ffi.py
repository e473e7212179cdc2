"""The native kernels under JAX: their values and gradients, and every transform, against the ops' own bodies.

GRAPHRT_FFI_CASES sets how many random cases of each family run.
"""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import graphrt
from graphrt import native
from graphrt.cpu.emitted.folding import ACTIVATIONS
from graphrt.cpu.ffi import primitive
from graphrt.cpu.ffi.rows import Softmax
from tests.native import cases

pytestmark = pytest.mark.skipif(not native.kernels, reason="the extension is not built")


def typed(c, shape):
    x = c.values(shape)
    c.inputs[name := f"x{len(c.inputs)}"] = x
    return c.b.input(name, [None] * len(shape), "float32")


def ending(c, y, shape, axis):
    """What a layer takes in. The residual may broadcast."""
    vector = [shape[axis], *[1] * (len(shape) - 1 - axis)]
    if axis == 1 and len(shape) > 2 and c.flip():
        y = c.b.op("batch_norm", y, *(c.weight([shape[1]], 0, positive=True) for _ in range(4)))
    for _ in range(c.pick(0, 1, 2)):
        y = c.b.op(c.pick("add", "mul"), y, c.weight(c.pick(vector, vector, [1]), 0))
    if c.flip():
        y = c.b.op("add", typed(c, [c.pick(1, *[n] * 7) for n in shape]), y)
    name = c.pick(*ACTIVATIONS)
    if name == "clip":
        return c.b.op("clip", y, np.float32(-0.5), c.pick(None, np.float32(1)))
    return c.b.op("gelu", y, approximate=True) if name == "gelu_tanh" else c.b.op(name or "identity", y)


def conv_layer(c):
    rank, batch, groups = c.pick(1, 2, 2, 3), c.size(3), c.pick(1, 1, 2, 1 + c.size(40))
    kernel, attrs, sizes = cases._window(c, rank, [9, 7, 3][rank - 1] if groups > 2 else 4)
    inputs, outputs = (1, 1) if groups > 2 else (c.size(40), c.size(40))
    w = c.weight([outputs * groups, inputs, *kernel], 0, scale=(inputs * np.prod(kernel)) ** -0.5)
    bias = c.pick(None, c.weight([outputs * groups], 0))
    y = c.b.op("conv", typed(c, [batch, inputs * groups, *sizes]), w, bias, groups=groups, **attrs)
    return ending(c, y, [batch, outputs * groups, *cases._counts(sizes, kernel, attrs)], 1)


def transposed_layer(c):
    rank, groups = c.pick(1, 2, 2, 3), c.pick(1, 2, 1 + c.size(20))
    (kernel, attrs, sizes), (inputs, outputs) = (
        cases._window(c, rank, 4),
        (1, 1) if groups > 2 else (c.size(40), c.size(40)),
    )
    attrs["output_padding"] = [c.number(0, stride - 1) for stride in attrs["strides"]]
    x, w = (
        typed(c, [2, inputs * groups, *(n + 4 for n in sizes)]),
        c.weight([inputs * groups, outputs, *kernel], 0, scale=0.2),
    )
    y = c.b.op("conv_transpose", x, w, c.pick(None, c.weight([outputs * groups], 0)), groups=groups, **attrs)
    return c.b.op("silu", c.b.op("add", y, c.weight([outputs * groups], 0), axis=1))


def inner_layer(c):
    """Winograd's form. Its noise would move the kinks of an activation."""
    shape, outputs = [c.size(3), 15 + c.size(90), 8 + c.size(30), 8 + c.size(30)], 15 + c.size(90)
    y = c.b.op("conv", typed(c, shape), c.weight([outputs, shape[1], 3, 3], 0, scale=0.05), pads=c.numbers(4, 0, 2))
    y = c.b.op("silu", c.b.op("mul", y, c.weight([outputs, 1, 1], 0)))
    return c.b.op("conv", y, c.weight([8, outputs, 1, 1], 0, scale=0.1))


def linear_layer(c):
    rows, depth, columns, flipped = [c.size(3), c.size(300)][c.pick(0, 1) :], c.size(500), c.size(300), c.flip()
    w = c.weight([columns, depth] if flipped else [depth, columns], 0, scale=depth**-0.5)
    y = c.b.op("matmul", typed(c, [*rows, depth]), w, transpose_b=flipped)
    return ending(c, y, [*rows, columns], len(rows))


def stacks(c):
    count, rows, depth, columns, flip_a, flip_b = c.size(5), c.size(70), c.size(90), c.size(50), c.flip(), c.flip()
    a, b = [rows, depth][:: 1 - 2 * flip_a], [depth, columns][:: 1 - 2 * flip_b]
    return c.b.op("matmul", c.input([count, *a]), c.input([count, *b]), transpose_a=flip_a, transpose_b=flip_b)


def attention(c):
    batch, heads, queries, keys, width = c.size(2), c.size(4), c.size(120), 1 + c.size(150), c.size(70)
    shapes = (queries, width), (width, keys), (keys, c.size(70))
    mask = c.values([c.pick(n, 1) for n in (batch, heads, queries)] + [keys])
    mask[mask < -1], mask[mask > 0] = -np.inf, 0
    mask = c.pick(None, mask, mask, c.input(mask.shape))
    attrs = {"scale": width**-0.5, "replaces": c.flip(0.3), "zero_nan": True}
    return c.b.op("_attention", *(c.input([batch, heads, *shape]) for shape in shapes), mask, **attrs)


def rows(c):
    x = c.input([c.size(3), c.size(200), length := 3 + c.size(300)])
    scale, bias = (c.pick(None, c.weight([length], 0)) for _ in range(2))
    return [c.b.op("layer_norm", x, scale, bias), c.b.op("rms_norm", x, scale), c.b.op("softmax", x)]


def pools(c):
    rank = c.pick(1, 2, 2, 3)
    (kernel, attrs, sizes), channels = cases._window(c, rank, 3), c.size(40)
    x = c.b.op("conv", c.input([2, 3, *sizes]), c.weight([channels, 3, *[1] * rank], 0))
    attrs |= {"kernel": kernel, "dilations": [1] * rank, "rounding": c.pick("floor", "ceil")}
    mean = c.b.op("global_pool", x, mode="avg")
    return [mean, c.b.op("max_pool", x, **attrs), c.b.op("avg_pool", x, count_padding=c.flip(), **attrs)]


FAMILIES = [conv_layer, conv_layer, inner_layer, linear_layer, transposed_layer, stacks, attention, rows, pools]


def assert_close(found, expected, tolerance=1e-4):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), path
        bound = tolerance * max(np.abs(np.nan_to_num(want)).max(initial=0), 1)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=str(path))


@pytest.mark.parametrize("seed", range(len(FAMILIES) * int(os.environ.get("GRAPHRT_FFI_CASES", 1))))
def test_random_values_and_gradients(seed):
    case = cases.Case(seed, families=FAMILIES)
    args = case.program, case.inputs, case.params
    expected = graphrt.run_program(*args, optimize=False)
    assert_close(graphrt.run_program(*args), expected)
    cotangents = {name: case.rng.standard_normal(value.shape, np.float32) for name, value in expected.items()}
    assert_close(*(graphrt.run_program_grad(*args, cotangents, optimize=choice) for choice in (True, False)))


def test_the_slope_of_gelu_over_its_whole_range():
    x, b = np.float32([*np.linspace(-12, 12, 4801), 1e30, -1e30]).reshape(-1, 1), graphrt.Builder()
    b.output("y", b.op("gelu", b.op("matmul", b.input("x", x.shape, "float32"), b.param("w", [1, 1], "float32"))))
    found = graphrt.run_program_grad(b.build(), {"x": x}, {"w": np.float32([[1]])}, {"y": np.ones_like(x)})["x"]
    want = [math.erfc(-v / 2**0.5) / 2 + v * math.exp(-v * v / 2) / math.tau**0.5 for v in x.ravel().tolist()]
    np.testing.assert_allclose(found.ravel(), want, rtol=0, atol=1e-6)


def network():
    """It has one of each kernel."""
    b, params, rng = graphrt.Builder(), {}, np.random.default_rng(0)

    def weight(*shape):
        params[name := f"w{len(params)}"] = rng.uniform(-0.5, 0.5, shape).astype(np.float32)
        return b.param(name, shape, "float32")

    y = b.op("gelu", b.op("conv", b.input("x", [None, 3, 6, 6], "float32"), weight(8, 3, 3, 3), weight(8)))
    y = b.op("mul", y, b.op("global_pool", y, mode="avg"))
    y = b.op("reshape", b.op("max_pool", y, kernel=[2, 2], strides=[2, 2]), [-1, 8, 4])
    y = b.op("layer_norm", b.op("add", y, b.op("matmul", y, weight(4, 4))), weight(4), weight(4))
    y = b.op("matmul", b.op("softmax", b.op("matmul", y, y, transpose_b=True)), y)
    b.output("y", b.op("softmax", b.op("matmul", y, y, transpose_a=True)))
    return b.build(), params, rng.standard_normal((2, 3, 6, 6), np.float32)


PROGRAM, PARAMS, X = network()


def loss_of(device="cpu", **options):
    model = graphrt.Model(PROGRAM, PARAMS, device, **options)
    return lambda params, x: jnp.sin(3 * model.apply(params, {"x": x})["y"]).sum()


def calls(function, *args, **how):
    text = jax.jit(function).trace(*args).lower(**how).as_text()
    return {name for name in primitive.HANDLERS if f"@graphrt_{name}(" in text}


def test_a_plain_jit_calls_every_handler():
    assert calls(jax.grad(loss_of()), PARAMS, X) == set(primitive.HANDLERS)


def test_another_platform_gets_the_bodies():
    assert calls(jax.grad(loss_of()), PARAMS, X, lowering_platforms=("cuda",)) == set()


def _along(tree):
    return jax.tree.map(lambda leaf: jnp.cos(leaf * 7), tree)


def _dot(a, b):
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, a, b)))


TRANSFORMS = {
    "forward mode": lambda f: lambda *args: jax.jvp(f, args, _along(args)),
    "forward over reverse": lambda f: lambda *args: jax.jvp(jax.grad(f, (0, 1)), args, _along(args)),
    "reverse over reverse": lambda f: jax.grad(lambda p, x: _dot(jax.grad(f)(p, x), _along(jax.lax.stop_gradient(p)))),
    "reverse over forward": lambda f: jax.grad(lambda p, x: jax.jvp(lambda x: f(p, x), (x,), (_along(x),))[1]),
    "vmap over inputs": lambda f: lambda p, x: jax.vmap(jax.value_and_grad(f), (None, 1))(p, jnp.stack([x, -x], 1)),
    "grad of vmap over weights": lambda f: jax.grad(
        lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(lambda w: jnp.stack([w, w * w]), p), x).sum()
    ),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    assert_close(*(jax.jit(TRANSFORMS[name](loss_of(optimize=choice)))(PARAMS, X) for choice in (True, False)))


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.value_and_grad(loss_of(optimize=False)))(PARAMS, X)


def test_outside_jit(expected):
    assert_close(jax.value_and_grad(loss_of())(PARAMS, X), expected)


def test_an_export_holds_no_handler(expected):
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 6, 6"), np.float32)
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss_of())), platforms=["cpu"])(PARAMS, any_batch)
    assert "@graphrt_layer" not in exported.mlir_module()
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(PARAMS, X), expected)


@pytest.mark.parametrize("on_arrays", [True, False])
def test_a_sharded_batch_gets_the_bodies(on_arrays, expected):
    split = NamedSharding(Mesh(jax.devices("cpu")[:2], ["batch"]), PartitionSpec("batch"))
    step = jax.jit(jax.value_and_grad(loss_of()), **({} if on_arrays else {"in_shardings": (None, split)}))
    x = jax.device_put(X, split) if on_arrays else X
    assert "@graphrt_layer" not in step.lower(PARAMS, x).as_text()
    assert_close(step(PARAMS, x), expected)


def test_without_the_extension(monkeypatch, expected):
    monkeypatch.setattr(primitive, "HANDLERS", {})
    step = jax.value_and_grad(loss_of(precision="tf32"))  # A plan of its own, which nothing has traced yet.
    assert "graphrt_native" not in str(jax.make_jaxpr(step)(PARAMS, X))
    assert_close(jax.jit(step)(PARAMS, X), expected)


def test_a_handler_refuses_arrays_that_do_not_fit():
    x = np.ones((2, 5), np.float32)
    with pytest.raises(Exception, match="do not fit"):
        jax.block_until_ready(Softmax().call("", [(2, 6)], x))
    with pytest.raises(Exception, match="must be float32"):
        jax.block_until_ready(Softmax().call("", [(2, 5)], x.astype(np.int8)))


def test_the_disk_cache_serves_a_new_process_and_not_another_build(tmp_path):
    graphrt.Model(PROGRAM, PARAMS).save(tmp_path / "model.grt")
    script = (
        "import graphrt, numpy as np; from graphrt.runtime.compiled import disk_cache\n"
        "store, disk_cache.store = disk_cache.store, lambda *args: (print('compiled'), store(*args))\n"
        "graphrt.load('model.grt', 'cpu', executor='compiled').run({'x': np.ones((1, 3, 6, 6))})"
    )

    def compiles(**more):
        env = os.environ | {"GRAPHRT_CACHE": str(tmp_path), **more}
        return bool(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env))

    assert [compiles(), compiles(), compiles(GRAPHRT_ISA="none")] == [True, False, True]
