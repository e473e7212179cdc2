"""Language models beside transformers: greedy text and perplexity; and facts that fine-tuning must teach.

usage: python -m tools.check language [greedy [DECODER...] | facts [DECODER] [--keep FOLDER]]
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import graphrt
from tools.decoders import fetch, published
from tools.decoders.facts import FACTS, write_chats

TOKENS = 64
TEXT = "The lighthouse stood at the end of a long spit of shingle, and"
CHAT = [{"role": "user", "content": "Why is the sea salty? Explain it in detail."}]


def verdict(passed, what):
    print(f"{'ok  ' if passed else 'FAIL'} {what}", flush=True)
    return passed


def greedy(name, scratch):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(published(name))
    peer = transformers.AutoModelForCausalLM.from_pretrained(published(name), dtype=torch.float32)
    model, prompts = graphrt.load(fetch(name) / "model.onnx"), [TEXT, CHAT][: 1 + bool(tokenizer.chat_template)]
    texts = []
    for prompt in prompts:
        is_chat = prompt is CHAT
        spelt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True) if is_chat else prompt
        inputs = tokenizer(spelt, return_tensors="pt", add_special_tokens=not is_chat)
        new = peer.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        found = "".join(graphrt.generate(model, prompt, TOKENS))
        yield verdict(found == texts[-1], f"{name}: {len(new)} tokens after a {'chat' if is_chat else 'text'}")
    batch = [result["text"] for result in graphrt.predict(model, [*prompts, "Once"], max_tokens=TOKENS)]
    yield verdict(batch[:-1] == texts, f"{name}: the same in a batch")

    long = " ".join([TEXT, *texts] * 4)
    (data := scratch / "text.jsonl").write_text(json.dumps({"text": long}), encoding="utf-8")
    with torch.no_grad():
        ids = tokenizer(long, return_tensors="pt")["input_ids"]
        expected = math.exp(peer(ids, labels=ids).loss)
    found = graphrt.evaluate(model, data)["perplexity"]
    what = f"{name}: a perplexity of {found:.5f} on {ids.shape[1]} tokens, beside {expected:.5f}"
    yield verdict(math.isclose(found, expected, rel_tol=1e-4), what)


def facts(name, scratch):
    """The three commands of the manual, with their defaults."""
    data, tuned, small = write_chats(scratch / "chats.jsonl"), scratch / "mine.onnx", scratch / "small.onnx"
    command = [sys.executable, "-m", "graphrt"]
    subprocess.run([*command, "finetune", fetch(name), "--data", data, "-o", tuned], check=True)
    subprocess.run([*command, "convert", tuned, "--quantize", "int4", "--data", data, "-o", small], check=True)
    for path in (tuned, small):
        model = graphrt.load(path)
        for (_, _, fact), question in FACTS.items():
            answer = "".join(graphrt.generate(model, [{"role": "user", "content": question}], 32))
            yield verdict(fact in answer, f"{path.name}: {question} {answer}")
        yield verdict(_agrees_with_onnxruntime(model, path), f"{path.name}: onnxruntime chooses the same tokens")


def _agrees_with_onnxruntime(model, path):
    import onnxruntime

    from graphrt.tasks.language.generation import Talk

    speaker = Talk(model).speaker
    question = [{"role": "user", "content": next(iter(FACTS.values()))}]
    answer = {"role": "assistant", "content": "".join(graphrt.generate(model, question, 32))}
    tokens, scored = speaker.language.example([*question, answer])
    inputs = speaker.decoder.layout.whole_inputs(tokens[None])
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], inputs)
    return np.array_equal(logits[0, :-1].argmax(1)[scored[1:]], tokens[scored])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("greedy", "facts"))
    parser.add_argument("names", nargs="*", metavar="DECODER")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the files there")
    args, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for part, names in ((greedy, ["smollm2", "smollm2-pytorch", "gpt2"]), (facts, ["smollm2"])):
            for name in (args.names or names) if args.part in (None, part.__name__) else ():
                results += part(name, args.keep or Path(scratch))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
