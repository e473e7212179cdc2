"""`graphrt inspect`, `devices`, `kernels` and `profile`."""

import itertools
import json
import re
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import graphrt
from graphrt import plugins
from graphrt.cli import layout
from tests.programs import dense

DATA = Path(__file__).parents[1] / "data"
SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = '</text><script>alert("é")</script>&\x1b]0;\x07\n\u202e\uffff'


def test_the_summary(cli):
    assert cli("inspect dense.grt").out.split("\n\n") == [
        "dense.grt: graphrt model",
        "Inputs\n  x  float32[batch, 3]",
        "Outputs\n  y  float32[batch, 4]",
        "Parameters\n  all        16 values in 2 tensors, 64 bytes\n  trainable  16 values in 2 tensors, 64 bytes",
        "Ops (3)\n  1  matmul\n  1  add\n  1  relu\n",
    ]


def test_metadata_is_shown(cli):
    model = graphrt.load("dense.grt")
    model.metadata.update(labels='["cat"]', character="a\n" * 500)
    model.save("m.grt")
    text = cli("inspect m.grt").out
    assert 'labels     ["cat"]\n' in text and "a\\n... (1,000 characters)\n" in text
    assert json.loads(cli("inspect m.grt --json").out)["metadata"] == model.metadata


def test_what_is_fused_is_counted(cli):
    b = graphrt.Builder()
    x = b.input("x", ["n"], "float32")
    b.output("y", b.op("mul", x, b.op("sigmoid", x)))
    graphrt.save_program(b.build(), "m.grt")
    assert cli("inspect m.grt").out.endswith("Fused by the direct executor\n  1  silu\n")
    assert json.loads(cli("inspect m.grt --json").out)["fused"] == {"silu": 1}


def test_the_op_list_has_shapes(cli):
    assert "linear: float32[batch, 4] = add(" in cli("inspect dense.grt --ops").out
    assert "linear: float32[7, 4] = add(" in cli("inspect dense.grt --ops --shape batch=7").out
    assert "y  float32[5, 4]" in cli("inspect dense.grt --shape x=5,3").out


def test_json_covers_sub_programs(cli):
    found = json.loads(cli("inspect --json --ops", DATA / "version_1/model.grt").out)
    x = {"name": "x", "shape": ["batch", 3], "dtype": "float32", "sequence": False, "optional": False}
    assert (found["format"], found["inputs"][0], found["overrides"][0]["name"]) == ("graphrt", x, "count")
    assert found["parameters"] == {"tensors": 2, "values": 8, "bytes": 32}
    assert found["trainable"] == {"tensors": 1, "values": 6, "bytes": 24}
    assert found["op_counts"]["leaky_relu"] == 1
    ops = {op["kind"]: op for op in found["program"]["ops"]}
    assert ops["matmul"]["outputs"][0]["shape"] == ["batch", 2]
    assert ops["loop"]["attributes"]["body"]["ops"][0]["kind"] == "if"


def test_json_has_no_bare_infinity(cli):
    b = graphrt.Builder()
    b.output("y", b.op("leaky_relu", b.input("x"), alpha=np.inf))
    graphrt.save_program(b.build(), "m.grt")
    assert json.loads(cli("inspect m.grt --json --ops").out)["program"]["ops"][0]["attributes"] == {"alpha": "inf"}


def test_a_program_without_its_weights_can_be_seen(cli):
    graphrt.save_program(dense()[0], "m.grt")
    assert "saved without its weights" in cli("inspect m.grt").out


def test_a_checkpoint_and_a_state_dict(cli):
    graphrt.save_combine({"w": np.ones((2, 3), "int16")}, "w.ckpt", metadata={"step": "7"})
    assert cli("inspect w.ckpt").out.split("\n\n") == [
        "w.ckpt: graphrt checkpoint, checksums verified; 6 values in 1 tensor, 12 bytes",
        "Tensors\n  w  int16[2, 3]",
        "Metadata\n  step  7\n",
    ]
    cli("inspect w.ckpt --svg w.svg", error="weights but no program")
    found = json.loads(cli("inspect --json", DATA / "paddle/state_dict_pir/model.pdparams").out)
    expected = np.load(DATA / "paddle/state_dict_pir/expected.npz")
    assert {t["name"]: tuple(t["shape"]) for t in found["tensors"]} == {name: a.shape for name, a in expected.items()}


def test_damaged_weights_are_reported(cli):
    checkpoint = next(Path().glob("*.safetensors"))
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1] + b"?")
    for path in (checkpoint, "dense.grt"):
        cli("inspect", path, error=f"{checkpoint} is damaged")


def test_a_custom_device_and_its_kernels_are_shown(cli, registries, monkeypatch):
    graphrt.register_device("npu", jax.devices()[0], fallback="cpu")
    graphrt.kernel("relu", target="npu", dtype="float32")(lambda x: x)
    monkeypatch.setattr(plugins, "STATUS", {"good": None, "bad": "OSError: no driver"})
    assert re.search(r"npu +cpu +npu, then cpu, then any\n.*good +loaded\nbad +failed: OSE", cli("devices").out, re.S)
    assert re.match(
        r"relu\(x\)\n\n.*\nrelu +any +any +any .*\n(relu +cpu:native .*\n)?relu +npu +float32 +any ",
        cli("kernels relu").out,
    )
    assert "\nmatmul " in cli("kernels").out
    assert "relu    npu/float32/any" in cli("inspect dense.grt --kernels --device npu").out
    assert "npu/" not in cli("inspect dense.grt --kernels --device cpu").out


def test_a_profile_has_the_models_own_names(cli):
    b = graphrt.Builder()
    x, b.origin = b.input("x", ["n", "n"], "float32"), "the/product"
    b.output("y", b.op("matmul", x, x))
    graphrt.save_program(b.build(), "m.grt")
    out, err = cli("profile m.grt --shape n=128 --runs 3")
    assert re.match(
        r"[\d.]+ ms a run on cpu, direct, over 3 runs\n.*% .* matmul +128x128, 128x128 +the/product\n", out, re.S
    )
    assert "float32[128, 128]" in err


def test_names_stay_text_everywhere(cli):
    b = graphrt.Builder()
    x, b.origin = b.input(HOSTILE, [HOSTILE], "float32"), HOSTILE
    b.output(f"y{HOSTILE}", b.op("add", x, b.param(f"w{HOSTILE}", [], "float32"), name=f"v{HOSTILE}"))
    graphrt.Model(b.build(), {f"w{HOSTILE}": np.float32(1)}).save("m.grt")
    graphrt.save_combine({HOSTILE: np.ones(1)}, "w.ckpt", metadata={HOSTILE: HOSTILE})
    for line in ("inspect m.grt --ops --kernels --svg m.svg", "inspect w.ckpt", "run m.grt --random", "profile m.grt"):
        assert "\n\\u202e" not in "".join(cli(line))  # The fixture checks that all else is printable.
    assert json.loads(cli("inspect m.grt --json").out)["inputs"][0]["name"] == HOSTILE
    picture = ElementTree.parse("m.svg").getroot()
    tags = {item.tag.removeprefix(SVG) for item in picture.iter()}
    assert tags == {"svg", "g", "rect", "text", "title", "path", "marker"}
    assert picture.findtext(f".//{SVG}title").startswith(r'</text><script>alert("é")</script>&\x1b]0;\x07\n')


def test_the_picture_has_a_box_for_each_op_and_an_arrow_for_each_operand(cli):
    cli("inspect dense.grt --svg m.svg")
    picture = ElementTree.parse("m.svg").getroot()
    boxes = [[text.text for text in group.findall(f"{SVG}text")] for group in picture.iter(f"{SVG}g")][1:]
    assert [box[0] for box in boxes] == ["x", "matmul", "add", "relu", "y"]
    assert boxes[2] == ["add", "linear", "float32[batch, 4]", "b [4]"]
    assert len(picture.findall(f".//{SVG}path[@marker-end]")) == 4
    cli("inspect dense.grt --svg dense.grt", error="end the name in .svg")


@pytest.mark.parametrize("seed", range(20))
def test_boxes_and_lanes_never_overlap(seed):
    rng = Random(seed)
    nodes = [layout.Node(rng.randint(20, 200), 30, rng.sample(range(n), min(n, rng.randint(0, 3)))) for n in range(40)]
    rows, centres, _ = layout.lay_out(nodes)
    for index, node in enumerate(nodes):
        for source in node.sources:
            assert rows[source] < rows[index]
            assert all(source in centres[row] for row in range(rows[source], rows[index]))
    for row, cells in enumerate(centres):
        spans = sorted((x, nodes[index].width / 2 * (rows[index] == row)) for index, x in cells.items())
        assert all(x + half < next_x - next_half for (x, half), (next_x, next_half) in itertools.pairwise(spans))


def test_a_graph_past_the_limit_is_not_drawn(cli, monkeypatch):
    monkeypatch.setattr(layout, "MAX_CELLS", 4)
    cli("inspect dense.grt --svg m.svg", error="too large to draw")
