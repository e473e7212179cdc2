"""Decoders and block weights under the direct executor, judged by onnxruntime."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphrt
from graphrt import native
from graphrt.kernels.quantized.gguf import _BYTES
from graphrt.runtime.profile import profile
from tests.native.decoder_cases import gguf_blocks
from tests.passes.fusing import fuse
from tools.decoders.genai import build

needs_kernels = pytest.mark.skipif(not native.kernels, reason="the extension is not built")
WORDS, WIDTH = 50, 64
CONFIG = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
CONFIG |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 64}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tiny_decoder(**options):
    shapes = {f"self_attn.{part}_proj": (rows, WIDTH) for part, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    shapes |= {"mlp.gate_proj": (96, WIDTH), "mlp.up_proj": (96, WIDTH), "mlp.down_proj": (WIDTH, 96)}
    shapes |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    shapes |= {"model.norm": (WIDTH,), "model.embed_tokens": (WORDS, WIDTH), "lm_head": (WORDS, WIDTH)}
    weights = {
        f"{name}.weight": normal(*shape, seed=seed) / (8 if len(shape) == 2 else 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return build(CONFIG, weights, **options).SerializeToString()


def peer(source):
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [item.name for item in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def decode(run, tokens, steps, positions=False):
    """Each step's inputs and outputs, taking the likeliest tokens."""
    names = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    cache, seen = dict.fromkeys(names, np.zeros((len(tokens), 2, 0, 16), np.float32)), 0
    for _ in range(steps):
        start, seen = seen, seen + tokens.shape[1]
        inputs = {"input_ids": tokens, "attention_mask": np.ones((len(tokens), seen), np.int64)}
        inputs |= {"position_ids": np.tile(np.arange(start, seen), (len(tokens), 1))} if positions else {}
        inputs |= {f"past_key_values.{name}": array for name, array in cache.items()}
        outputs = run(inputs)
        yield inputs, outputs
        cache, tokens = {name: outputs[f"present.{name}"] for name in names}, outputs["logits"][:, -1:].argmax(-1)


def steps_of(model, inputs):
    return Counter(row.kind for row in profile(model.program, model.params, model._options, inputs, 1).rows)


@pytest.mark.parametrize(("bits", "packed"), [(32, True), (32, False), (4, True), (8, False)])
def test_a_decoder_agrees_with_onnxruntime_and_changes_no_array(bits, packed):
    source, prompt = tiny_decoder(bits=bits, packed=packed, accuracy_level=0), np.arange(22).reshape(2, 11)
    model = graphrt.load(source, "cpu")
    found, expected = (list(decode(run, prompt, 6, not packed)) for run in (model.run, peer(source)))
    model.run(found[2][0] | {"input_ids": np.array([[7], [8]])})  # Another branch from an earlier cache.
    for (_, got), (_, want) in zip(found, expected, strict=True):
        for name in want:
            np.testing.assert_allclose(got[name], want[name], atol=1e-4)
    if native.kernels:
        on_numpy = " ".join(kind for kind in steps_of(model, found[1][0]) if "NumPy" in kind)
        assert not any(word in on_numpy for word in ("matmul", "attention", "rotary", "cache", "norm")), on_numpy


def block_layer(bits, block, zeros, level, dtype=np.float32, depth=200, columns=37):
    rng, blocks = np.random.default_rng(bits + block), -(-depth // block)
    stored = {
        "codes": rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "scales": (normal(columns * blocks) / 2**bits).astype(dtype),
        "packed": rng.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8),
        "floats": rng.uniform(0, 2**bits, columns * blocks).astype(dtype),
        "bias": normal(columns).astype(dtype),
    }
    names, attrs = (
        ["x", "codes", "scales", zeros, "", "bias"],
        {"bits": bits, "block_size": block, "accuracy_level": level},
    )
    node = helper.make_node("MatMulNBits", names, ["y"], domain="com.microsoft", K=depth, N=columns, **attrs)
    kind = TensorProto.FLOAT if dtype == np.float32 else TensorProto.FLOAT16
    x, y = (helper.make_tensor_value_info(name, kind, ["rows", n]) for name, n in (("x", depth), ("y", columns)))
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items() if name in names]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


@needs_kernels
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "level"),
    [(4, 16, "", 0), (4, 32, "floats", 1), (8, 128, "packed", 0), (4, 32, "", 4), (4, 64, "packed", 4), (8, 32, "", 4)],
)
def test_block_weights_stay_packed_at_their_accuracy_level(bits, block, zeros, level):
    """Rounding to int8 moves these results by about 0.05, far more than the tolerance."""
    source = block_layer(bits, block, zeros, level)
    model, expected = graphrt.load(source, "cpu"), peer(source)
    for rows in (1, 3, 70):
        inputs = {"x": normal(rows, 200)}
        np.testing.assert_allclose(model.run(inputs)["y"], expected(inputs)["y"], atol=1e-4)
    assert steps_of(model, inputs) == {"_block_matmul+add": 1}


@needs_kernels
def test_block_weights_of_float16_stay_packed():
    source, inputs = block_layer(4, 32, "packed", 0, np.float16), {"x": normal(5, 200).astype(np.float16)}
    model = graphrt.load(source, "cpu")
    np.testing.assert_allclose(model.run(inputs)["y"], peer(source)(inputs)["y"], atol=2e-2)
    assert any(kind.lstrip("_").startswith("block_matmul") for kind in steps_of(model, inputs))


@needs_kernels
def test_the_accuracy_level_is_saved_and_spreads_nan(tmp_path):
    model, x = graphrt.load(block_layer(4, 32, "", 4), "cpu"), normal(3, 200)
    for name in ("copy.onnx", "copy.grt"):
        model.save(tmp_path / name)
        np.testing.assert_array_equal(graphrt.load(tmp_path / name, "cpu").run({"x": x})["y"], model.run({"x": x})["y"])
    x[0, 40], x[1, 199] = np.nan, np.inf
    assert np.isfinite(model.run({"x": x})["y"]).sum(1).tolist() == [0, 0, 37]


@needs_kernels
def test_our_own_int4_stays_packed():
    b, w, inputs = graphrt.Builder(), normal(70, 50), {"x": normal(2, 70)}
    b.output("y", b.op("matmul", b.input("x", [None, 70], "float32"), b.param("w", w.shape, "float32")))
    small = graphrt.edit.quantize(graphrt.Model(b.build(), {"w": w}, "cpu"), "int4")
    np.testing.assert_allclose(small.run(inputs)["y"], graphrt.edit.dequantize(small).run(inputs)["y"], atol=1e-4)
    assert steps_of(small, inputs) == {"block_matmul": 1}


@needs_kernels
@pytest.mark.parametrize("format", _BYTES)
def test_a_gguf_table_stays_packed_for_lookups_and_products(format):
    b, data = graphrt.Builder(), gguf_blocks(np.random.default_rng(0), format, 20 if format.endswith("_k") else 160)
    table = b.op("dequantize_gguf", b.param("data", data.shape, "uint8"), format=format, shape=(20, 256))
    rows = b.op("gather", b.op("cast", table, dtype="float32"), b.input("ids", [None], "int64"))
    b.output("y", b.op("matmul", rows, b.op("transpose", table)))
    model, plain = (graphrt.Model(b.build(), {"data": data}, "cpu", optimize=flag) for flag in (True, False))
    for ids in ([-1], range(9)):
        inputs = {"ids": np.array(ids)}
        expected = plain.run(inputs)["y"]
        np.testing.assert_allclose(model.run(inputs)["y"], expected, atol=1e-5 * expected.max())
    assert steps_of(model, inputs) == {"gguf_rows (NumPy)": 1, "gguf_matmul": 1}


def llama_attention(cut=8, repeat_axis=2):
    """As PyTorch exports it. Another `cut` is no rotation of halves, and another axis repeats all heads as a whole."""
    b = graphrt.Builder()
    q, k, v = (b.input(name, ["batch", n, "time", 16], "float32") for name, n in (("q", 6), ("k", 2), ("v", 2)))
    cos, sin = (b.input(name, ["batch", 1, "time", 16], "float32") for name in ("cos", "sin"))

    def rotated(x):
        first, second = b.op("slice", x, [0], [cut], [3], [1]), b.op("slice", x, [cut], [2**63 - 1], [3], [1])
        return b.op("add", b.op("mul", x, cos), b.op("mul", b.op("concat", b.op("neg", second), first, axis=-1), sin))

    def repeated(x):
        batch, time = (b.op("shape", x, start=axis, end=axis + 1) for axis in (0, 2))
        dims = b.op("concat", batch, [2, 3] if repeat_axis == 2 else [3, 2], time, [16])
        spread = b.op("expand", b.op("unsqueeze", x, [repeat_axis]), dims)
        return b.op("reshape", spread, b.op("concat", batch, [6], time, [16]))

    scores = b.op("matmul", rotated(q), b.op("transpose", repeated(rotated(k)), perm=(0, 1, 3, 2)))
    b.output("y", b.op("matmul", b.op("softmax", b.op("mul", scores, np.float32(0.25))), repeated(v)))
    return b.build()


@pytest.mark.parametrize(("cut", "axis", "rotations", "copies"), [(8, 2, 2, 0), (6, 2, 0, 0), (8, 1, 2, 2)])
def test_a_llama_export_is_fused_where_it_means_the_same(cut, axis, rotations, copies):
    program = llama_attention(cut, axis)
    kinds = Counter(op.kind for op in fuse(program, direct=True).ops)
    assert (kinds["_attention"], kinds["_rotate_halves"], kinds["expand"]) == (1, rotations, copies)
    for time in (1, 9):
        heads = {"q": 6, "k": 2, "v": 2, "cos": 1, "sin": 1}
        inputs = {name: normal(2, n, time, 16, seed=seed) for seed, (name, n) in enumerate(heads.items())}
        got, want = (graphrt.run_program(program, inputs, executor="direct", optimize=flag) for flag in (True, False))
        np.testing.assert_allclose(got["y"], want["y"], atol=1e-5)


def test_a_window_that_has_passed_every_key_gives_zeros():
    b, keys = graphrt.Builder(), normal(1, 1, 64, 4)
    q = b.input("q", [1, 1, 9, 4], "float32")
    b.output("y", b.op("attention", q, keys, keys, None, [99], [64], before=3, after=0))
    assert not graphrt.run_program(b.build(), {"q": normal(1, 1, 9, 4)}, executor="direct")["y"].any()
