"""Real models against onnxruntime: `make check CHECK=models`. The first run downloads and exports them."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import graphrt
from tools.bench.workloads import minilm
from tools.check.models.cases import PIPER, PLAIN, QUANTIZED, sentences


def reference(path):
    """onnxruntime running the file as it is written, without rewrites of its own."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options)


def named(session, inputs):
    return {item.name: value for item, value in zip(session.get_inputs(), inputs, strict=True)}


def examples(case, session):
    return [named(session, make(np.random.default_rng(0))) for make in case.inputs]


def assert_close(title, pairs, scale=None):
    """Each error is relative to `scale`, or else to the largest expected magnitude in its tensor."""
    errors = []
    for found, expected in pairs:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        errors.append(np.abs(found - expected.astype(float)).max() / (scale or np.abs(expected).max()))
    print(f"\n{title}: largest error {np.max(errors):.1e}")
    assert np.max(errors) <= 1e-4


def compared(model, session, feeds):
    return zip(model.run(feeds).values(), session.run(None, feeds), strict=True)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@each([*PLAIN, PIPER])
def test_matches_onnxruntime(case):
    session, model = reference(case.fetch()), graphrt.load(case.fetch())
    pairs = [pair for feeds in examples(case, session) for pair in compared(model, session, feeds)]
    # Audio is measured against full scale: onnxruntime's own rewrites move it by 6e-5 of its low peak.
    assert_close(case.name, pairs, scale=1 if case is PIPER else None)


@each([*PLAIN, PIPER])
def test_gives_the_same_once_written_as_onnx(case, tmp_path):
    graphrt.load(case.fetch()).save(path := tmp_path / "written.onnx")
    onnx.checker.check_model(path, full_check=True)
    session, written = reference(case.fetch()), onnxruntime.InferenceSession(path)
    results = [zip(written.run(None, x), session.run(None, x), strict=True) for x in examples(case, session)]
    assert_close(f"{case.name}, written", [pair for pairs in results for pair in pairs], 1 if case is PIPER else None)


def test_quantized_minilm_matches_from_each_quantiser_to_the_next():
    """A last-bit difference can flip one 8-bit code, and that flips thousands in the layers after it.

    So every quantiser is fed onnxruntime's own operand, and what we compute in its place becomes an output.
    """
    proto = onnx.load(QUANTIZED.fetch())
    graph = proto.graph
    quantisers = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    cuts = [node.input[0] for node in quantisers]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, cuts))
    session = reference(proto.SerializeToString())
    for node in quantisers:
        node.input[0] += "/given"
        graph.input.append(onnx.helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, None))
    model, pairs = graphrt.load(proto), []
    for feeds in examples(QUANTIZED, session):
        expected = session.run(None, feeds)
        given = {f"{name}/given": value for name, value in zip(cuts, expected[1:], strict=True)}
        pairs += zip(model.run(feeds | given).values(), expected, strict=True)
    assert_close(f"{QUANTIZED.name}, cut at {len(cuts)} quantisers", pairs)


def test_quantized_minilm_is_closer_to_onnxruntime_than_to_the_float_model():
    session, model, exact = reference(QUANTIZED.fetch()), graphrt.load(QUANTIZED.fetch()), reference(minilm())
    for feeds in examples(QUANTIZED, session):
        ((found, expected),) = compared(model, session, feeds)
        ours, quantisation = (
            np.linalg.norm(y - expected) / np.linalg.norm(expected) for y in (found, *exact.run(None, feeds))
        )
        print(f"\n{QUANTIZED.name}: relative distance {ours:.3f}, and the float model's {quantisation:.3f}")
        assert ours < quantisation / 2


@each([*PLAIN, PIPER, QUANTIZED])
def test_trainable_is_the_weights(case):
    """In these files, every float array is a weight but for running statistics and quantisation scales."""
    model, graph = graphrt.load(case.fetch()), onnx.load(case.fetch(), load_external_data=False).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    weights = {name for name, t in stored.items() if t.data_type == t.FLOAT and math.prod(t.dims) > 1}
    weights -= {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
    weights -= {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    weights -= {name.replace("_zero_point", "_scale") for name in stored if name.endswith("_zero_point")}
    singles = {name for name in model.trainable if model.params[name].size == 1}
    assert set(model.trainable) - singles == weights
    assert len(singles) == case.single_weights


def slope_error(loss, params, gradients):
    """How far a central difference along the gradient is from what that predicts, at the best of a few steps.

    Curvature spoils a long step and rounding a short one. For a text detector, less than a decade lies between.
    """
    length = math.sqrt(sum(np.square(gradient, dtype=float).sum() for gradient in gradients.values()))
    assert 0 < length < math.inf

    def error(step):
        """A weight rounds its share of a short step, so the prediction is for the move that was really made."""
        up, down = ({n: params[n] + np.asarray(g) * (s / length) for n, g in gradients.items()} for s in (step, -step))
        predicted = sum(np.vdot(np.asarray(g, float), up[n] - down[n]) for n, g in gradients.items())
        return abs((float(loss(up)) - float(loss(down))) / predicted - 1)

    return np.nanmin([error(step) for step in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)])


@each(PLAIN)
def test_apply_under_the_callers_jit_and_grad(case):
    assert not jax.enable_x64.value
    session, model = reference(case.fetch()), graphrt.load(case.fetch())
    feeds = examples(case, session)[0]
    expected = session.run(None, feeds)[0]
    cotangent = np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)

    def loss(params, inputs):
        y = model.apply(params, inputs)[session.get_outputs()[0].name]
        return jnp.vdot(y, cotangent), y

    step, params = jax.jit(jax.grad(loss, has_aux=True)), {name: model.params[name] for name in model.trainable}
    gradients, found = step(params, feeds)
    assert_close(f"{case.name} under jit", [(np.asarray(found), expected)])
    error = slope_error(lambda moved: np.vdot(step(moved, feeds)[1], cotangent.astype(float)), params, gradients)
    print(f"{case.name}: the slope is off by {error:.1e}")
    assert error < 5e-3


def test_piper_has_gradients_but_cannot_be_traced():
    model, session = graphrt.load(PIPER.fetch()), reference(PIPER.fetch())
    feeds = examples(PIPER, session)[0]
    with pytest.raises(graphrt.GraphrtError, match="(?i)range|nonzero"):
        jax.jit(model.apply)(model.params, feeds)
    cotangent = session.run(None, feeds)[0]
    gradients = graphrt.run_program_grad(model.program, feeds, model.params, {"output": cotangent}, model.trainable)

    def loss(moved):
        """NaN where the step changes a phoneme's rounded duration, and so crosses a jump."""
        audio = graphrt.run_program(model.program, feeds, model.params | moved)["output"]
        return np.vdot(audio, cotangent.astype(float)) if audio.shape == cotangent.shape else math.nan

    error = slope_error(loss, model.params, gradients)
    print(f"\npiper: the slope is off by {error:.1e}")
    assert error < 5e-3


def test_minilm_through_the_command_line(tmp_path):
    def command(*words):
        subprocess.run([sys.executable, "-m", "graphrt", *words], cwd=tmp_path, check=True)

    session = reference(minilm())
    command("convert", minilm(), "-o", "minilm.grt")
    for batch, length in [(1, 5), (4, 33), (2, 200)]:
        feeds = named(session, sentences(batch, length)(np.random.default_rng(0)))
        np.savez(tmp_path / "in.npz", **feeds)
        command("run", "minilm.grt", "--inputs", "in.npz", "-o", f"{length}.npz")
        with np.load(tmp_path / f"{length}.npz") as found:
            np.testing.assert_allclose(found["last_hidden_state"], session.run(None, feeds)[0], rtol=0, atol=1e-4)


def test_minilm_gradients_match_finite_differences():
    """Along each weight's own gradient, where a float32 difference quotient is least disturbed by rounding."""
    model, rng = graphrt.load(minilm()), np.random.default_rng(0)
    feeds = named(reference(minilm()), sentences(2, 9)(rng))
    cotangent = rng.normal(size=(2, 9, 384)).astype(np.float32)
    gradients = graphrt.run_program_grad(model.program, feeds, model.params, {"last_hidden_state": cotangent})
    assert gradients.keys() == set(model.trainable)

    def loss(name, change):
        params = {**model.params, name: np.asarray(model.params[name]) + change}
        return np.vdot(graphrt.run_program(model.program, feeds, params)["last_hidden_state"], cotangent.astype(float))

    errors = {}
    for name, gradient in gradients.items():
        norm = np.linalg.norm(gradient)
        if name.endswith("key.bias"):  # Softmax ignores a shift that all keys share.
            assert norm < 1e-3
            continue
        step = gradient / norm * min(2e-2, 0.2 / norm)
        errors[name] = abs((loss(name, step) - loss(name, -step)) / (2 * np.vdot(gradient, step)) - 1)
    print(f"\nminilm gradients: {len(errors)} weights, largest relative error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < 5e-3} == {}
