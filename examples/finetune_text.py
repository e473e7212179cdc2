"""Fine-tune MiniLM's ONNX file, under a new head, to tell whether a customer's problem is solved.

    python examples/finetune_text.py minilm-tuned.onnx

The model comes from huggingface.co. The messages in support_messages.csv are model-written and model-labelled.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
STATES = "last_hidden_state"
STEPS = 75


def read_messages(split):
    """The model's inputs, and a label for each message: 1 if the problem is solved."""
    with Path(__file__).with_name("support_messages.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # To the longest, so that all batches have one shape.
    encoded = tokenizer.encode_batch([row["message"] for row in rows])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(item, field) for item in encoded]) for name, field in fields.items()}
    return inputs, np.array([row["label"] == "solved" for row in rows], "int32")


def classify(states, mask, head):
    """The logits, from the mean of a message's token states."""
    mask = mask[..., None]
    return (states * mask).sum(1) / mask.sum(1) @ head["head.weight"] + head["head.bias"]


def loss(outputs, labels, extra):
    logits = classify(outputs[STATES], outputs["attention_mask"], extra)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("destination", type=Path, help="the ONNX file to write; the head goes beside it")
    args = parser.parse_args()

    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    model = graphrt.load(source)
    (inputs, labels), (test_inputs, test_labels) = read_messages("train"), read_messages("test")

    def batch(step):
        rows = np.random.default_rng(step).choice(len(labels), 16, replace=False)
        return {name: array[rows] for name, array in inputs.items()}, labels[rows]

    def report(when, model, head):
        logits = classify(model.run(test_inputs)[STATES], test_inputs["attention_mask"], head)
        right = (logits.argmax(1) == test_labels).sum()
        held_out = optax.softmax_cross_entropy_with_integer_labels(logits, test_labels).mean()
        print(f"{when}: {right} of {len(test_labels)} held-out messages right, loss {held_out:.3f}")

    # First the head alone, so that its early, large errors do not disturb the encoder.
    head = {"head.weight": np.zeros((384, 2), "float32"), "head.bias": np.zeros(2, "float32")}
    common = {"steps": STEPS, "fetch": [STATES, "attention_mask"]}
    head = graphrt.train(model, loss, batch, optax.adam(1e-2), extra=head, freeze="*", **common).extra
    report("New head only", model, head)

    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-4, STEPS // 10, STEPS))
    trained = graphrt.train(model, loss, batch, optimizer, extra=head, freeze="embeddings.*", **common)
    graphrt.export_weights(trained.params, source, args.destination)
    graphrt.save_combine(trained.extra, args.destination.with_suffix(".head.safetensors"))
    report("Fine-tuned", graphrt.load(args.destination), trained.extra)


if __name__ == "__main__":
    main()
