"""Five programs as their libraries' users write them. They know nothing of graphrt.

    python programs.py NAME DATA_FOLDER RESULT_FILE

Each function imports its library, loads the models, and does one piece of work.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np

SENTENCES = [
    "The ferry leaves the harbour at 7:45 every morning.",
    "Please keep this receipt until the warranty ends.",
    "Rain is likely in the north, with clear skies by evening.",
    "Total due: 128.50, payable within thirty days.",
    "Turn left after the bridge.",
    "She planted beans, leeks and two rows of late potatoes.",
    "The library is closed on public holidays.",
    "Do not open the cover while the machine is running.",
]


def rapidocr(data: Path) -> dict[str, Any]:
    """Reads a page of eight lines."""
    from rapidocr import RapidOCR

    page = RapidOCR()(data / "page.png")
    assert len(page.txts) == len(SENTENCES)
    return {"texts": list(page.txts), "boxes": page.boxes, "scores": np.array(page.scores)}


def silero_vad(data: Path) -> dict[str, Any]:
    """Finds the sentences in half a minute of speech, 32 ms at a call."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio = torch.from_numpy(np.load(data / "speech.npy"))

    model = load_silero_vad(onnx=True)
    spans = get_speech_timestamps(audio, model)
    assert len(spans) >= len(SENTENCES)
    return {"spans": spans, "probabilities": model.audio_forward(audio[:32000], 16000).numpy()}


def magika(data: Path) -> dict[str, Any]:
    """Names the types of a folder's files."""
    from magika import Magika

    found = Magika().identify_paths(sorted((data / "files").iterdir()))
    labels = [str(item.output.label) for item in found]
    assert len(set(labels)) > 5
    return {"labels": labels, "scores": np.array([item.score for item in found])}


def fastembed(data: Path) -> dict[str, Any]:
    """Embeds 32 passages with MiniLM, and then a query."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    passages = [" ".join((SENTENCES * 2)[start : start + count]) for start in range(8) for count in range(1, 5)]

    model = TextEmbedding(name, specific_model_path=str(data / "minilm"), cache_dir=str(data))
    vectors = [*model.embed(passages), *model.query_embed("When does the boat go?")]
    return {"vectors": np.array(vectors)}


def piper(data: Path) -> dict[str, Any]:
    """Speaks two sentences, without the random noise that would make every run differ."""
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(data / "voice.onnx")
    chunks = voice.synthesize(" ".join(SENTENCES[:2]), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}


PROGRAMS = {program.__name__: program for program in (rapidocr, silero_vad, magika, fastembed, piper)}


def main(name: str, data: str, destination: str) -> None:
    import onnxruntime

    results = PROGRAMS[name](Path(data))
    record = {"results": results, "runtime": onnxruntime.InferenceSession.__module__.partition(".")[0]}
    Path(destination).write_bytes(pickle.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
