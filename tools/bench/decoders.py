"""Decoders beside onnxruntime: a prompt, and then one token after another, with each `present` fed back as `past`.

    python -m tools.bench.decoders ENGINE FOLDER

That is one engine's process. Each line on stdin has the tokens of a prompt, and any that it must go on with. It gets
the times, the memory and the engine's own choices as a line of JSON.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tools.bench.engines import session
from tools.bench.measure import PAUSE, EngineFailed, Worker
from tools.bench.worker import megabytes
from tools.decoders import fetch

PROMPT, STEPS = 128, 60
TEXT = """The lighthouse stood at the end of a long spit of shingle, and for forty years its keeper had written down \
the weather three times a day. He noted the wind, the height of the swell, the colour of the sky at dawn, and the name \
of every ship that passed. When the light was made automatic, the notebooks were packed into crates and forgotten in \
the cellar of the harbour office. A student found them there one wet summer, and began to copy the numbers into a \
table. She soon saw that the great storms had not come at random, and that the keeper must have known it too, because \
in the margin of the last notebook he had written a list of the years that were still to come. The first thing that \
she did was"""
Arrays = dict[str, np.ndarray]


class Decoder(NamedTuple):
    title: str
    name: str  # In tools.decoders.
    tie: float = 1e-3  # Logits that are this close may come out in either order.


DECODERS = [
    Decoder("SmolLM2-135M", "smollm2"),
    Decoder("SmolLM2-135M, 4-bit", "smollm2-int4", tie=0.5),  # A last bit's difference can become a step of int8.
    Decoder("SmolLM2-135M, 4-bit with float sums", "smollm2-int4-float"),
    Decoder("SmolLM2-135M from PyTorch", "smollm2-pytorch"),
    Decoder("distilgpt2", "distilgpt2"),
    Decoder("whisper-tiny's decoder", "whisper-tiny"),
]


def compare(decoder: Decoder, engines: list[str], rounds: int) -> dict[str, dict[str, float]]:
    """Figures by engine. The first chooses the tokens, and the others' choices are checked against those."""
    from tokenizers import Tokenizer

    from graphrt.native import kernels

    folder = fetch(decoder.name)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids[:PROMPT]
    assert len(tokens) == PROMPT
    with ExitStack() as stack:
        workers = {engine: _started(stack, engine, folder) for engine in engines}
        expected = _ask(workers[engines[0]], tokens)
        tokens += expected["chosen"]
        same = {engine: _same(decoder, _ask(workers[engine], tokens), expected) for engine in engines[1:]}
        runs = [{engine: _ask(worker, tokens) for engine, worker in workers.items()} for _ in range(rounds)]
    figures = {engine: {"peak": runs[-1][engine]["peak"], "same": same.get(engine, STEPS + 1)} for engine in engines}
    for engine, row in figures.items():
        for part in ("prompt", "token"):
            row[part] = statistics.median(run[engine][part] for run in runs)
            row[f"{part} ratio"] = statistics.median(run[engine][part] / run[engines[0]][part] for run in runs)
    figures["graphrt"] |= {
        "weights": sum(file.stat().st_size for file in folder.glob("model.onnx*")) / 1e6,
        "read": (_bytes_multiplied(folder) + expected["fed"]) / 1e6,
        "bandwidth": kernels.measure_bandwidth(),
    }
    return figures


def _started(stack: ExitStack, engine: str, folder: Path) -> Worker:
    command, pipe = [sys.executable, "-m", "tools.bench.decoders", engine, folder], subprocess.PIPE
    log = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True))
    (worker := Worker(process, Path(log.name))).read()
    return worker


def _ask(worker: Worker, tokens: list[int]) -> dict[str, Any]:
    time.sleep(PAUSE)
    print(json.dumps(tokens), file=worker.process.stdin, flush=True)
    return worker.read()


def _same(decoder: Decoder, found: dict[str, Any], expected: dict[str, Any]) -> int:
    """How many choices are the same. Any other must be a tie: the expected token is as good as the chosen one."""
    if not max(found["regrets"]) <= decoder.tie:
        raise EngineFailed(f"{decoder.title} chose the tokens {found['chosen']}, and not {expected['chosen']}.")
    return int(np.equal(found["chosen"], expected["chosen"]).sum())


def _bytes_multiplied(folder: Path) -> int:
    """Those of the weights that a step reads whole, which are all but the tables of embeddings and of angles."""
    import graphrt

    model = graphrt.load(folder / "model.onnx")
    read = {name for op in model.program.ops if op.kind not in ("gather", "rotary_embedding") for name in op.inputs}
    return sum(array.nbytes for name, array in model.params.items() if name in read)


def _loaded(engine: str, path: Path) -> tuple[Callable[[Arrays], Arrays], dict[str, Any]]:
    """A step, and the shapes of its inputs."""
    if engine == "graphrt":
        import graphrt

        model = graphrt.load(path, "cpu")
        return model.run, {item.name: item.type.shape for item in model.program.inputs}
    peer = session(str(path))
    names, shapes = [item.name for item in peer.get_outputs()], {item.name: item.shape for item in peer.get_inputs()}
    return lambda inputs: dict(zip(names, peer.run(None, inputs), strict=True)), shapes


def _decode(run: Callable[[Arrays], Arrays], shapes: dict[str, Any], fixed: Arrays, given: list[int]) -> dict[str, Any]:
    pasts = {
        name: name.replace("past_key_values", "present") for name in shapes if "past" in name and name not in fixed
    }
    inputs = fixed | {name: np.zeros((1, shapes[name][1], 0, shapes[name][3]), np.float32) for name in pasts}
    tokens, seen, chosen, regrets, times = list(given), 0, [], [], [time.perf_counter()]
    for end in range(PROMPT, PROMPT + STEPS + 1):
        inputs |= {"input_ids": np.array([tokens[seen:end]]), "attention_mask": np.ones((1, end), np.int64)}
        inputs |= {"position_ids": np.arange(seen, end)[None]} if "position_ids" in shapes else {}
        if end == PROMPT + STEPS // 2:
            fed = sum(array.nbytes for array in inputs.values())
        outputs, seen = run(inputs), end
        inputs |= {past: outputs[present] for past, present in pasts.items()}
        logits = outputs["logits"][0, -1]
        chosen.append(int(logits.argmax()))
        tokens += chosen[-1:] if len(tokens) == end else []
        regrets.append(float(logits[chosen[-1]] - logits[tokens[end]]))
        times.append(time.perf_counter())
    seconds = {"prompt": times[1] - times[0], "token": (times[-1] - times[1]) / STEPS}
    return seconds | {"chosen": chosen, "regrets": regrets, "fed": fed}


def main(engine: str, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    fixed = dict(np.load(folder / "inputs.npz")) if (folder / "inputs.npz").exists() else {}
    baseline = megabytes("VmRSS")
    run, shapes = _loaded(engine, folder / "model.onnx")
    print("{}", file=answers)
    for line in sys.stdin:
        figures = _decode(run, shapes, fixed, json.loads(line))
        print(json.dumps(figures | {"peak": megabytes("VmHWM") - baseline}), file=answers)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
