"""Run a model with Paddle's own predictor. Its outputs are saved in order.

usage: PADDLE_PYTHON tools/check/paddle_edits/predict.py FOLDER INPUT.npy OUTPUTS.npz
"""

import sys
from pathlib import Path

import numpy as np
from paddle import inference


def config_for(folder):
    for weights in folder.glob("*.pdiparams"):
        program = next(path for path in map(weights.with_suffix, (".json", ".pdmodel")) if path.exists())
        return inference.Config(str(program), str(weights))
    if (folder / "__params__").exists():
        return inference.Config(str(folder / "__model__"), str(folder / "__params__"))
    return inference.Config(str(folder))


def main(folder, source, destination):
    config = config_for(Path(folder))
    config.disable_glog_info()
    config.disable_mkldnn()  # With it, Paddle 3.3 fails on the published PP-OCRv4 detector.
    config.delete_pass("self_attention_fuse_pass")  # In Paddle 2.6 it crashes on a CPU without AVX-512.
    predictor = inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(np.load(source))
    predictor.run()
    np.savez(destination, *(predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()))


if __name__ == "__main__":
    main(*sys.argv[1:])
