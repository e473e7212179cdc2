"""Quantise MiniLM with graphrt and with onnxruntime's quantisers, and compare each file with the float model.

usage: python -m tools.check quantization

onnxruntime runs every file, on the example's support messages. It fails unless graphrt's dynamic int8 is under 0.3 of
the size, and as close to the float model as the closest of onnxruntime's.
"""

import csv
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer

import graphrt
from tools.bench.workloads import minilm

MESSAGES = Path(__file__).parents[2] / "examples" / "support_messages.csv"
LARGEST_SHARE = 0.3


def sentences():
    """Each message as a batch of one."""
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    with MESSAGES.open(encoding="utf-8") as file:
        ids = [np.array([tokenizer.encode(row["message"]).ids]) for row in csv.DictReader(file)]
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in ids]


def writers(source, calibration):
    """Each way to quantise, as a function of the path to write."""

    class Batches(quantization.CalibrationDataReader):
        batches = iter(calibration)

        def get_next(self):
            return next(self.batches, None)

    def blocks(path):
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    def ours(*arguments):
        return lambda path: graphrt.edit.quantize(graphrt.load(source), *arguments).save(path)

    def dynamic(**options):
        return lambda path: quantization.quantize_dynamic(source, path, **options)

    static = {"op_types_to_quantize": ["MatMul", "Gather"]}
    return {
        ("dynamic int8", "graphrt"): ours("int8"),
        ("dynamic int8", "onnxruntime"): dynamic(),
        ("dynamic int8", "onnxruntime, per_channel"): dynamic(per_channel=True),
        ("dynamic int8", "onnxruntime, per_channel, reduce_range"): dynamic(per_channel=True, reduce_range=True),
        ("dynamic int8", "onnxruntime, per_channel, QUInt8"): dynamic(
            per_channel=True, weight_type=quantization.QuantType.QUInt8
        ),
        ("static int8", "graphrt"): ours("int8", calibration),
        ("static int8", "onnxruntime"): lambda path: quantization.quantize_static(source, path, Batches(), **static),
        ("int4", "graphrt"): ours("int4"),
        ("int4", "onnxruntime"): blocks,
    }


def tokens(path, batches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return [session.run(None, batch)[0][0] for batch in batches]


def closeness(found, wanted):
    """The relative error of the tokens' vectors, and the mean cosine between the sentences' embeddings."""
    error = np.linalg.norm(np.concatenate(found) - np.concatenate(wanted)) / np.linalg.norm(np.concatenate(wanted))
    ours, theirs = (np.array([vectors.mean(0) for vectors in side]) for side in (found, wanted))
    return error, np.mean((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1))


def main():
    logging.disable(logging.WARNING)
    source, batches = minilm(), sentences()
    calibration, held_out = batches[::8], batches[1::2]
    wanted, results = tokens(source, held_out), {}
    print("| scheme | quantiser | size | relative error | cosine |\n" + "| --- " * 5 + "|")
    for (scheme, name), write in writers(source, calibration).items():
        with tempfile.TemporaryDirectory() as scratch:
            write(path := Path(scratch, "model.onnx"))
            share = path.stat().st_size / source.stat().st_size
            error, cosine = closeness(tokens(path, held_out), wanted)
        print(f"| {scheme} | {name} | {share:.3f} | {error:.4f} | {cosine:.4f} |", flush=True)
        results[scheme, name] = share, error
    share, error = results["dynamic int8", "graphrt"]
    best = min(error for (scheme, _), (_, error) in results.items() if scheme == "dynamic int8")
    return int(share >= LARGEST_SHARE or error > best)


if __name__ == "__main__":
    sys.exit(main())
