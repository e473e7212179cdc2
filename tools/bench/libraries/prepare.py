"""Install the libraries, and make the programs' inputs. Both are kept in the models' cache folder."""

import csv
import json
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from tools.bench.libraries.programs import SENTENCES
from tools.bench.workloads import MODELS, RAPIDOCR

LIBRARIES = [RAPIDOCR, "silero-vad==6.3", "magika==1.0.3", "fastembed==0.10.0", "piper-tts==1.8.0"]
ROOT = Path(__file__).parents[3]
ENVIRONMENT, DATA = MODELS / "drop-in" / "venv", MODELS / "drop-in" / "data"
PYTHON = ENVIRONMENT / "bin" / "python"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def install_libraries() -> None:
    """Into an environment of their own, which sees this one's packages and changes none of them."""
    stamp, wanted = ENVIRONMENT / "installed.txt", "\n".join([*LIBRARIES, sys.prefix])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (next(ENVIRONMENT.glob("lib/*/site-packages")) / "outer.pth").write_text("".join(lines))
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *LIBRARIES], check=True)
    stamp.write_text(wanted)


def make_data() -> None:
    """Needs the libraries. The speech is written last, and marks the folder as complete."""
    shutil.rmtree(DATA, ignore_errors=True)
    (DATA / "minilm" / "onnx").mkdir(parents=True)
    for name in (
        "onnx/model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), DATA / "minilm" / name)
    for suffix in ("", ".json"):
        shutil.copyfile(hf_hub_download("rhasspy/piper-voices", VOICE + suffix), DATA / f"voice.onnx{suffix}")
    page = Image.new("RGB", (960, 540), "white")
    for index, sentence in enumerate(SENTENCES):
        ImageDraw.Draw(page).text((30, 30 + 60 * index), sentence, "black", font_size=30)
    page.save(DATA / "page.png")
    _write_files(DATA / "files", page)
    np.save(DATA / "speech.npy", _speech())


def _write_files(folder: Path, page: Image.Image) -> None:
    folder.mkdir()
    for name in ("README.md", "LICENSE", "Makefile", "pyproject.toml", "graphrt/model.py", "tools/check/install.sh"):
        shutil.copy(ROOT / name, folder)
    for suffix in ("png", "jpg", "gif", "pdf"):
        page.save(folder / f"page.{suffix}")
    rows = [{"line": index, "text": sentence} for index, sentence in enumerate(SENTENCES)]
    (folder / "rows.json").write_text(json.dumps(rows, indent=2))
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row.values() for row in rows)
    with zipfile.ZipFile(folder / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(ROOT / "README.md", "README.md")


def _speech() -> np.ndarray:
    """The sentences at 16 kHz, with a pause after each."""
    from piper import PiperVoice
    from scipy.signal import resample_poly

    voice = PiperVoice.load(DATA / "voice.onnx")
    rate = voice.config.sample_rate
    parts = [np.pad(chunk.audio_float_array, (0, rate // 2)) for chunk in voice.synthesize(" ".join(SENTENCES))]
    return resample_poly(np.concatenate(parts), 16000, rate).astype(np.float32)


def prepare() -> None:
    install_libraries()
    if not (DATA / "speech.npy").exists():
        subprocess.run([PYTHON, "-m", "tools.bench.libraries.prepare"], cwd=ROOT, check=True)


if __name__ == "__main__":
    make_data()
