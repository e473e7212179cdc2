"""A model whose size was freed gives what an export for the other size gives."""

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.edit import free_batch, free_size
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, run

W = np.random.default_rng(0).standard_normal((2, 3, 1, 1), np.float32)
MAPS = """big = Conv <strides=[4, 4]> (x, w) \n small = MaxPool <kernel_shape=[2, 2], strides=[2, 2]> (big) \n"""
TOKENS, FLAT = "t = Reshape(big, flat)", {"flat": [1, 2, 64]}


def cells(h, w, stride):
    return np.indices((h // stride, w // stride), np.float32)[::-1]


def anchors(h, w):
    body = """a = Reshape(big, first) \n b = Reshape(small, second) \n all = Concat <axis=2> (a, b)
        moved = Add(all, points) \n y = Mul(moved, strides)"""
    points = np.concatenate([cells(h, w, stride).reshape(2, -1) + 0.5 for stride in (4, 8)], 1)
    strides = np.repeat(np.float32([4, 8]), [h * w // 16, h * w // 64])
    return body, {"first": [1, 2, h * w // 16], "second": [1, 2, -1], "points": points[None], "strides": strides[None]}


def grid_of_pixels(h, w):
    body = "t = Transpose <perm=[0, 2, 3, 1]> (big) \n moved = Add(t, grid) \n y = Reshape(moved, s)"
    return body, {"grid": np.moveaxis(cells(h, w, 4) * 4, 0, -1)[None], "s": [1, h * w // 16, 2]}


def attention(h, w):
    body = """t = Reshape(small, tokens) \n k = Transpose <perm=[0, 2, 1]> (t) \n scores = MatMul(k, t)
        weights = Softmax(scores) \n mixed = MatMul(t, weights) \n y = Reshape(mixed, back)"""
    return body, {"tokens": [1, 2, h * w // 64], "back": [1, 2, h // 8, w // 8]}


def pyramid(h, w):
    body = f"""mean = AveragePool <kernel_shape=[{h // 8}, {w // 8}]> (small) \n wide = Resize(mean, "", "", like)
        up = Resize <mode="linear"> (small, "", "", like) \n both = Concat <axis=1> (wide, up, big)
        y = Resize <mode="linear"> (both, "", "", whole)"""
    return body, {"like": [1, 2, h // 4, w // 4], "whole": [1, 6, h, w]}


def sums_that_are_made_up_for(h, w):
    body = """e = Exp(big) \n total = ReduceSum(e, space) \n shares = Div(e, total) \n weighted = Mul(shares, big)
        first = ReduceSum(weighted, space) \n sum = ReduceSum(big, space) \n shape = Shape(big)
        rows = Gather(shape, two) \n columns = Gather(shape, three) \n cells = Mul(rows, columns)
        count = Cast <to=1> (cells) \n second = Div(sum, count) \n y = Concat <axis=1> (first, second)"""
    return body, {"space": [2, 3], "two": 2, "three": 3}


def export(make, h, w):
    body, stored = make(h, w)
    stored = {name: np.array(x) for name, x in stored.items()}
    return parsed(f"g (float[1, 3, {h}, {w}] x) => (y) {{ {MAPS} {body} }}", w=W, **stored)


@pytest.mark.parametrize("exported", [(32, 32), (24, 40)])
@pytest.mark.parametrize("make", [anchors, grid_of_pixels, attention, pyramid, sums_that_are_made_up_for])
def test_it_gives_what_an_export_for_that_size_gives(make, exported, tmp_path):
    free_batch(free_size(graphrt.load(export(make, *exported)))).save(tmp_path / "free.onnx")
    free = graphrt.load(tmp_path / "free.onnx")
    assert free.program.inputs[0].type.shape == ("batch", 3, "height", "width")
    for size in ((16, 56), (64, 24)):
        x = normal(2, 3, *size)
        want = [onnxruntime_outputs(export(make, *size), {"x": row[None]})[0] for row in x]
        close(run(free, x=x), np.concatenate(want))


def test_one_other_size():
    model, x = free_size(graphrt.load(export(anchors, 32, 32)), (16, 24)), normal(1, 3, 16, 24)
    assert model.program.inputs[0].type.shape == x.shape
    close(run(model, x=x), onnxruntime_outputs(export(anchors, 16, 24), {"x": x})[0])


@pytest.mark.parametrize(
    ("body", "stored", "message"),
    [
        ("y = Add(big, learned)", {"learned": normal(1, 2, 8, 8)}, "add op 'y' reads 'learned'"),
        ("y = Add(big, shares)", {"shares": cells(32, 32, 4) / 8}, "no grid of cells or pixels"),
        ("y = Mul(big, side)", {"side": np.float32(32)}, "may stand for the picture's size"),
        ("y = Reshape(big, s)", {"s": [1, 2, 2, 4, 2, 4]}, "reshape op 'y' cuts the picture"),
        ("y = Slice(big, a, b, axes)", {"a": [0], "b": [6], "axes": [3]}, "at fixed places"),
        ("s = ReduceSum(big, a) \n y = Div(s, n)", {"a": [2, 3], "n": np.float32(64)}, "div op 'y' reads 64"),
        ("s = Mul(big, n) \n y = ReduceSum(s, a)", {"a": [3], "n": np.float32(1 / 8)}, "sum op 'y' sums over"),
        ("s = ReduceSum(big, a) \n y = Conv(s, k)", {"a": [2, 3], "k": normal(2, 2, 1, 1) / 64}, "op 's' sums over"),
        ("m = ReduceMean(big) \n y = Mul(m, n)", {"n": np.float32(64 / 63)}, "mul op 'y' reads 1.01587"),
        (f"{TOKENS} \n k = Transpose <perm=[0, 2, 1]> (t) \n g = MatMul(t, k) \n y = Tanh(g)", FLAT, "op 'g' sums"),
        (
            f"{TOKENS} \n rest = Slice(t, one, end, a) \n y = ReduceSum(rest, a)",
            FLAT | {"one": [1], "end": [2**62], "a": [2]},
            "op 'y' sums over",
        ),
        ("y = AveragePool <kernel_shape=[4, 4], strides=[4, 4]> (big)", {}, "avg_pool op 'y' tiles the map"),
        ("f = Flatten(small) \n y = MatMul(f, head)", {"head": normal(32, 2)}, "does not run: matmul op 'y'"),
    ],
)
def test_what_was_made_for_one_size_is_named(body, stored, message):
    with pytest.raises(GraphrtError, match=f"Cannot free the size. .*{message}"):
        free_size(graphrt.load(export(lambda *_: (body, stored), 32, 32)))
