"""One function per engine. Each loads a model and gives a function from a list of arrays to the first output.

An engine runs in a process of its own (see worker.py), perhaps in another Python environment, so it imports only
what it needs.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

THREADS = len(os.sched_getaffinity(0))  # What graphrt takes.
Run = Callable[[list[np.ndarray]], Any]


def graphrt(path: str, **options: Any) -> Run:
    import graphrt

    model = graphrt.load(path, **options)
    names = [item.name for item in model.program.inputs]
    return lambda arrays: next(iter(model.run(dict(zip(names, arrays, strict=True))).values()))


def session(path: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime(path: str) -> Run:
    peer = session(path)
    names = [item.name for item in peer.get_inputs()]
    return lambda arrays: peer.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino(path: str, precision: str = "f32") -> Run:
    import openvino

    config = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda arrays: request.infer(arrays)[0]


def paddle(path: str) -> Run:
    from paddle import inference

    config = inference.Config(path, path.removesuffix(".pdmodel") + ".pdiparams")
    config.disable_glog_info()
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(THREADS)
    predictor = inference.create_predictor(config)

    def run(arrays: list[np.ndarray]) -> np.ndarray:
        for name, array in zip(predictor.get_input_names(), arrays, strict=True):
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return run


def graphrt_gradient(path: str, **options: Any) -> Run:
    """What a user's own training loop does: a plain `jax.jit` around `jax.grad` of `apply`."""
    import jax

    import graphrt

    model = graphrt.load(path, **options)
    names = [item.name for item in model.program.inputs]
    weights = {name: jax.device_put(model.params[name]) for name in model.trainable}

    def loss(weights: dict[str, Any], arrays: list[Any]) -> Any:
        outputs = model.apply(weights, dict(zip(names, arrays, strict=True)))
        return ((outputs[model.program.outputs[0].name] - 1) ** 2).mean()

    step = jax.jit(jax.value_and_grad(loss))

    def run(arrays: list[np.ndarray]) -> _Gradients:
        value, gradients = jax.block_until_ready(step(weights, arrays))
        return _Gradients(value, list(gradients.values()))

    return run


def torch_gradient(network_name: str, rounds: bool = False) -> Run:
    import torch

    from tools.bench.workloads import torch_network

    torch.set_num_threads(THREADS)
    network = torch_network(network_name)

    def run(arrays: list[np.ndarray]) -> _Gradients:
        network.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=rounds):
            outputs = network(*map(torch.from_numpy, arrays))
        loss = ((outputs[0].float() - 1) ** 2).mean()
        loss.backward()
        return _Gradients(loss.detach(), [item.grad for item in network.parameters() if item.grad is not None])

    return run


class _Gradients:
    """Compares as (loss, norm of all gradients), which does not depend on the weights' names or layouts."""

    def __init__(self, loss: Any, gradients: list[Any]) -> None:
        self.loss, self.gradients = loss, gradients

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        squares = sum(np.square(np.asarray(item), dtype=np.float64).sum() for item in self.gradients)
        return np.array([float(self.loss), np.sqrt(squares)])


ENGINES: dict[str, Callable[[str], Run]] = {
    "graphrt": graphrt,
    "compiled": partial(graphrt, executor="compiled"),
    "bfloat16": partial(graphrt, precision="bfloat16"),
    "onnxruntime": onnxruntime,
    "control": onnxruntime,
    "OpenVINO": openvino,
    "OpenVINO bfloat16": partial(openvino, precision="bf16"),
    "Paddle": paddle,
    "graphrt gradient": graphrt_gradient,
    "bfloat16 gradient": partial(graphrt_gradient, precision="bfloat16"),
    "PyTorch": torch_gradient,
    "PyTorch bfloat16": partial(torch_gradient, rounds=True),
}
