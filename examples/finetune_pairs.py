"""Teach MiniLM an office's nicknames for its machines, from pairs of a question and the page that answers it.

    python examples/finetune_pairs.py build/examples/pairs

The model comes from huggingface.co. The pairs are put together here.
"""

import itertools

import numpy as np
from finetuning import conclude, embeddings, enter_folder, fetch_minilm, run, write_csv

MACHINES = {
    **{"badger": "printer", "comet": "scanner", "walrus": "router", "maple": "projector", "falcon": "shredder"},
    **{"pebble": "dishwasher", "tango": "elevator", "otter": "thermostat", "violet": "server", "bishop": "alarm"},
    **{"cactus": "fridge", "harbor": "camera", "mango": "boiler", "raven": "telephone", "igloo": "microwave"},
}
NEEDS = {
    "How do I restart the {}?": "Rebooting the {}",
    "Who can fix the {}?": "Repairs to the {}",
    "The {} is dirty.": "Cleaning the {}",
    "Where is the {}?": "Location of the {}",
    "What did we pay for the {}?": "Price of the {}",
    "Is the {} dangerous?": "Safety notes on the {}",
    "The {} is too loud.": "Noise from the {}",
    "Can I reserve the {}?": "Booking the {}",
    "How old is the {}?": "Age of the {}",
    "Can we throw out the {}?": "Disposal of the {}",
    "How do I set up the {}?": "Installing the {}",
    "Am I allowed to use the {}?": "Permissions for the {}",
}


def recall(model, pairs, pages):
    """The share of questions whose nearest page, of all, is the right one."""
    nearest = (embeddings(model, pairs[:, 0]) @ embeddings(model, pages).T).argmax(1)
    return np.mean(pages[nearest] == pairs[:, 1])


def main():
    enter_folder(__doc__)
    fetch_minilm()
    combined = itertools.product(NEEDS.items(), MACHINES.items())
    pairs = [(question.format(nickname), page.format(machine)) for (question, page), (nickname, machine) in combined]
    pairs = np.random.default_rng(0).permutation(pairs)
    write_csv("pairs.csv", ["question", "answer"], pairs[40:])

    run("graphrt finetune minilm.onnx --data pairs.csv --lora 8 -o mine.onnx")

    before, after = (recall(model, pairs[:40], pairs[:, 1]) for model in ("minilm.onnx", "mine.onnx"))
    finding = (
        f"Recall at 1 of 40 new questions among {len(pairs)} pages in onnxruntime: {before:.2f}, and now {after:.2f}."
    )
    conclude(finding, after > before + 0.2)


if __name__ == "__main__":
    main()
