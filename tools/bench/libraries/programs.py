"""Five programs as their libraries' users write them. They know nothing of graphrt.

    python programs.py NAME DATA_FOLDER RESULT_FILE

Each function imports its library and returns the job that is timed: load the models, then do one piece of work.
"""

import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Job = Callable[[], dict[str, Any]]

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


def rapidocr(data: Path) -> Job:
    """Reads a page of eight lines."""
    from rapidocr import RapidOCR

    def job() -> dict[str, Any]:
        page = RapidOCR()(data / "page.png")
        assert len(page.txts) == len(SENTENCES)
        return {"texts": list(page.txts), "boxes": page.boxes, "scores": np.array(page.scores)}

    return job


def silero_vad(data: Path) -> Job:
    """Finds the sentences in half a minute of speech, 32 ms at a call."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio = torch.from_numpy(np.load(data / "speech.npy"))

    def job() -> dict[str, Any]:
        model = load_silero_vad(onnx=True)
        spans = get_speech_timestamps(audio, model)
        assert len(spans) >= len(SENTENCES)
        return {"spans": spans, "probabilities": model.audio_forward(audio[:32000], 16000).numpy()}

    return job


def magika(data: Path) -> Job:
    """Names the types of a folder's files."""
    from magika import Magika

    def job() -> dict[str, Any]:
        found = Magika().identify_paths(sorted((data / "files").iterdir()))
        labels = [str(item.output.label) for item in found]
        assert len(set(labels)) > 5
        return {"labels": labels, "scores": np.array([item.score for item in found])}

    return job


def fastembed(data: Path) -> Job:
    """Embeds 32 passages with MiniLM, and then a query."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    passages = [" ".join((SENTENCES * 2)[start : start + count]) for start in range(8) for count in range(1, 5)]

    def job() -> dict[str, Any]:
        model = TextEmbedding(name, specific_model_path=str(data / "minilm"), cache_dir=str(data))
        vectors = [*model.embed(passages), *model.query_embed("When does the boat go?")]
        return {"vectors": np.array(vectors)}

    return job


def piper(data: Path) -> Job:
    """Speaks two sentences, without the random noise that would make every run differ."""
    from piper import PiperVoice, SynthesisConfig

    def job() -> dict[str, Any]:
        voice = PiperVoice.load(data / "voice.onnx")
        chunks = voice.synthesize(" ".join(SENTENCES[:2]), SynthesisConfig(noise_scale=0, noise_w_scale=0))
        return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}

    return job


PROGRAMS = {program.__name__: program for program in (rapidocr, silero_vad, magika, fastembed, piper)}


def main(name: str, data: str, destination: str) -> None:
    import onnxruntime

    job = PROGRAMS[name](Path(data))
    start, cpu_start = time.perf_counter(), time.process_time()
    results = job()
    record = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    record |= {"results": results, "runtime": onnxruntime.InferenceSession.__module__.partition(".")[0]}
    Path(destination).write_bytes(pickle.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
