"""Stream text from a decoder with a cache, and print how many tokens it makes in a second.

    python examples/generate.py model.onnx tokenizer.json "The capital of France is"

The model's inputs and outputs have the names that Optimum and onnxruntime-genai give them.
"""

import argparse
import itertools
import sys
import time

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import graphrt

PAST, PRESENT = "past_key_values.", "present."
ENDS = ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|end|>", "</s>", "<eos>")


def generate(model, tokens, choose):
    """Yield one token after another. Each step's `present` is the next step's `past`."""
    types = {item.name: item.type for item in model.program.inputs}
    cache = {
        name: np.zeros((1, kind.shape[1], 0, kind.shape[3]), kind.dtype)
        for name, kind in types.items()
        if name.startswith(PAST)
    }
    seen = 0
    while True:
        start, seen = seen, seen + len(tokens)
        inputs = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, seen), np.int64),
            "position_ids": np.arange(start, seen)[None],
        }
        outputs = model.run({name: value for name, value in inputs.items() if name in types} | cache)
        cache = {name: outputs[name.replace(PAST, PRESENT)] for name in cache}
        tokens = [choose(outputs["logits"][0, -1])]
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=100, help="the most to make (default: 100)")
    parser.add_argument("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()

    model, tokenizer = graphrt.load(args.model), Tokenizer.from_file(args.tokenizer)
    prompt, ends = tokenizer.encode(args.prompt).ids, set(map(tokenizer.token_to_id, ENDS))
    if not prompt or args.tokens < 1:
        parser.error("It needs a prompt, and at least one token to make.")
    if not any(item.name.startswith(PAST) for item in model.program.inputs):
        parser.error(f"{args.model} has no input named {PAST}*. Export it with its cache.")
    rng = np.random.default_rng(args.seed)

    def choose(logits):
        return int(np.argmax(logits + args.temperature * rng.gumbel(size=len(logits)) if args.temperature else logits))

    stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
    for token in prompt:
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    for token in itertools.islice(generate(model, prompt, choose), args.tokens):
        times.append(time.perf_counter())
        if token in ends:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print(flush=True)
    print(f"The first token took {times[1] - times[0]:.2f} s, with packing the weights.", file=sys.stderr)
    if more := len(times) - 2:
        print(f"{more} more came at {more / (times[-1] - times[1]):.1f} tokens a second.", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except graphrt.GraphrtError as error:
        sys.exit(str(error))
