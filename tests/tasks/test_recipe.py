"""The recipe as a stored format, and what becomes of it when a model is saved, converted or edited."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError, edit
from graphrt.cli import main
from graphrt.tasks.recipe import Picture, Recipe, read_recipe, with_recipe
from tests.tasks.models import colour_classifier, save_encoder

STORED = Path(__file__).parents[1] / "data/recipes"


def test_version_1_is_read():
    """Never write these files again."""
    picture, text = (
        read_recipe({key: json.dumps(value) for key, value in json.loads((STORED / name).read_text()).items()})
        for name in ("stored_picture.json", "stored_text.json")
    )
    how = Picture(
        (4, 6), "cover", (5, 7), resample="bicubic", round_crop=True, bgr=True, mean=(0.5,), std=(0.5, 0.25, 0.5)
    )
    assert picture == Recipe("classification", "y", {"probabilities": True}, ("cat", "dog"), picture=how)
    assert (text.text.max_length, text.text.pad_id, text.text.pooling) == (
        6,
        3,
        "last",
    ) and "<end>" in text.text.tokenizer


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('{"version": 2}', "has the version 2, and this graphrt reads 1. Upgrade"),
        ("[" * 100_000, "is not JSON"),
        (" " * 2**21, "the limit is 1,048,576"),
        ('{"version": 1, "sound": {}}', "no preprocessing field 'sound'"),
        ('{"version": 1, "picture": {"size": [1, 100000]}}', "'size' is .* from 1 to 8,192"),
        ('{"version": 1, "picture": {"std": [0]}}', "'std' is"),
        ('{"version": 1, "picture": {"mean": NaN}}', "'mean' is nan"),
        ('{"version": 1, "picture": {"size": 9, "scaled": 8}}', "does not fit"),
        ('{"version": 1, "text": {"tokenizer": "/a/file"}}', "no text setting 'tokenizer'"),
    ],
    ids=range(9),
)
def test_a_bad_recipe_is_refused_by_name(section, message):
    with pytest.raises(GraphrtError, match=message):
        read_recipe({"graphrt.preprocessing": section})


def test_a_recipe_names_no_module_but_a_task():
    model = colour_classifier()
    model.metadata["graphrt.task"] = '{"version": 1, "name": "running"}'
    with pytest.raises(GraphrtError, match="There is no task 'running'"):
        graphrt.predict(model, [])


def test_what_other_runtimes_read_follows_the_classes():
    old = {"names": "{0: 'cat', 1: 'dog'}", "num_classes": "2", "character": "a", "author": "someone"}
    assert read_recipe(old).classes == ("cat", "dog")
    new = with_recipe(old, Recipe(classes=("it's",)))
    assert new == {"names": '{0: "it\'s"}', "num_classes": "1", "labels": '["it\'s"]', "author": "someone"}


def test_an_edit_keeps_the_part_that_stays_true():
    model = colour_classifier(ending="softmax", batch=1)
    whole, means = read_recipe(model.metadata), model.program.ops[1].outputs[0]
    for same in (edit.free_batch(model), edit.quantize(model, "int8"), edit.cut(model, outputs=["y", means])):
        assert read_recipe(same.metadata) == whole
    assert read_recipe(edit.resize_head(model, 2, [2, 0]).metadata) == replace(whole, classes=("blue", "red"))
    front, back = edit.cut(model, outputs=[means]), edit.cut(model, inputs=[means])
    assert read_recipe(front.metadata) == Recipe(picture=whole.picture)
    assert read_recipe(back.metadata) == replace(whole, picture=None)
    assert read_recipe(edit.chain(front, back).metadata) == whole


def test_convert_takes_the_files_beside_a_model_along():
    save_encoder(**{"1_Pooling/config": {"pooling_mode": "cls"}})
    Path("alone").mkdir()
    assert not main(["convert", "model.onnx", "-o", "alone/m.grt"]) and not main(
        ["convert", "alone/m.grt", "-o", "alone/m.onnx"]
    )
    np.testing.assert_allclose(next(graphrt.predict("alone/m.onnx", ["bad good"]))["embedding"], [1, 0])
