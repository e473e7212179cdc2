"""`graphrt finetune` on folders, label files and tables, judged by onnxruntime on examples that graphrt never saw."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import log_softmax
from sklearn.metrics.pairwise import cosine_similarity
from tokenizers import Tokenizer, models, pre_tokenizers

import graphrt
from graphrt import edit
from graphrt.cli import main
from graphrt.edit.schemes import scheme_of

COLOURS = {"blue": (30, 30, 220), "grün": (30, 220, 30), "red": (220, 30, 30)}
WORDS = ["[PAD]", "[UNK]", *(f"{side}{number}" for side in "qa" for number in range(16))]


def finetune(line):
    return main(["finetune", *line.split()])


def built(b, metadata=None):
    program, rng = b.build().with_metadata(metadata or {}), np.random.default_rng(0)
    return graphrt.Model(program, {n: rng.normal(0, 0.3, t.shape).astype("float32") for n, t, _ in program.params})


def judged(path, inputs):
    """The output and the metadata, as onnxruntime sees them."""
    session = onnxruntime.InferenceSession(path)
    return session.run(None, inputs)[0], session.get_modelmeta().custom_metadata_map


def printed(capsys):
    """What the table shows for the result, to its four digits."""
    rows = re.findall(r"(?m)^(\w[\w ]*?) +[\d.e-]+ +([\d.e-]+)$", capsys.readouterr().out)
    return pytest.approx({name.replace("_", " "): float(value) for name, value in rows}, rel=6e-4)


def picture_model(batch="n", labels=("red", "b", "c", "d", "e")):
    b = graphrt.Builder()
    maps = b.op("conv", b.input("x", [batch, 3, 4, 4], "float32"), b.param("conv", [16, 3, 3, 3], "float32"))
    scores = b.op("matmul", b.op("reduce_mean", b.op("relu", maps), [2, 3]), b.param("fc", [16, 5], "float32"))
    b.output("p", b.op("softmax", scores))
    return built(b, {"labels": json.dumps(labels), "author": "someone"})


def noisy(colour, rng):
    return np.clip(colour + rng.normal(0, 25, (4, 4, 3)), 0, 255).astype("uint8")


def write_folder(count=10, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        Path("pictures", name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(noisy(colour, rng)).save(f"pictures/{name}/{number}.png")


def colours_named_by(path):
    rng, names = np.random.default_rng(1), []
    for colour in COLOURS.values():
        scores, metadata = judged(path, {"x": (noisy(colour, rng) / np.float32(255)).transpose(2, 0, 1)[None]})
        names.append(json.loads(metadata["labels"])[scores.argmax()])
    return names


def test_a_folder_gets_a_head_for_its_classes_and_a_checkpoint_is_only_for_that_run(capsys):
    picture_model(batch=1).save("m.onnx")
    write_folder()
    command = "m.onnx --data pictures -o out.onnx --train-only head --learning-rate 0.2 --checkpoint run --batch-size 8"
    assert not finetune(f"{command} --plot curves.png")
    assert colours_named_by("out.onnx") == list(COLOURS) and Image.open("curves.png").width > 500
    result, printed = graphrt.load("out.onnx"), capsys.readouterr().err
    np.testing.assert_array_equal(result.params["conv"], graphrt.load("m.onnx").params["conv"])
    assert result.metadata["author"] == "someone" and result.program.inputs[0].type.shape[0] == 1
    assert "of which 1 keep their weights" in printed and "front runs once" in printed and "Epoch 10: loss" in printed

    saved = Path("run").read_bytes()
    for change, message in [("--seed 1", "with --seed 0"), ("--epochs 3", "this run has 9"), ("", "other data")]:
        write_folder(seed=0 if change else 1)
        assert finetune(f"{command} {change}") and message in capsys.readouterr().err
    assert main(["export", "run", "--source", "m.onnx", "-o", "copy.onnx"]) and "its head" in capsys.readouterr().err
    assert Path("run").read_bytes() == saved


def test_onnxruntime_gives_the_printed_figures_of_classes(capsys):
    picture_model().save("m.onnx")
    write_folder(seed=1)
    Path("pictures").rename("test")
    write_folder()
    assert not finetune("m.onnx --data pictures --validation test -o out.onnx --epochs 1 --freeze fc --keep-worse")
    files = sorted(Path("test").glob("*/*.png"))
    pixels = np.float32([Image.open(file) for file in files]).transpose(0, 3, 1, 2) / 255
    chances, metadata = judged("out.onnx", {"x": pixels})
    true = [json.loads(metadata["labels"]).index(file.parent.name) for file in files]
    figures = {"loss": -np.log(chances[np.arange(30), true]).mean(), "accuracy": np.mean(chances.argmax(1) == true)}
    assert figures == printed(capsys)


def test_a_quantised_model_trains_from_a_csv_of_paths_and_is_quantised_again(capsys):
    rng = np.random.default_rng(0)
    edit.quantize(picture_model(), "int8", [{"x": rng.random((8, 3, 4, 4), "float32")}]).save("m.onnx")
    write_folder()
    for table, numbers in (("train.csv", range(8)), ("test.csv", range(8, 10))):
        rows = [f"pictures/{name}/{number}.png;{name}" for name in COLOURS for number in numbers]
        Path(table).write_text("\r\n".join(rows), "utf-8-sig")
    assert not finetune("m.onnx --data train.csv --validation test.csv -o out.onnx --learning-rate 0.1 --flip --crop")
    assert "quantised again as int8" in capsys.readouterr().err
    assert colours_named_by("out.onnx") == list(COLOURS) and scheme_of(graphrt.load("out.onnx").program)


def test_a_result_is_quantised_within_a_drop_of_its_figure(capsys):
    picture_model().save("m.onnx")
    write_folder()
    line = "m.onnx --data pictures --learning-rate 0.1 --quantize int8 -o"
    assert finetune(f"{line} out.onnx --keep nothing") and "No layer matches 'nothing'" in capsys.readouterr().err
    assert not finetune(f"{line} out.onnx --keep conv")
    assert "accuracy goes from 1 to 1" in capsys.readouterr().err and colours_named_by("out.onnx") == list(COLOURS)
    assert not main(["convert", "out.onnx", "--dequantize", "--quantize=int8", "--data=pictures", "-o", "again.onnx"])
    assert "On 15 held-out examples, accuracy goes from 1 to 1" in capsys.readouterr().out
    assert colours_named_by("again.onnx") == list(COLOURS) and graphrt.load("again.onnx").params["conv_quantized"].size
    reports, floats = [], edit.dequantize(graphrt.load("again.onnx"))
    small = graphrt.quantize(floats, "pictures/red", "float16", report=reports.append)  # Without labels.
    assert reports[0].figures is None and 0 < reports[0].error < 0.1
    assert graphrt.evaluate(small, "pictures")["accuracy"] == 1


def test_a_recogniser_learns_a_new_dictionary(capsys):
    b = graphrt.Builder()
    columns = b.op("transpose", b.op("reduce_mean", b.input("x", ["n", 3, 2, "w"], "float32"), [2]), perm=(0, 2, 1))
    scores = b.op("add", b.op("matmul", columns, b.param("w", [3, 6], "float32")), b.param("bias", [6], "float32"))
    b.output("p", b.op("softmax", scores))
    built(b, {"character": "a\nb\nc\nr"}).save("rec.onnx")
    inks, rng = {"r": (255, 0, 0), "Ω": (0, 0, 255), " ": (0, 255, 0), "": (128, 128, 128)}, np.random.default_rng(0)

    def line(text):
        return np.array([[inks[ink] for character in text for ink in (character, "")]] * 2, "uint8")

    texts = ["r Ω", *("".join(rng.choice(["r", "Ω"], rng.integers(1, 4))) for _ in range(30)), "Ω r", "r r"]
    for number, text in enumerate(texts):
        Image.fromarray(line(text)).save(f"{number}.png")
    Path("labels.txt").write_text("".join(f"{number}.png\t{text}\n" for number, text in enumerate(texts)), "utf-8")
    Path("dict.txt").write_text("Ω\nr\n", "utf-8")
    command = "rec.onnx --data labels.txt --size 2,8 -o out.onnx"
    assert finetune(command) and "has the character 'Ω'" in capsys.readouterr().err
    assert not finetune(f"{command} --dictionary dict.txt --learning-rate 0.5 --batch-size 4")
    blue_first = line("Ωrr Ω")[..., ::-1].transpose(2, 0, 1)[None] / np.float32(127.5) - 1
    scores, metadata = judged("out.onnx", {"x": blue_first})
    classes = ["", *metadata["character"].splitlines(), " "]
    assert "".join(classes[best] for best in scores[0].argmax(1)) == "Ωrr Ω"
    assert capsys.readouterr().out.splitlines()[-2].split()[-1] == "1"  # The held-out line accuracy.

    assert next(graphrt.predict("out.onnx", [Image.fromarray(line("Ωr r"))]))["text"] == "Ωr r"

    bare = graphrt.load("out.onnx")
    bare.metadata.clear()
    bare.save("rec.onnx")
    Path("rec.character.txt").write_text("Ω\nr\n", "utf-8")
    held_out = {"ΩΩ r": "ΩΩ r", "rrΩΩ": "rrΩΩ", "ΩrΩr": "ΩrΩ"}  # What each shows, and its label.
    for number, text in enumerate(held_out):
        Image.fromarray(line(text)).save(f"t{number}.png")
    Path("test.txt").write_text("".join(f"t{n}.png\t{text}\n" for n, text in enumerate(held_out.values())), "utf-8")
    assert not finetune(f"{command} --epochs 1 --validation test.txt")
    pixels = np.stack(list(map(line, held_out)))[..., ::-1].transpose(0, 3, 1, 2) / np.float32(127.5) - 1
    scores, metadata = judged("out.onnx", {"x": pixels})
    read = ["".join(classes[best] for best, _ in itertools.groupby(row)) for row in scores.argmax(2)]
    assert metadata["character"] == "Ω\nr" and read == list(held_out)
    assert printed(capsys) == {"character error rate": 1 / 11, "line accuracy": 2 / 3}


@pytest.fixture
def encoder():
    b = graphrt.Builder()
    rows = b.op("gather", b.param("table", [len(WORDS), 24], "float32"), b.input("input_ids", ["n", "t"], "int64"))
    b.input("attention_mask", ["n", "t"], "int64")
    b.output("states", b.op("tanh", b.op("matmul", rows, b.param("w", [24, 24], "float32"))))
    built(b).save("m.onnx")
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")


def test_an_encoder_gets_pooling_and_a_head(encoder):
    rng = np.random.default_rng(0)
    rows = [f"{' '.join(f'{side}{n}' for n in rng.integers(0, 8, rng.integers(1, 6)))},{side}" for side in "qa" * 30]
    Path("texts.csv").write_text("\n".join(["review,kind", *rows]))
    assert not finetune("m.onnx --data texts.csv -o out.onnx --learning-rate 0.03 --class-weights balanced")
    ids = np.array([[2, 3, 18, 18, 18], [19, 20, 2, 2, 2]])  # What the mask hides says the opposite.
    scores, metadata = judged("out.onnx", {"input_ids": ids, "attention_mask": np.array([[1, 1, 0, 0, 0]] * 2)})
    assert [json.loads(metadata["labels"])[best] for best in scores.argmax(1)] == ["q", "a"]
    Path("tokenizer.json").unlink()
    assert [result["label"] for result in graphrt.predict("out.onnx", ["a1 a2 a3", "q7"])] == ["a", "q"]


def test_pairs_train_an_encoder_that_keeps_its_outputs(encoder):
    pairs = np.sort(np.random.default_rng(0).integers(0, 8, (200, 2)))
    Path("pairs.jsonl").write_text(
        "\n".join(json.dumps({"query": f"q{m} q{n}", "answer": f"a{n} a{m}"}) for m, n in pairs)
    )
    assert not finetune("m.onnx --data pairs.jsonl -o out.onnx --task contrastive --lora 12 --learning-rate 0.05")

    def recall(path):
        ids = np.r_[2:10, 18:26][:, None]
        vectors = judged(path, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0][:, 0]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.mean((vectors[:8] @ vectors[8:].T).argmax(1) == np.arange(8))

    assert recall("m.onnx") < 0.5 and recall("out.onnx") == 1
    assert (
        graphrt.evaluate("m.onnx", "pairs.jsonl")["recall_at_1"]
        < 0.2
        < graphrt.evaluate("out.onnx", "pairs.jsonl")["recall_at_1"]
    )
    np.testing.assert_array_equal(graphrt.load("out.onnx").params["table"], graphrt.load("m.onnx").params["table"])


def test_onnxruntime_gives_the_printed_figures_of_pairs(encoder, capsys):
    for name, step in (("train.csv", 1), ("test.csv", 3)):
        Path(name).write_text("query,answer\n" + "".join(f"q{n} q{n + step},a{n} q{n}\n" for n in range(12)))
    assert not finetune("m.onnx --data train.csv --validation test.csv -o out.onnx --epochs 2 --learning-rate 0.002")
    ids = np.array([*([2 + n, 5 + n] for n in range(12)), *([18 + n, 2 + n] for n in range(12))])
    vectors = judged("out.onnx", {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0].mean(1)
    scores = 20 * cosine_similarity(vectors[:12], vectors[12:])
    loss = -np.mean([log_softmax(scores, axis).diagonal() for axis in (0, 1)])
    assert printed(capsys) == {"loss": loss, "recall at 1": np.mean(scores.argmax(1) == np.arange(12))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data pictures --tokenizer t.json", "--tokenizer has no meaning for pictures"),
        ("--data pictures --task contrastive", "--task contrastive does not fit pictures"),
        ("--data pictures --train-only *layer9*", "chooses nothing"),
        ("--data pictures --monitor recall", "the figures are 'loss', 'accuracy'"),
        ("--data pictures --class-weights 1,2", "there are 3 classes"),
        ("--data pictures --plot curves.txt", "ends in .png, .svg or .pdf"),
        ("--data pictures/red", "has no folders"),
        ("--data labels.xlsx", "Save it as CSV"),
    ],
)
def test_mistakes_are_refused_before_training(options, message, capsys, monkeypatch):
    monkeypatch.setattr("graphrt.training.loop.Loop.run", lambda *_, **__: pytest.fail("Training began."))
    picture_model().save("m.grt")
    write_folder(3)
    assert finetune(f"m.grt {options}") and message in capsys.readouterr().err
