"""What checks and benchmarks need from outside: the corpus, and peers that need a Python of their own."""

import os
import subprocess
import sys
import venv
from pathlib import Path

_PADDLE_3 = ["paddlepaddle==3.3.1", "setuptools"]
REQUIREMENTS = {
    "paddle2": ["paddlepaddle==2.6.2", "numpy<2", "setuptools"],
    "peft": ["peft", "torch", "transformers"],
    "paddle3": _PADDLE_3,
    "paddle2onnx": [*_PADDLE_3, "paddle2onnx==2.1.0", "packaging"],
    "vision": ["torch", "torchvision", "timm", "sentence-transformers", "ultralytics", "onnx"],
}


def python(name: str) -> Path:
    """The interpreter of .venv-NAME, which is set up on first use."""
    folder = Path(__file__).parents[1] / f".venv-{name}"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def corpus() -> Path:
    return Path(os.environ.get("GRAPHRT_CORPUS") or sys.exit("Set GRAPHRT_CORPUS to the folder of reference models."))
