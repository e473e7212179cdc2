"""Export each case with real Paddle, and record what Paddle computes from the exported files, and its gradients.

usage: PADDLE_PYTHON tools/check/paddle_ops/record.py FOLDER [PATTERN]
"""

import importlib
import re
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import paddle
from case import CASES, FORMAT

RUNS = 2


def export_program(case, data, prefix):
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        inputs = [
            paddle.static.data(name, spec.declared, x.dtype)
            for (name, x), spec in zip(data.items(), case.inputs, strict=True)
        ]
        outputs = [
            y if paddle.is_complex(y) else paddle.assign(y) for y in paddle.utils.flatten(case.function(*inputs))
        ]
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(prefix, inputs, outputs, executor, program=main, clip_extra=not case.like)


def export_network(case, data, prefix):
    paddle.disable_static()
    layer = case.function()
    for name, value in layer.state_dict().items():  # Fresh statistics and biases are all 0 or 1, which hides mistakes.
        if name.endswith(("bias", "_mean", "_variance")):
            value.set_value(value + paddle.uniform(value.shape, min=-0.2, max=0.2))
    layer.eval()
    specs = [
        paddle.static.InputSpec(spec.declared, x.dtype, name)
        for (name, x), spec in zip(data.items(), case.inputs, strict=True)
    ]
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=specs, full_graph=True), prefix)
    if case.gradients:
        paddle.jit.enable_to_static(False)
        try:
            np.savez(Path(prefix).with_name("grad.npz"), **eager_gradients(layer, data))
        finally:
            paddle.jit.enable_to_static(True)


def eager_gradients(layer, data):
    """Random cotangents for the float outputs, and the gradients that the network itself gives for them."""
    for part in layer.sublayers():
        if isinstance(part, paddle.nn.layer.rnn.RNNBase):  # Only its training mode keeps what a backward pass needs.
            part.training, part.dropout = True, 0.0
    inputs = {name: paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for name, x in data.items()}
    outputs = dict(enumerate(paddle.utils.flatten(layer(*inputs.values()))))
    outputs = {
        i: y for i, y in outputs.items() if paddle.is_tensor(y) and y.is_floating_point() and not y.stop_gradient
    }
    rng = np.random.default_rng(1)
    cotangents = {i: rng.standard_normal(y.shape).astype(y.numpy().dtype) for i, y in outputs.items()}
    sum((y * paddle.to_tensor(cotangents[i])).sum() for i, y in outputs.items()).backward()
    leaves = {f"din.{name}": x for name, x in inputs.items()} | {f"dparam.{p.name}": p for p in layer.parameters()}
    gradients = {name: leaf.grad.numpy() for name, leaf in leaves.items() if leaf.grad is not None}
    return gradients | {f"cot.{i}": cotangent for i, cotangent in cotangents.items()}


def finish_legacy(path):
    """Drop the call stacks, which hold this machine's paths and most of the file's bytes. Name the retired ops."""
    program = paddle.base.core.ProgramDesc(path.read_bytes())
    for block in map(program.block, range(program.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            op.remove_attr("op_callstack")
            if op.has_attr("retired"):
                op.set_type(op.attr("retired"))
                op.remove_attr("retired")
    path.write_bytes(program.serialize_to_string())


def record(case, folder):
    rng, prefix = np.random.default_rng(0), str(folder / "model")
    samples = [{f"x{i}": spec.sample(rng) for i, spec in enumerate(case.inputs)} for _ in range(RUNS)]
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        (export_network if case.is_network else export_program)(case, samples[0], prefix)
    paddle.enable_static()
    if case.rewrite:
        case.rewrite(prefix, samples[0])
    if FORMAT == "legacy":
        finish_legacy(folder / "model.pdmodel")
    with tempfile.TemporaryDirectory() as scratch:
        if case.like:
            export_program(case._replace(function=case.like, like=None), samples[0], prefix := f"{scratch}/model")
        save_results(prefix, samples, folder)


def save_results(prefix, samples, folder):
    for index, data in enumerate(samples):
        with (
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.static.program_guard(paddle.static.Program()),
        ):
            executor = paddle.static.Executor(paddle.CPUPlace())
            program, names, fetches = paddle.static.load_inference_model(prefix, executor)
            outputs = executor.run(program, {name: data[name].copy() for name in names}, fetches, return_numpy=False)
        arrays = {f"in.{name}": data[name] for name in names} | {f"out.{i}": np.array(y) for i, y in enumerate(outputs)}
        np.savez(folder / f"io_{index}.npz", **arrays)


def main(root, pattern=""):
    warnings.simplefilter("ignore")
    for module in sorted(Path(__file__).with_name("cases").glob("*.py")):
        importlib.import_module(f"cases.{module.stem}")
    failures = 0
    for name in filter(re.compile(pattern).search, CASES):
        folder = Path(root, f"{name}_{FORMAT}")
        shutil.rmtree(folder, ignore_errors=True)
        try:
            record(CASES[name], folder)
        except Exception as error:
            failures += 1
            shutil.rmtree(folder, ignore_errors=True)
            lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if "cases" in frame.filename]
            print(f"Paddle fails on {folder.name}: {lines[-1:]} {' '.join(repr(error).split())[-500:]}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
