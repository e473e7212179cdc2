"""Decoders with their caches as ONNX files, built from published weights and kept in the user's cache folder."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from tools.bench.workloads import MODELS

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json")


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
    "gpt2": ("openai-community/gpt2", _exported),
    "whisper-tiny": ("openai/whisper-tiny", partial(_exported, speech=True)),
}


def published(name: str) -> Path:
    """The folder with the weights and settings that a decoder is built from."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(DECODERS[name][0], allow_patterns=[*_SETTINGS, "model.safetensors"]))


def fetch(name: str) -> Path:
    """A folder with model.onnx, the tokenizer and the settings. Its config.json comes last."""
    folder = MODELS / f"decoder-{name}"
    if not (folder / "config.json").exists():
        source, unfinished = published(name), folder.with_suffix(".part")
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            DECODERS[name][1](source, unfinished)
            unfinished.rename(folder)
        for file in (source / name for name in _SETTINGS if (source / name).exists()):
            shutil.copyfile(file, folder / file.name)
    return folder
