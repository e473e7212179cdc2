"""SmolLM2-135M: generating in 4 bits beside llama.cpp's Q4_0, and a LoRA step beside PyTorch with PEFT.

usage: python -m tools.bench language [generate | tune] [--rounds N] [--llama-bench FILE] [--peft PYTHON]

generate: the milliseconds of a token after 16 and after 1,900 others, and of a prompt of 512. It needs llama.cpp's
llama-bench, built for this processor, and the package gguf. tune: the seconds of a step on four short chats, with rank
8 on every matrix of the layers, and the peak memory of the process.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PROMPT, STEPS, DEPTHS = 512, 32, (16, 1900)
TUNING_STEPS, RANK = 6, 8
_GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
}
_GGUF_NAMES |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
_GGUF_NAMES |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


def gguf_file():
    """With the types that llama-quantize gives Q4_0. It is for timing only, so it has no tokenizer."""
    import gguf
    import ml_dtypes  # noqa: F401  For the weights, which are bfloat16.
    from safetensors.numpy import load_file

    from tools.bench.workloads import MODELS
    from tools.decoders import published

    if (path := MODELS / "smollm2-q4_0.gguf").exists():
        return path
    config = json.loads((published("smollm2") / "config.json").read_text())
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
    for layer in range(config["num_hidden_layers"]):
        names |= {f"model.layers.{layer}.{theirs}": f"blk.{layer}.{own}" for theirs, own in _GGUF_NAMES.items()}
    types = gguf.GGMLQuantizationType
    for key, weight in load_file(published("smollm2") / "model.safetensors").items():
        name = names[key.removesuffix(".weight")]
        kind = types.F32 if weight.ndim == 1 else types.Q8_0 if name == "token_embd" else types.Q4_0
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.rename(path)


def llama_times(program, threads):
    def times(*arguments):
        command = [program, "-m", gguf_file(), "-t", threads, "-r", 2, "-fa", 1, "-o", "json", *arguments]
        rows = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
        return [min(row["samples_ns"]) / 1e6 / (row["n_gen"] or 1) for row in rows]

    return times("-p", 0, "-n", STEPS, "-d", ",".join(map(str, DEPTHS))) + times("-p", PROMPT, "-n", 0)


def own_times(decoder):
    """As llama-bench, it takes random tokens, and the better of two runs. Choosing the likeliest token is included."""
    tokens, times = np.random.default_rng(0).integers(100, 40_000, max(DEPTHS)).tolist(), []

    def best(work):
        marks = [time.perf_counter(), *(work() or time.perf_counter() for _ in range(2))]
        return 1e3 * np.diff(marks).min()

    def steps():
        cache.lengths, cache.used = np.array([depth]), depth
        for token in tokens[:STEPS]:
            decoder.read(cache, [token]).argmax()

    def prompt():
        decoder.read(decoder.start(), tokens[:PROMPT])

    for depth in DEPTHS:
        decoder.read(cache := decoder.start(), tokens[:depth])
        times.append(best(steps) / STEPS)
    return [*times, best(prompt)]


def generate(args):
    import graphrt
    from graphrt.tasks.language.decoder import Decoder
    from tools.decoders import fetch

    if not (program := shutil.which(args.llama_bench)):
        raise SystemExit(f"There is no {args.llama_bench}. Build llama.cpp with GGML_NATIVE, and give --llama-bench.")
    decoder = Decoder(graphrt.load(fetch("smollm2-int4") / "model.onnx", threads=args.threads))
    rounds = np.array([(own_times(decoder), llama_times(program, args.threads)) for _ in range(args.rounds)])
    (ours, theirs), ratios = np.median(rounds, 0), np.median(rounds[:, 0] / rounds[:, 1], 0)
    print(f"| milliseconds, on {args.threads} threads | graphrt | llama.cpp | ratio |\n| --- | ---: | ---: | ---: |")
    titles = [*(f"a token after {depth:,}" for depth in DEPTHS), f"a prompt of {PROMPT}"]
    for row in zip(titles, ours, theirs, ratios, strict=True):
        print("| {} | {:.2f} | {:.2f} | {:.2f} |".format(*row), flush=True)


def own_steps(folder, scratch):
    """The step of `finetune`. It leaves its batches for the peer."""
    import jax

    import graphrt
    from graphrt.tasks.examples import gathered
    from graphrt.tasks.language_model import TASK
    from graphrt.tasks.options import Options
    from graphrt.tasks.running import optimizer_for
    from graphrt.tasks.source import open_source
    from tools.decoders.facts import write_chats

    source, data, marks = open_source(folder, {}), write_chats(Path(scratch, "chats.jsonl")), []
    examples = gathered(TASK.read(source, data, Options()), data)
    job = TASK.job(source, examples, examples, Options())
    batches = list(job.batches.shuffled(job.defaults["batch_size"], 0, range(TUNING_STEPS)))
    np.save(Path(scratch, "batches.npy"), [(inputs["input_ids"], targets) for inputs, targets in batches])
    options = {"fetch": job.fetch, "freeze": job.frozen, "lora": RANK, "epoch_steps": 1, "progress": False}
    with jax.enable_x64(True):
        trained = graphrt.train(
            job.trained, job.loss, batches, optimizer_for(1e-3, 48), callback=lambda _: marks.append(_now()), **options
        )
    print(json.dumps([marks, trained.losses[0]]))


def peft_steps(folder, scratch):
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")).train()
    weights, marks, losses = [weight for weight in model.parameters() if weight.requires_grad], [], []
    optimizer = torch.optim.Adam(weights, 1e-3)
    for ids, targets in torch.from_numpy(np.load(Path(scratch, "batches.npy"))):
        logits = model(ids, use_cache=False).logits
        (loss := torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        marks.append(_now())
        losses.append(loss.item())
    print(json.dumps([marks, losses[0]]))


def _now():
    return time.perf_counter(), time.process_time()


def tune(args):
    from tools import peers
    from tools.decoders import fetch, published

    sides = {
        "graphrt": (sys.executable, "own_steps", fetch("smollm2")),
        "PEFT": (args.peft or peers.python("peft"), "peft_steps", published("smollm2")),
    }
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for side, (python, function, folder) in sides.items():
            code = f"import sys, tools.bench.language as bench; bench.{function}(*sys.argv[1:])"
            with subprocess.Popen([python, "-c", code, folder, scratch], stdout=subprocess.PIPE) as process:
                (marks, loss), usage = json.loads(process.stdout.read()), os.wait4(process.pid, 0)[2]
            seconds = map(statistics.median, np.diff(marks, axis=0).T)
            rows[side] = np.array([*seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), loss])
    print("| | a step, s | its CPU time, s | peak memory, MB | first loss |\n| --- | ---: | ---: | ---: | ---: |")
    for side, row in (rows | {"ratio": rows["graphrt"] / rows["PEFT"]}).items():
        print(f"| {side} | {' | '.join(f'{value:.4g}' for value in row)} |")
    if not np.isclose(rows["graphrt"][-1], rows["PEFT"][-1], rtol=1e-3):
        raise SystemExit("The first losses differ, so the two sides do not take the same step.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("generate", "tune"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for generating")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="FILE")
    parser.add_argument("--peft", metavar="PYTHON", help="an interpreter that has PEFT (default: one is set up)")
    args = parser.parse_args()
    for part in (tune, generate):  # A child's peak starts at its parent's.
        if args.part in (None, part.__name__):
            part(args)


if __name__ == "__main__":
    main()
