"""Tagging beside its peers: entities and F1 beside seqeval's, and an untouched BERT-NER export beside transformers."""

import random
import tempfile
import warnings
from pathlib import Path

from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities

import graphrt
from graphrt.tasks.tagging.tags import entities_in

NAME, FOLDER = "dslim/bert-base-NER", Path.home() / ".cache/graphrt-models/bert-ner"
TEXTS = [
    "Marie Curie moved from Warsaw to Paris in 1891, and later taught at the Sorbonne.",
    "The U.S. Geological Survey and NASA launched Landsat from Vandenberg, California.",
    "Srinivasa Ramanujan wrote to G. H. Hardy at Trinity College from Kumbakonam.",
    "Zürich's Eidgenössische Technische Hochschule hired Albert Einstein in 1912.",
    "  Nothing  is named\there.",
]
CONLL = """Marie/B-PER Curie/I-PER left/O Warsaw/B-LOC for/O the/O Sorbonne/B-ORG ./O
The/O U.S./B-ORG Geological/I-ORG Survey/I-ORG is/O in/O Reston/B-LOC ,/O Virginia/B-LOC ./O
Jean-Paul/B-PER Sartre/I-PER refused/O the/O Nobel/B-MISC Prize/O ./O
Amazon/B-LOC floods/O reached/O Manaus/B-LOC ./O"""


def chunks():
    rng = random.Random(0)
    for prefixes in ("I", "BI", "BIES"):
        for _ in range(3000):
            tags = rng.choices(["O", *(f"{prefix}-{label}" for prefix in prefixes for label in "xy")], k=8)
            assert [(label, start, end - 1) for start, end, label in entities_in(tags)] == get_entities(tags), tags
    print("9,000 random rows of tags hold the same entities as for seqeval.")


def exported(network, tokenizer):
    import torch

    if not (path := FOLDER / "model.onnx").exists():
        network.config.save_pretrained(FOLDER), tokenizer.save_pretrained(FOLDER)
        inputs = dict(tokenizer(TEXTS[:2], padding=True, return_tensors="pt"))
        names = ["input_ids", "attention_mask", "token_type_ids"]
        dynamic = {name: {0: "batch", 1: "tokens"} for name in (*names, "logits")}
        options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": dynamic, "dynamo": False}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, tuple(map(inputs.get, names)), path, **options)
    return path


def bert():
    import transformers

    peer = transformers.pipeline("token-classification", NAME, aggregation_strategy="first")
    path, count, error = exported(peer.model, peer.tokenizer), 0, 0
    for text, result in zip(TEXTS, graphrt.predict(path, TEXTS), strict=True):
        for ours, theirs in zip(result["entities"], peer(text), strict=True):
            assert [ours[key] for key in ("label", "start", "end")] == [
                theirs[k] for k in ("entity_group", "start", "end")
            ]
            count, error = count + 1, max(error, abs(ours["score"] - theirs["score"]))
    print(f"{count} entities are those of transformers, and their scores differ by at most {error:.1e}.")
    assert count and error < 1e-4

    rows, true, found = [[pair.split("/") for pair in line.split()] for line in CONLL.splitlines()], [], []
    for words, tags in (zip(*row, strict=True) for row in rows):
        encoding = peer.tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
        best = peer.model(**encoding).logits[0].argmax(1).tolist()
        true.append(list(tags))
        found.append([peer.model.config.id2label[best[encoding.word_ids().index(n)]] for n in range(len(words))])
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "test.conll")).write_text("\n\n".join("\n".join(map(" ".join, row)) for row in rows))
        ours, theirs = graphrt.evaluate(path, data)["f1"], f1_score(true, found)
    print(f"evaluate gives an F1 of {ours:.4f}, and transformers with seqeval {theirs:.4f}.")
    assert abs(ours - theirs) < 1e-9 and 0 < ours < 1


if __name__ == "__main__":
    chunks()
    bert()
