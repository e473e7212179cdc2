"""Tags and spans in every form, words and windows, and an encoder that learns to tag."""

import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import graphrt
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Recipe, Text, with_recipe
from graphrt.tasks.tagging.reading import has_entities, read_examples
from graphrt.tasks.tagging.tags import entities_in

TAGS = ("O", "B-TOWN", "I-TOWN", "B-DISH", "I-DISH")
TOKENS = {"?": 0, "<s>": 0, "</s>": 0, "in": 0, "San": 1, "Jose": 2, "Os": 1, "##lo": 3, "##,": 0, "rice": 3, "pie": 4}


def with_table(table, length=8, **recipe):
    """A token's output is its row of `table`."""
    tokenizer = Tokenizer(models.WordPiece({token: n for n, token in enumerate(TOKENS)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    b = graphrt.Builder()
    b.output("y", b.op("gather", b.param("table", table.shape, "float32"), b.input("input_ids", ["n", "t"], "int64")))
    b.input("attention_mask", ["n", "t"], "int64")
    model = graphrt.Model(b.build(), {"table": np.float32(table)})
    model.metadata = with_recipe({}, Recipe(text=Text(tokenizer.to_str(), max_length=length), **recipe))
    return model


def tagger(**options):
    return with_table(np.log(np.eye(5)[list(TOKENS.values())] * 5 + 1), classes=TAGS, **options)


def entities(model, item):
    return [(each["label"], each["start"], each["end"]) for each in next(graphrt.predict(model, [item]))["entities"]]


def read(name, text, classes=(), **options):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return [example[:2] for example in read_examples(Path(name), classes, Options(**options))]


@pytest.mark.parametrize(
    "tags",
    ["B-x I-x O B-y B-y", "I-x I-x O I-y B-y", "B-x E-x O S-y S-y", "B-x L-x O U-y U-y", "x x O y B-y"],
)
def test_every_scheme_marks_the_same_entities(tags):
    assert list(entities_in(tags.split())) == [(0, 2, "x"), (3, 4, "y"), (4, 5, "y")]


WORDS = ("in", "San", "Jose"), ((3, 11, "TOWN"),)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "in O\nSan B-TOWN\nJose I-TOWN"),
        (
            "a.txt",
            "\ufeff-DOCSTART- -X- -X- O\r\n\r\nin IN B-PP O\r\nSan NNP B-NP I-TOWN\r\nJose NNP I-NP I-TOWN\r\n\r\n",
        ),
        ("a.tsv", "word\ttag\n# id = 1\nin\tO\nSan\tB-TOWN \nJose\tE-TOWN\n\t\n"),
        ("a.iob", "1\tin\tO\n2\tSan\tB-TOWN\n3\tJose\tI-TOWN\n"),
        ("a.jsonl", '{"tokens": ["in", "San", "Jose"], "tags": ["O", "B-TOWN", "I-TOWN"]}'),
        ("a.jsonl", '{"id": 1, "words": ["in", "San", "Jose"], "ner_tags": [0, 1, 2]}'),
    ],
)
def test_words_with_tags(name, text):
    assert read(name, text, TAGS) == [WORDS] and has_entities(Path(name))


@pytest.mark.parametrize(
    "spans",
    [{"spans": [{"start": 3, "end": 11, "label": "TOWN"}], "tokens": [{}]}, {"label": [[2, 11, "TOWN"]]}],
)
def test_spans(spans):
    assert read("a.jsonl", json.dumps({"text": "in San Jose"} | spans)) == [("in San Jose", WORDS[1])]
    assert has_entities(Path("a.jsonl"))


def test_tables_of_labels_are_not_entities():
    for name, text in (("a.jsonl", '{"text": "a", "labels": ["b"]}'), ("a.tsv", "text\tlabel\nfine\tO\n")):
        Path(name).write_text(text)
        assert not has_entities(Path(name))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "in O\nSan\nJose I-TOWN", "line 2 has 1 columns"),
        ("a.conll", "in 0\nSan B-TOWN", "line 1 has the tag '0'"),
        ("a.conll", "in IN\nSan NNP", "no word has the tag O"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [1]}', "has no name"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "2 tokens, but 1 tags"),
        ("a.jsonl", '{"text": "abc", "spans": [[0, 4, "x"]]}', "3 characters"),
        ("a.jsonl", '{"text": "abc", "spans": [[0, 2, "x"], [1, 3, "y"]]}', "overlap"),
        ("a.jsonl", '{"text": "abc", "spans": [{"start": 0, "end": 1, "label": "x", "text": "ab"}]}', "covers 'a'"),
    ],
)
def test_bad_tags_are_named(name, text, message):
    with pytest.raises(graphrt.GraphrtError, match=message):
        read(name, text)


def test_a_word_has_its_first_tokens_tag_and_leaves_punctuation_out():
    assert entities(tagger(), " Oslo,  rice pie") == [("TOWN", 1, 5), ("DISH", 8, 16)]
    assert entities(tagger(), ["Oslo,", "in"]) == [("TOWN", 0, 5)]
    assert entities(tagger(), "") == []
    assert next(graphrt.predict(tagger(), "in San Jose"))["entities"][0]["score"] == pytest.approx(0.6)


@pytest.mark.parametrize("length", [4, 5, 9])
def test_a_long_text_goes_in_windows(length):
    text = " ".join(random.Random(0).choices(["in", "San Jose", "Oslo,", "rice pie", "</s>"], k=80))
    assert entities(tagger(length=length), text) == entities(tagger(length=400), text)
    assert len(entities(tagger(), text)) == sum(map(text.count, ("San", "Oslo", "rice")))


def test_f1_counts_whole_entities():
    Path("a.conll").write_text("San B-TOWN\nJose I-TOWN\n\nrice B-DISH\npie O\n\nOslo B-DISH\n\nin B-TOWN\n")
    figures = graphrt.evaluate(tagger(), "a.conll")
    assert [figures[name] for name in ("precision", "recall", "f1", "f1/TOWN")] == [1 / 3, 1 / 4, 2 / 7, 0.5]
    Path("a.conll").write_text("San B-NAME\nin O")
    with pytest.raises(graphrt.GraphrtError, match="line 1 has the label 'NAME'"):
        graphrt.evaluate(tagger(), "a.conll")


def test_an_encoder_gets_a_head_on_each_token():
    rng, phrases = random.Random(0), ["in O", "San B-TOWN\nJose I-TOWN", "Oslo B-TOWN", "rice B-DISH\npie I-DISH"]
    Path("a.conll").write_text("\n\n".join("\n".join(rng.choices(phrases, k=5)) for _ in range(40)))
    graphrt.finetune(with_table(np.eye(len(TOKENS))), "a.conll", output="t.onnx", learning_rate=0.1, epochs=4)
    assert graphrt.evaluate("t.onnx", "a.conll")["f1"] == 1
    session, ids = onnxruntime.InferenceSession("t.onnx"), np.array([[3, 4, 5, 9, 10]])
    best = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1})[0][0].argmax(1)
    assert [json.loads(session.get_modelmeta().custom_metadata_map["labels"])[n] for n in best] == list(TAGS)
