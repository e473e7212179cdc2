"""Make a tagger of scientists, towns and dishes from MiniLM, with a CoNLL file.

    python examples/finetune_tagger.py build/examples/tagger

The model comes from huggingface.co. The sentences are put together here, from model-written lists. Those that score the
result have only names that training never saw.
"""

import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
from finetuning import conclude, enter_folder, fetch_minilm, run
from seqeval.metrics import f1_score
from tokenizers import Tokenizer

NAMES = {
    "PERSON": """Marie Curie, Isaac Newton, Ada Lovelace, Niels Bohr, Darwin, Emmy Noether, Alan Turing, Kepler,
        Lise Meitner, Michael Faraday, Rosalind Franklin, Euler, Max Planck, Sophie Germain, Gregor Mendel, Pasteur,
        Grace Hopper, Enrico Fermi, Galileo, John von Neumann, Dorothy Hodgkin, Paul Dirac, Barbara McClintock, Gauss,
        Nikola Tesla, Mary Anning, Srinivasa Ramanujan, Caroline Herschel, Lavoisier, Hideki Yukawa,
        James Clerk Maxwell, Vera Rubin""",
    "TOWN": """Lisbon, Buenos Aires, Nairobi, Oslo, Kuala Lumpur, Krakow, San Diego, Hanoi, Marseille, Cape Town, Quito,
        Utrecht, New Orleans, Tbilisi, Osaka, Addis Ababa, Bergen, Rio de Janeiro, Leeds, Chennai, Salt Lake City, Graz,
        Dakar, Adelaide, Tallinn, La Paz, Seville, Winnipeg, Hong Kong, Casablanca, Bologna, Santa Fe""",
    "DISH": """paella, onion soup, sushi, fish and chips, risotto, apple pie, goulash, pad thai, falafel, ramen,
        chicken curry, moussaka, pea soup, lasagne, tacos, fried rice, borscht, couscous, beef stew, pierogi, gazpacho,
        carrot cake, dumplings, potato salad, ratatouille, pancakes, lentil soup, biryani, spring rolls, gnocchi,
        rice pudding, tiramisu""",
}
SENTENCES = [
    "We read a book about PERSON on the train to TOWN .",
    "A street in TOWN is named after PERSON .\n    ",
    "They serve DISH and DISH in TOWN .",
    "I had DISH after the talk on PERSON .",
    "Is there good DISH in TOWN ?\n    ",
    "The museum shows letters by PERSON and PERSON .",
    "The flight from TOWN to TOWN was late .",
    "She wrote about PERSON .\n    ",
    "He told us about DISH .",
    "We talked about TOWN all evening .",
    "Nobody had heard of PERSON .",
    "Nobody had heard of DISH .\n    ",
    "My favourite is TOWN .",
    "My favourite is DISH .",
    "PERSON was the subject of the lecture .",
    "TOWN was cold and wet .\n    ",
    "The shop is closed on Sundays .",
    "The DISH was cold , so we left .",
]


def sentences(count, new):
    """(words, tags), with the last quarter of the names if `new`, and else with the others."""
    rng = random.Random(new)
    for _ in range(count):
        words, tags = [], []
        for word in rng.choice(SENTENCES).split():
            names = NAMES.get(word, "").split(",")
            parts = rng.choice(names[24:] if new else names[:24]).split() if word in NAMES else [word]
            words += parts
            tags += [f"{'I' if place else 'B'}-{word}" for place in range(len(parts))] if word in NAMES else ["O"]
        yield words, tags


def main():
    enter_folder(__doc__)
    fetch_minilm()
    lines = ("".join(map("{} {}\n".format, words, tags)) for words, tags in sentences(500, new=False))
    Path("train.conll").write_text("\n".join(lines), encoding="utf-8")

    run("graphrt finetune minilm.onnx --data train.conll --tokenizer tokenizer.json -o tagger.onnx")
    run("graphrt predict tagger.onnx 'They serve gnocchi in Santa Fe.'")

    session, tokenizer = onnxruntime.InferenceSession("tagger.onnx"), Tokenizer.from_file("tokenizer.json")
    names, true, found = json.loads(session.get_modelmeta().custom_metadata_map["labels"]), [], []
    tokenizer.no_padding()
    for words, tags in sentences(200, new=True):
        ids = np.array([(encoding := tokenizer.encode(words, is_pretokenized=True)).ids])
        (logits,) = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        true.append(tags)
        found.append([names[logits[0, encoding.word_ids.index(word)].argmax()] for word in range(len(words))])
    figure = f1_score(true, found)
    conclude(f"onnxruntime reaches an entity F1 of {figure:.3f} on names that training never saw.", figure >= 0.9)


if __name__ == "__main__":
    main()
