"""`predict` and `evaluate`, from Python and from the shell."""

import csv
import io
import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score, precision_recall_fscore_support

import graphrt
from graphrt import GraphrtError
from graphrt.cli import main
from graphrt.tasks.samples import samples_for
from tests.processes import python
from tests.tasks.models import colour_classifier, linear_on_colours, save_colour, save_encoder

ROOT = Path(__file__).parents[2]
SURE = np.exp(4) / (np.exp(4) + 2)


@pytest.mark.parametrize("batch", ["n", 1, 3])
def test_results_keep_their_order_and_a_bad_item_stops_nothing(batch):
    Path("broken.png").write_text("no picture")
    items = [save_colour("a.png", "blue"), "broken.png", Image.new("RGB", (9, 2), "red"), 7, Path("a.png")] * 3
    results = list(graphrt.predict(colour_classifier(batch=batch), items))
    assert [result.get("label") for result in results] == ["blue", None, "red", None, "blue"] * 3
    assert (
        results[0] == {"label": "blue", "score": pytest.approx(SURE)} and "broken.png is not a" in results[1]["error"]
    )


def test_items_are_taken_as_they_are_needed():
    taken = itertools.count()
    results = graphrt.predict(colour_classifier(), (Image.new("RGB", (4, 4), "red") for _ in taken))
    assert len(list(itertools.islice(results, 200))) == 200 and next(taken) < 300


@pytest.mark.parametrize(
    ("weights", "ending", "expected"),
    [
        (4 * np.eye(3), "softmax", {"label": "0", "score": pytest.approx(SURE)}),
        (4 * np.eye(3), "log_softmax", {"label": "0", "score": pytest.approx(SURE)}),
        ([[1, -1, 1]] * 3, "sigmoid", {"labels": ["0", "2"]}),
        ([[5], [0], [0]], None, {"value": 5}),
    ],
)
def test_the_task_of_an_untouched_model_follows_from_its_ending(weights, ending, expected):
    model = linear_on_colours(weights, ending=ending)
    assert list(graphrt.predict(model, save_colour("a.png", "red"), mean=0, std=1)) == [expected]


def test_a_file_with_only_labels_asks_for_its_flags():
    linear_on_colours(4 * np.eye(3), labels='["r", "g", "b"]').save("tuned.onnx")
    Path("config.json").write_text('{"pretrained_cfg": {}}')  # The release that tuned it did not go by this.
    with pytest.raises(GraphrtError, match="Give --mean and --std as it was trained"):
        graphrt.predict("tuned.onnx", [])
    assert (
        next(graphrt.predict("tuned.onnx", [save_colour("a.png", "red")], std=1, channel_order="bgr"))["label"] == "b"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sise": 3}, "no option 'sise'"),
        ({"std": "1"}, "'std' is '1', but must be"),
        ({"max_length": 9}, "no meaning for pictures"),
    ],
)
def test_wrong_options_are_refused_at_the_call(options, message):
    with pytest.raises(GraphrtError, match=message):
        graphrt.predict(colour_classifier(), [], **options)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("mean_tokens", [4 / 3, 4 / 3]), ("cls_token", [0, 3]), ("max_tokens", [3, 3]), ("lasttoken", [3, 0])],
)
def test_embeddings_are_pooled_as_sentence_transformers_says(mode, expected):
    files = {
        "modules": [{"type": "m.Pooling", "path": "1_Pooling"}],
        "1_Pooling/config": {f"pooling_mode_{mode}": True},
    }
    save_encoder(**files, sentence_bert_config={"max_seq_length": 3, "do_lower_case": True}, config={"pad_token_id": 4})
    results = list(graphrt.predict(graphrt.load("model.onnx"), ["GOOD film bad good", "film", ""]))
    np.testing.assert_allclose([result["embedding"] for result in results[:2]], [expected, [1, 1]], rtol=1e-6)
    assert results[2] == {"error": "The text has no tokens."}


def test_a_module_that_cannot_be_followed_is_named():
    save_encoder(modules=[{"type": "m.Dense", "path": "2_Dense"}])
    with pytest.raises(GraphrtError, match="modules.json has the setting type = 'Dense'"):
        graphrt.predict("model.onnx", ["good"])


@pytest.mark.parametrize(
    "files", [{"config": {"pad_token_id": 4}}, {"tokenizer_config": {"pad_token": {"content": "<end>"}}}]
)
def test_the_padding_is_that_of_the_files_beside_the_model(files):
    save_encoder(**files)
    Path("texts.txt").write_text("good film\n")
    (batch,) = samples_for("model.onnx", "texts.txt").batches()
    assert batch["input_ids"].tolist() == [[1, 3, 4, 4]] and batch["attention_mask"].tolist() == [[1, 1, 0, 0]]


def test_the_command_writes_a_table_whose_cells_stay_text(capsys):
    colour_classifier(classes=("=1+1", "-1", "é")).save("m.grt")
    for name, colour in {"new/@a.png": "red", "new/deep/@a.png": "lime", "b.png": "blue"}.items():
        save_colour(name, colour)
    assert main(["predict", "m.grt", "new", "b*.png", "+gone.png", "-o", "out.csv", "--draw", "seen"]) == 1
    assert "1 of 4 items could not be read" in capsys.readouterr().err
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == ["'=1+1", "-1", "é", ""] and rows[3]["item"] == "'+gone.png"
    assert sorted(path.name for path in Path("seen").iterdir()) == ["@a-2.png", "@a.png", "b.png"]


def test_the_command_takes_texts_from_arguments_tables_and_its_input(capsys, monkeypatch):
    save_encoder()
    Path("t.csv").write_text("id;review;label\n1;bad;x\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("film\n"))
    assert not main(["predict", "model.onnx", "good\x9b", "t.csv", "-"])
    printed = capsys.readouterr().out
    assert [json.loads(line)["item"] for line in printed.splitlines()] == [
        "good\x9b",
        "bad",
        "film",
    ] and printed.isascii()
    assert (
        main(["predict", "model.onnx", "t.csv", "-o", "t.csv"]) and "this command reads it" in capsys.readouterr().err
    )


def test_figures_for_each_class_are_scikit_learns(capsys):
    names, rng = ["$red", "green", "blue$"], np.random.default_rng(0)
    colours, truths = rng.permuted(np.tile([30, 120, 220], (30, 1)), axis=1), rng.integers(0, 3, 30)
    for number, (colour, truth) in enumerate(zip(colours, truths, strict=True)):
        save_colour(f"data/{names[truth]}/{number}.png", colour)
    colour_classifier(classes=tuple(names)).save("m.grt")
    figures = graphrt.evaluate("m.grt", "data")
    assert figures["accuracy"] == np.mean(colours.argmax(1) == truths)
    found = [[figures[f"{figure}/{name}"] for name in names] for figure in ("precision", "recall", "f1", "examples")]
    np.testing.assert_allclose(found, precision_recall_fscore_support(truths, colours.argmax(1)))
    assert not main(["evaluate", "m.grt", "--data", "data", "--plot", "c.png"]) and Image.open("c.png").width > 400
    worst = capsys.readouterr().out.partition("worst mistakes")[2].splitlines()[1].split()[0]
    assert colours[int(Path(worst).stem)][truths[int(Path(worst).stem)]] == 30
    save_colour("data/pink/0.png", "pink")
    with pytest.raises(GraphrtError, match="has the label 'pink', but the model's classes are"):
        graphrt.evaluate("m.grt", "data")


def test_f1_of_several_labels_is_scikit_learns():
    bits = np.random.default_rng(0).integers(0, 2, (2, 20, 3))
    rows = [
        f"{save_colour(f'{n}.png', 255 * bits[0, n])},{';'.join(itertools.compress('rgb', bits[1, n]))}"
        for n in range(20)
    ]
    Path("t.csv").write_text("\n".join(["path,tags", *rows]))
    model = linear_on_colours(np.eye(3), [-0.5] * 3, labels='["r", "g", "b"]')
    assert graphrt.evaluate(model, "t.csv", mean=0)["f1"] == pytest.approx(f1_score(bits[1], bits[0], average="micro"))


def test_a_row_of_totals_is_no_example():
    save_encoder()
    Path("t.csv").write_text("text,score\ngood,1.5\nbad,\N{MINUS SIGN}4\nTotal,-2.5\n", "utf-8")
    with pytest.raises(GraphrtError, match="line 4 holds the total"):
        graphrt.finetune("model.onnx", "t.csv", task="regression", progress=False)


def test_neither_imports_jax_or_what_trains():
    colour_classifier().save("m.onnx")
    save_colour("data/red/a.png", "red")
    python("""
        import sys
        sys.modules.update(dict.fromkeys(["jax", "optax", "tqdm", "scipy"]))
        from graphrt.cli import main
        assert not main("predict m.onnx data".split()) and not main("evaluate m.onnx --data data --json".split())
    """)


def test_a_model_of_the_hub_is_fetched_with_its_settings(monkeypatch):
    Path("onnx").mkdir()
    save_encoder("onnx/model.onnx")
    asked, files = [], ["onnx/model.onnx", "onnx/model_int8.onnx", "tokenizer.json", "model.safetensors"]
    hub = SimpleNamespace(
        list_repo_files=lambda _: files, snapshot_download=lambda *_, **given: asked.append(given) or "."
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert list(graphrt.predict("hf://some/encoder", ["good"])) == [{"embedding": [0, 1]}]
    assert [file for file in files if any(map(Path(file).match, asked[0]["allow_patterns"]))] == files[::2]
    with pytest.raises(GraphrtError, match="Give one of the files onnx/model.onnx, onnx/model_int8.onnx"):
        graphrt.load("hf://some/encoder/other.onnx")


def test_two_workers_of_dask_predict_a_folder():
    colour_classifier().save("m.grt")
    for number in range(300):
        save_colour(f"new/{number:03}.png", ("red", "blue")[number % 2])
    subprocess.run([sys.executable, ROOT / "examples/predict_on_dask.py", "m.grt", "new", "out.jsonl"], check=True)
    assert [json.loads(line)["label"] for line in Path("out.jsonl").read_text().splitlines()] == ["red", "blue"] * 150
