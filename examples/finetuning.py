"""What the examples of `graphrt finetune` share: a folder to work in, the command, and MiniLM under onnxruntime."""

import argparse
import csv
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def enter_folder(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the model, the data and the result go")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def run(command):
    """Run a graphrt command as a user would."""
    print(f"$ {command}", flush=True)
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True)


def conclude(finding, good_enough):
    print(finding)
    if not good_enough:
        raise SystemExit("That is less than this example should reach.")


def write_csv(path, header, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def fetch_minilm():
    for source, name in (("onnx/model.onnx", "minilm.onnx"), ("tokenizer.json", "tokenizer.json")):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", source), name)


def run_on_texts(model, texts):
    """The model's first output in onnxruntime, the mask of the tokens, and the model's metadata."""
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(list(texts))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(item, field) for item in encoded]) for name, field in fields.items()}
    session = onnxruntime.InferenceSession(model)
    return session.run(None, inputs)[0], inputs["attention_mask"], session.get_modelmeta().custom_metadata_map


def embeddings(model, texts):
    """The mean of each text's token states, at length 1."""
    states, mask, _ = run_on_texts(model, texts)
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
