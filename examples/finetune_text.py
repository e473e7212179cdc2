"""Make a classifier of MiniLM, which tells whether a customer's problem is solved, from a CSV file.

    python examples/finetune_text.py build/examples/text

The model comes from huggingface.co. The messages in support_messages.csv are model-written and model-labelled.
"""

import csv
import json
from pathlib import Path

import numpy as np
from finetuning import conclude, embeddings, enter_folder, fetch_minilm, run, run_on_texts, write_csv
from sklearn.linear_model import LogisticRegression

MESSAGES = Path(__file__).resolve().with_name("support_messages.csv")


def messages(split):
    """The texts and their labels."""
    with MESSAGES.open(encoding="utf-8") as file:
        return np.array([(row["message"], row["label"]) for row in csv.DictReader(file) if row["split"] == split]).T


def main():
    enter_folder(__doc__)
    fetch_minilm()
    (texts, labels), (new_texts, new_labels) = messages("train"), messages("test")
    write_csv("reviews.csv", ["message", "label"], zip(texts, labels, strict=True))

    run("graphrt finetune minilm.onnx --data reviews.csv -o classifier.onnx")
    run("graphrt predict classifier.onnx 'It works again, thank you.' 'Still no sign of my order.'")

    probe = LogisticRegression(C=10).fit(embeddings("minilm.onnx", texts), labels)
    before = probe.score(embeddings("minilm.onnx", new_texts), new_labels)
    logits, _, metadata = run_on_texts("classifier.onnx", new_texts)
    after = np.mean(np.array(json.loads(metadata["labels"]))[logits.argmax(1)] == new_labels)
    conclude(
        f"Accuracy on {len(new_texts)} new messages in onnxruntime: {before:.2f} for a logistic regression on the "
        f"original's embeddings, and {after:.2f} for the result.",
        after > before,
    )


if __name__ == "__main__":
    main()
