"""Convert Paddle models with paddle2onnx, for comparison. This runs under paddle2onnx's Python, not graphrt's.

usage: PYTHON tools/check/writer/paddle2onnx_export.py DESTINATION FOLDER...     writes DESTINATION/FOLDER.OPSET.onnx
"""

import multiprocessing
import sys
from pathlib import Path

import paddle2onnx

OPSETS = (17, 19)  # It raises either where an op needs that.
SECONDS = 60


def export(folder, path, opset):
    """Its last step, constant folding, installs packages by itself, and onnxruntime folds anyway."""
    model = next(file for pattern in ("*.json", "*.pdmodel", "__model__") for file in folder.glob(pattern))
    paddle2onnx.export(str(model), str(model.with_suffix(".pdiparams")), str(path), opset, optimize_tool=None)


def main(destination, *folders):
    """It may abort or hang on a model, so each gets a process."""
    for folder in map(Path, folders):
        for opset in OPSETS:
            path = Path(destination, f"{folder.name}.{opset}.onnx")
            child = multiprocessing.get_context("fork").Process(target=export, args=(folder, path, opset))
            child.start()
            child.join(SECONDS)
            child.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
