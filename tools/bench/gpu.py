"""Run the tests on the GPU, then time graphrt beside PyTorch, eager and compiled. Nothing is downloaded.

Both sides compute in full float32, with inputs and outputs on the device. `--device cpu` tries the script itself.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave memory for PyTorch and the test workers.

import jax
import numpy as np
import torch
import transformers

import graphrt
from tools.bench.workloads import torch_network


class FirstOutput(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.network(x)[0]


def workloads(batch: int) -> dict[str, Callable[[], tuple[torch.nn.Module, torch.Tensor]]]:
    bert = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return {
        "BERT-6x384": lambda: (transformers.BertModel(bert), torch.randint(30_000, (batch, 128))),
        "ResNet-18": lambda: (torch_network("resnet18"), torch.rand(batch, 3, 224, 224)),
        "MobileNetV2": lambda: (torch_network("mobilenetv2"), torch.rand(batch, 3, 224, 224)),
    }


def block(call: Callable[[], Any], seconds: float = 0.3) -> float:
    """The median time of a call, after a pause and a warm-up."""
    time.sleep(0.3)
    call()
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(network: torch.nn.Module, x: torch.Tensor, device: str, rounds: int) -> dict[str, float]:
    network = FirstOutput(network).eval()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(network, (x,), Path(folder, "m.onnx"), input_names=["x"], output_names=["y"], dynamo=False)
        model = graphrt.load(Path(folder, "m.onnx"), device)
    inputs = model.run({"x": x.numpy()}, ["x"], keep_on_device=True)
    torch_device = "cuda" if device == "gpu" else "cpu"
    network, x = network.to(torch_device), x.to(torch_device)

    def finished(module: Callable[..., torch.Tensor]) -> torch.Tensor:
        with torch.no_grad():
            y = module(x)
        getattr(torch, torch_device).synchronize()
        return y

    compiled = torch.compile(network)
    sides = {
        "graphrt": lambda: jax.block_until_ready(model.run(inputs, keep_on_device=True)["y"]),
        "eager": lambda: finished(network),
        "compiled": lambda: finished(compiled),
    }
    want = sides["eager"]().cpu().numpy()
    np.testing.assert_allclose(sides["graphrt"](), want, atol=1e-3 * np.abs(want).max())
    blocks = [{name: block(call) for name, call in sides.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in blocks) for name in sides}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args()
    try:
        graphrt.Model(graphrt.Builder().build(), device=args.device)
    except graphrt.GraphrtError as error:
        sys.exit(str(error))
    failed = 0 if args.no_tests else subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "4"]).returncode
    if args.device == "gpu" and not torch.cuda.is_available():
        sys.exit("This PyTorch has no CUDA support. Install a CUDA build of it to compare with.")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    print(f"{jax.devices(args.device)[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}\n")
    print(
        f"| batch {args.batch} | graphrt, ms | eager, ms | compiled, ms | graphrt / compiled |\n" + "| --- " * 5 + "|"
    )
    for name, make in workloads(args.batch).items():
        times = compare(*make(), args.device, args.rounds)
        cells = [f"{seconds * 1e3:.2f}" for seconds in times.values()]
        print(f"| {name} | {' | '.join(cells)} | {times['graphrt'] / times['compiled']:.2f} |", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
