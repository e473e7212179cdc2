"""Decoders with their caches as ONNX files, built from published weights and kept in the user's cache folder."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from tools.bench.workloads import MODELS

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _in_genai_layout(source: Path, folder: Path, bits: int, accuracy_level: int = 4) -> None:
    import onnx
    from safetensors.numpy import load_file

    from tools.decoders.genai import build

    weights = {name: array.astype(np.float32) for name, array in load_file(source / "model.safetensors").items()}
    model = build(json.loads((source / "config.json").read_text()), weights, bits, accuracy_level)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")


def _exported(source: Path, folder: Path, speech: bool = False) -> None:
    from tools.decoders import exports

    (exports.speech_decoder if speech else exports.text_decoder)(source, folder)


DECODERS = {
    "smollm2": (_SMOLLM2, partial(_in_genai_layout, bits=32)),
    "smollm2-int4": (_SMOLLM2, partial(_in_genai_layout, bits=4)),
    "smollm2-int4-float": (_SMOLLM2, partial(_in_genai_layout, bits=4, accuracy_level=0)),
    "smollm2-pytorch": (_SMOLLM2, _exported),
    "distilgpt2": ("distilbert/distilgpt2", _exported),
    "whisper-tiny": ("openai/whisper-tiny", partial(_exported, speech=True)),
}


def fetch(name: str) -> Path:
    """A folder with model.onnx and tokenizer.json. It appears only when it is complete."""
    from huggingface_hub import snapshot_download

    folder, (repository, write) = MODELS / f"decoder-{name}", DECODERS[name]
    if not folder.exists():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        source, unfinished = Path(snapshot_download(repository, allow_patterns=files)), folder.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(source, unfinished)
        shutil.copyfile(source / "tokenizer.json", unfinished / "tokenizer.json")
        unfinished.rename(folder)
    return folder
